"""The blocks that every view returns, and that the terminal, Markdown and HTML renderers format."""

from collections.abc import Sequence
from typing import NamedTuple

from kitaru_jev.text import to_single_line
lazy from kitaru_jev.analysis.results.model import Case

MAX_LISTED_ITEMS = 20
# NamedTuple evaluates its annotations. The alias keeps the import of `Case` lazy, for the CLI's start-up.
type _Cases = Sequence[Case]


class Heading(NamedTuple):
    text: str


class Table(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]


class CaseCell(NamedTuple):
    """A table cell that summarizes `cases`. The HTML page links it to a list of them, named `title`."""

    value: int | str
    title: str
    cases: _Cases


class Item(NamedTuple):
    """A list item: the fields that identify a session, and one line of detail."""

    title: Sequence[str]
    detail: str = ""


class Verbatim(NamedTuple):
    """Text to copy, such as a command. It is never wrapped."""

    text: str


Block = Heading | Table | Item | Verbatim | str


def format_list(label: str, items: Sequence[str]) -> list[Block]:
    """Return one line with the first `MAX_LISTED_ITEMS` of `items`, or no line if `items` is empty."""
    more = f" and {len(items) - MAX_LISTED_ITEMS:,} more (--json lists all)" if len(items) > MAX_LISTED_ITEMS else ""
    return [f"{label} ({len(items):,}): {', '.join(items[:MAX_LISTED_ITEMS])}{more}"] if items else []


def format_cell(value: object) -> str:
    value = value.value if isinstance(value, CaseCell) else value
    return "" if value is None else f"{value:,}" if isinstance(value, int) else to_single_line(str(value))


def is_numeric_cell(value: object) -> bool:
    return isinstance(value.value if isinstance(value, CaseCell) else value, int)
