"""Warnings and progress of the Python API. Nothing here writes to standard output."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
lazy import logging

lazy from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

lazy from kitaru_jev.render.terminal.output import create_console

CLI_EXTRA_MODULES = {"cyclopts", "filelock", "jinja2", "pydantic_settings", "rich", "scipy", "yaml"}
PROGRESS_DELAY_SECONDS, _NOTEBOOK_INTERVAL_SECONDS, _LOG_INTERVAL_SECONDS = 2, 0.5, 10

# The CLI sets a handler that wraps to the terminal's width. Without one, warnings are logged.
warning_handler: ContextVar[Callable[[str], None] | None] = ContextVar("warning_handler", default=None)


def warn(message: str) -> None:
    (warning_handler.get() or logging.getLogger("kitaru_jev").warning)(message)


def format_install_hint(extra: str) -> str:
    return f'pip install ".[{extra}]" in a checkout, or pip install "kitaru-jev[{extra}] @ git+URL"'


@contextmanager
def track_progress(total: int | None, is_enabled: bool) -> Iterator[Callable[[], None]]:
    """Yield a function that counts one session: a bar in a terminal, a counter in a notebook, lines in a log."""
    if not is_enabled:
        yield lambda: None
    elif sys.stderr.isatty():
        columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        with Progress(*columns, console=create_console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("", total=total)
            yield lambda: bar.advance(task)
    else:
        counter = _ProgressCounter(total, is_notebook="ipykernel" in sys.modules)
        try:
            yield counter.advance
        finally:
            counter.close()


class _ProgressCounter:
    """Writes nothing for a run shorter than `PROGRESS_DELAY_SECONDS`."""

    def __init__(self, total: int | None, is_notebook: bool) -> None:
        self._suffix = " sessions" if total is None else f" of {total:,} sessions"
        self._is_notebook, self._count, self._written_at = is_notebook, 0, -math.inf
        self._visible_from = time.monotonic() + PROGRESS_DELAY_SECONDS

    def advance(self) -> None:
        self._count += 1
        interval = _NOTEBOOK_INTERVAL_SECONDS if self._is_notebook else _LOG_INTERVAL_SECONDS
        if (now := time.monotonic()) >= max(self._visible_from, self._written_at + interval):
            self._written_at = now
            self._write_count("\r" if self._is_notebook else "\n")

    def close(self) -> None:
        if self._written_at > -math.inf:
            self._write_count("\n")

    def _write_count(self, end: str) -> None:
        print(f"kitaru-jev: {self._count:,}{self._suffix}", end=end, file=sys.stderr, flush=True)
