"""An event loop in virtual time, which runs minutes of retries in milliseconds. It performs no I/O."""

import asyncio
import selectors


class VirtualClock(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "deadlock: no timer is pending"
        self.now += timeout
        return []


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.clock = VirtualClock()
        super().__init__(self.clock)

    def time(self):
        return self.clock.now


def run_in_virtual_time(coroutine):
    loop = VirtualTimeLoop()
    try:
        return loop.run_until_complete(coroutine)
    finally:
        loop.close()
