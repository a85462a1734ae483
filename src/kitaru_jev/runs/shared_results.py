"""Judge identical sessions with one request."""

import asyncio
import pickle
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from io import SEEK_END
from typing import IO


@dataclass
class SharedResults[T]:
    """Any session may recur later in a log, so every result is pickled to `file`, and only its offset is in memory."""

    file: IO[bytes]
    _offsets: dict[str, int] = field(default_factory=dict)
    _running: dict[str, asyncio.Future[T]] = field(default_factory=dict)

    async def compute_once(self, key: str, compute: Callable[[], Awaitable[T]]) -> tuple[T, bool]:
        """Return the result for `key`, and whether another call computed it. Only concurrent calls share an error."""
        if key in self._offsets:
            self.file.seek(self._offsets[key])
            return pickle.load(self.file), True
        if key in self._running:
            return await asyncio.shield(self._running[key]), True
        self._running[key] = asyncio.ensure_future(compute())
        try:
            result = await self._running[key]
        finally:
            del self._running[key]
        self._offsets[key] = self.file.seek(0, SEEK_END)
        pickle.dump(result, self.file)
        return result, False
