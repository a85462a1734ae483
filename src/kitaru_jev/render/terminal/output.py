"""Print blocks as plain text, never as markup. Words are never split, so that an id or a path can be copied."""

import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from kitaru_jev.render.views.blocks import Block, Heading, Item, Table, Verbatim, format_cell, is_numeric_cell
from kitaru_jev.text import escape_control_characters, to_single_line

_MIN_WIDTH = 20
type _StyledLine = tuple[str, str]
_COLUMN_SEPARATOR = "  "
_MIN_COLUMN_WIDTH = 4
# Chinese and Japanese have no spaces, and may break after any character.
_CJK_RANGES = "\u3000-\u30ff\u3400-\u9fff\uff00-\uffef"
# A command in backticks, an option with its value, and a prompt key with its description.
_UNBREAKABLE_PATTERNS = "`(?:kitaru|pip|uv)[^`]{1,200}`", r"--[a-z-]{1,30} (?=\w)", r"\[\w{1,3}\] (?=\S)"
_unbreakable_arguments: list[str] = []


def create_console(stderr: bool = False) -> Console:
    """Create a console whose width is `COLUMNS`, else the terminal's width, else 80."""
    width = max(shutil.get_terminal_size().columns, _MIN_WIDTH)
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def print_blocks(blocks: Iterable[Block], stderr: bool = False) -> None:
    console = create_console(stderr)
    for line, style in _iter_lines(blocks, console.width, console.encoding):
        if style and console.is_terminal:
            console.print(Text(line, style), soft_wrap=True)
        else:
            print(line, file=console.file)
    (sys.stderr if stderr else sys.stdout).flush()


def format_blocks(blocks: Iterable[Block], width: int = 100) -> str:
    """Return the text that `print_blocks` prints at `width` columns, without styles or a final newline."""
    return "\n".join(line for line, _ in _iter_lines(blocks, width, "utf-8"))


def escape_unencodable(text: str, encoding: str) -> str:
    """Escape control characters and those that `encoding` lacks. Call it before measuring `text`."""
    return escape_control_characters(text).encode(encoding, "backslashreplace").decode(encoding)


def set_unbreakable_arguments(arguments: Sequence[str]) -> None:
    """Make `wrap_text` treat each of the command-line `arguments` as one word, since a path may contain spaces."""
    values = (text.partition("=")[2] if text.startswith("--") else text for text in arguments)
    breakable = {text.removeprefix("./") for text in values if text.strip() and re.search(rf"[ {_CJK_RANGES}]", text)}
    _unbreakable_arguments[:] = sorted(breakable, key=len, reverse=True)


def wrap_text(text: str, width: int, hanging_indent: str = "") -> list[str]:
    """Wrap each line of `text`. Continuation lines get that line's indentation plus `hanging_indent`."""
    lines = []
    for line in text.split("\n"):
        if cell_len(line) <= width:
            lines.append(line)
            continue
        indent = line[: len(line) - len(line.lstrip())] + hanging_indent
        current, current_width = "", 0
        for word in _split_words(line):
            if current and current_width + cell_len(word) > width:
                lines.append(current)
                current, current_width, word = "", 0, indent + word.lstrip()
            current, current_width = current + word, current_width + cell_len(word)
        lines.append(current)
    return lines


def _iter_lines(blocks: Iterable[Block], width: int, encoding: str) -> Iterator[_StyledLine]:
    def wrap_lines(text: str, style: str = "", hanging_indent: str = "") -> Iterator[_StyledLine]:
        return ((line, style) for line in wrap_text(escape_unencodable(text, encoding), width, hanging_indent))

    previous = None
    for block in blocks:
        if previous and (isinstance(block, Heading | Table) or isinstance(previous, Table)):
            yield "", ""
        match block:
            case Heading():
                yield from wrap_lines(to_single_line(block.text), "bold")
            case Verbatim():
                yield escape_unencodable(block.text, encoding), ""
            case Item():
                yield from wrap_lines(f"  {'  '.join(map(to_single_line, block.title))}", hanging_indent="  ")
                if block.detail:
                    yield from wrap_lines(f"    {to_single_line(block.detail)}", "yellow")
            case Table():
                yield from _iter_table_lines(block, width, encoding)
            case _:
                yield from wrap_lines(block)
        previous = block


def _iter_table_lines(table: Table, width: int, encoding: str) -> Iterator[_StyledLine]:
    """Yield aligned columns or, if they do not fit in `width`, one `column: value` line per cell."""
    header, *rows = (
        [escape_unencodable(format_cell(value), encoding) for value in row] for row in (table.columns, *table.rows)
    )
    styled_rows = [(row, "bold red" if "FAILED" in row else "") for row in rows]
    if widths := _compute_column_widths([header, *rows], width):
        is_numeric = [any(is_numeric_cell(row[index]) for row in table.rows) for index in range(len(header))]
        for row, style in [(header, "dim"), (["-" * size for size in widths], "dim"), *styled_rows]:
            yield from ((line, style) for line in _format_row(row, widths, is_numeric))
        return
    for row, style in styled_rows:
        for index, (column, text) in enumerate(zip(header, row, strict=True)):
            if text:
                yield from ((line, style) for line in wrap_text(f"{'  ' * bool(index)}{column}: {text}", width, "  "))


def _compute_column_widths(rows: Sequence[Sequence[str]], width: int) -> list[int] | None:
    """Shrink the widest columns until `rows` fit in `width`. Return None if that would split a word."""
    columns = list(zip(*rows, strict=True))
    widths = [max(map(cell_len, column)) for column in columns]
    min_widths = [
        max([min(size, _MIN_COLUMN_WIDTH), *(cell_len(word.lstrip()) for text in cells for word in _split_words(text))])
        for size, cells in zip(widths, columns, strict=True)
    ]
    available_width = width - len(_COLUMN_SEPARATOR) * (len(columns) - 1)
    if sum(min_widths) > available_width:
        return None
    widths = [min(size, available_width) for size in widths]
    while sum(widths) > available_width:
        shrinkable = (index for index, size in enumerate(widths) if size > min_widths[index])
        widths[max(shrinkable, key=widths.__getitem__)] -= 1
    return widths


def _format_row(row: Sequence[str], widths: Sequence[int], right_aligned: Sequence[bool]) -> Iterator[str]:
    for parts in zip_longest(*map(wrap_text, row, widths, strict=True), fillvalue=""):
        cells = []
        for part, width, is_right_aligned in zip(parts, widths, right_aligned, strict=True):
            padding = " " * (width - cell_len(part))
            cells.append(padding + part if is_right_aligned else part + padding)
        yield _COLUMN_SEPARATOR.join(cells).rstrip()


def _split_words(line: str) -> list[str]:
    """Split `line` into unbreakable tokens, each with its leading whitespace."""
    arguments = [re.escape(text) for text in _unbreakable_arguments if text in line]
    pattern = "|".join([*arguments, *_UNBREAKABLE_PATTERNS, rf"[^\s{_CJK_RANGES}]"])
    return re.findall(rf"\s*(?:(?:{pattern})+|\S)", line)
