"""The package's event loop, which owns all of its network clients, and the ways to call into and out of it."""

import os
import threading
from collections.abc import Awaitable, Callable, Collection, Coroutine, Hashable, Iterable
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import wraps
from typing import Any
lazy import asyncio
lazy from concurrent.futures import Future, wait

from kitaru_jev.errors import InputError

DEFAULT_CONCURRENCY = 32
# Enough to claim a full job in one call, since the server is what limits a worker.
WORKER_CONCURRENCY = 128
# A wait without a timeout does not see Ctrl-C on Windows.
_INTERRUPT_POLL_SECONDS = 0.2
# In a thread of `run_in_thread`: a future that completes when the call is cancelled.
_thread_cancellation: ContextVar[Future[None] | None] = ContextVar("thread_cancellation", default=None)


def run_sync[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on the package's loop and block until it ends, from any thread but the loop's.

    KeyboardInterrupt cancels it and is re-raised after its clean-up. A second one does not wait.
    """
    if isinstance(threading.current_thread(), _LoopThread):
        coroutine.close()
        raise RuntimeError("A blocking call would deadlock kitaru-jev's event loop. Wrap it in asyncio.to_thread.")
    future, cancel = _submit_coroutine(coroutine)
    try:
        _wait_for_future(future)
    except BaseException:
        cancel()
        _wait_for_future(future)
        raise
    return future.result().result()


async def run_async[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Await `coroutine` on the package's loop, from any loop. Cancellation behaves as an interrupt of `run_sync`."""
    if isinstance(threading.current_thread(), _LoopThread):
        return await coroutine
    future, cancel = _submit_coroutine(coroutine)
    try:
        task = await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        cancel()
        await asyncio.wrap_future(future)
        raise
    return task.result()


async def run_in_thread[**P, T](function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Await a call that may block for long. Unlike `asyncio.to_thread`, it has no pool limit and never delays exit.

    A thread cannot be killed, so cancellation reaches only its `run_sync` calls, which raise CancelledError.
    """
    future, cancellation = Future[T](), Future[None]()
    future.set_running_or_notify_cancel()

    def call_function() -> None:
        _thread_cancellation.set(cancellation)
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call_function, context=copy_context(), daemon=True).start()
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        cancellation.set_result(None)
        raise


async def map_concurrently[T, R](function: Callable[[T], Awaitable[R]], items: Iterable[T], limit: int) -> list[R]:
    """Return `function(item)` for each item, in order, with at most `limit` calls running. Raise the first error."""
    if limit < 1:
        raise InputError(f"concurrency must be at least 1, not {limit}.")
    pending, results = list(enumerate(items))[::-1], dict[int, R]()

    async def consume_items() -> None:
        while pending:
            index, item = pending.pop()
            results[index] = await function(item)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(limit, len(pending))):
                group.create_task(consume_items())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [results[index] for index in range(len(results))]


async def wait_for_first(*coroutines: Coroutine[Any, Any, Any], timeout: float | None = None) -> Any:
    """Return the result of the first of `coroutines` to finish, or None after `timeout`, and cancel the others."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_tasks(tasks)
    return next((task.result() for task in tasks if task in done), None)


async def cancel_tasks(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Cancel `tasks`, wait for their clean-up, and discard their errors."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def get_loop_time() -> float:
    """Return the running loop's clock, which tests replace with virtual time."""
    return asyncio.get_running_loop().time()


def cache_per_process[**P, T](factory: Callable[P, T]) -> Callable[P, T]:
    """Cache `factory`'s result by its arguments, once in each process: a forked child calls it again."""
    # The parent's entries stay referenced in a child, where finalizing them would shut down the parent's sockets.
    values: dict[Hashable, T] = {}
    locks: dict[int, threading.RLock] = {}

    @wraps(factory)
    def get_value(*args: P.args, **kwargs: P.kwargs) -> T:
        key = (pid := os.getpid(), args, tuple(kwargs.items()))
        if key not in values:
            with locks.setdefault(pid, threading.RLock()):
                if key not in values:
                    values[key] = factory(*args, **kwargs)
        return values[key]

    return get_value


class _LoopThread(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="kitaru-jev", daemon=True)
        self.loop = asyncio.new_event_loop()

    def run(self) -> None:
        while True:
            # A task that raises one of these stops the loop, and has already stored the exception for its caller.
            with suppress(KeyboardInterrupt, SystemExit):
                self.loop.run_forever()


@cache_per_process
def _get_loop() -> asyncio.AbstractEventLoop:
    thread = _LoopThread()
    thread.start()
    return thread.loop


def _submit_coroutine[T](coroutine: Coroutine[Any, Any, T]) -> tuple[Future[asyncio.Task[T]], Callable[[], object]]:
    """Return a future of the finished task, and a function that cancels the task.

    The future of `asyncio.run_coroutine_threadsafe` is done as soon as it is cancelled, before the task's clean-up.
    """
    if (cancellation := _thread_cancellation.get()) and cancellation.done():
        coroutine.close()
        raise asyncio.CancelledError
    loop, future = _get_loop(), Future[asyncio.Task[T]]()
    future.set_running_or_notify_cancel()
    task: asyncio.Task[T]

    def start_task() -> None:
        nonlocal task
        task = loop.create_task(coroutine)
        task.add_done_callback(future.set_result)

    def cancel_task() -> None:
        loop.call_soon_threadsafe(lambda: task.cancel())

    loop.call_soon_threadsafe(start_task)
    if cancellation:
        cancellation.add_done_callback(lambda _: cancel_task())
    return future, cancel_task


def _wait_for_future(future: Future[Any]) -> None:
    while not future.done():
        wait([future], _INTERRUPT_POLL_SECONDS)
