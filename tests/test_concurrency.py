import asyncio
import contextvars
import os
import signal
import threading

import pytest

from kitaru_jev.concurrency import (
    cache_per_process,
    map_concurrently,
    run_async,
    run_in_thread,
    run_sync,
    wait_for_first,
)
from kitaru_jev.errors import InputError

VARIABLE = contextvars.ContextVar("variable")


async def get_loop():
    return asyncio.get_running_loop()


async def wait_for_cancellation(events, interrupt, cleanup_seconds=0.05):
    try:
        interrupt()
        await asyncio.sleep(30)
    finally:
        await asyncio.sleep(cleanup_seconds)
        events.append("cleaned up")


def send_sigint():
    asyncio.get_running_loop().call_later(0.05, signal.pthread_kill, threading.main_thread().ident, signal.SIGINT)


def test_every_caller_shares_one_loop():
    async def call_from_another_loop():
        return [run_sync(get_loop()), await run_async(get_loop()), await run_in_thread(run_sync, get_loop())]

    assert asyncio.run(call_from_another_loop()) == [run_sync(run_async(get_loop()))] * 3


def test_context_variables_reach_the_loop_and_its_threads():
    with VARIABLE.set("value"):
        assert run_sync(run_in_thread(VARIABLE.get)) == "value"
        assert asyncio.run(run_async(run_in_thread(VARIABLE.get))) == "value"


def test_run_sync_on_the_package_loop_raises_instead_of_deadlocking():
    async def block_loop():
        run_sync(get_loop())

    with pytest.raises(RuntimeError, match="deadlock"):
        run_sync(block_loop())


@pytest.mark.parametrize("error_type", [ValueError, KeyboardInterrupt, SystemExit])
def test_an_exception_reaches_the_caller_and_the_loop_survives(error_type):
    async def raise_error():
        raise error_type

    with pytest.raises(error_type):
        run_sync(raise_error())
    assert run_sync(get_loop()).is_running()


def test_keyboard_interrupt_cancels_the_coroutine_and_waits_for_cleanup():
    events = []
    with pytest.raises(KeyboardInterrupt):
        run_sync(wait_for_cancellation(events, send_sigint))
    assert events == ["cleaned up"]


def test_a_second_keyboard_interrupt_does_not_wait_for_cleanup():
    released = threading.Event()

    async def block_in_cleanup():
        try:
            await wait_for_cancellation([], send_sigint)
        finally:
            send_sigint()
            await run_in_thread(released.wait, 30)
            released.set()

    with pytest.raises(KeyboardInterrupt):
        run_sync(block_in_cleanup())
    assert not released.is_set()
    released.set()


def test_run_async_forwards_cancellation_and_waits_for_cleanup():
    events = []

    async def cancel_call():
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        await run_async(wait_for_cancellation(events, lambda: loop.call_soon_threadsafe(task.cancel)))

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel_call())
    assert events == ["cleaned up"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_its_own_loop_and_cached_values():
    get_value = cache_per_process(object)
    loop, value = run_sync(get_loop()), get_value()
    if (pid := os.fork()) == 0:
        signal.alarm(10)
        os._exit(0 if run_sync(get_loop()) is not loop and get_value() is not value else 1)
    assert os.waitpid(pid, 0)[1] == 0
    assert get_value() is value


def test_cancelling_run_in_thread_cancels_its_run_sync_calls():
    events, started, finished = [], threading.Event(), threading.Event()

    def call_twice():
        for _ in range(2):
            with pytest.raises(asyncio.CancelledError):
                run_sync(wait_for_cancellation(events, started.set))
        finished.set()

    run_sync(wait_for_first(run_in_thread(call_twice), run_in_thread(started.wait)))
    assert finished.wait(10)
    assert events == ["cleaned up"]


def test_map_concurrently_keeps_order_within_the_limit():
    running, counts = set(), []

    async def double(number):
        running.add(number)
        counts.append(len(running))
        await asyncio.sleep(0.001 * (number % 3))
        running.remove(number)
        return 2 * number

    assert run_sync(map_concurrently(double, range(10), 3)) == list(range(0, 20, 2))
    assert max(counts) == 3
    with pytest.raises(InputError, match="at least 1, not 0"):
        run_sync(map_concurrently(double, [], 0))
