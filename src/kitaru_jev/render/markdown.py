"""Format blocks as Markdown. All text is escaped, so that recorded content cannot inject markup."""

import re
from collections.abc import Sequence

from kitaru_jev.render.views.blocks import Block, Heading, Item, Table, Verbatim, format_cell
from kitaru_jev.text import escape_control_characters


def to_markdown(blocks: Sequence[Block]) -> str:
    return "\n\n".join(map(_format_block, blocks)) + "\n"


def _format_block(block: Block) -> str:
    if isinstance(block, Table):
        header, *rows = ([_escape_markdown(value) for value in row] for row in (block.columns, *block.rows))
        return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
    if isinstance(block, Item):
        title = f"- {' · '.join(map(_escape_markdown, block.title))}"
        return f"{title}\n  > {_escape_markdown(block.detail)}" if block.detail else title
    if isinstance(block, Verbatim):
        fence = "`" * max([3, *(len(backticks) + 1 for backticks in re.findall("`+", block.text))])
        return f"{fence}\n{escape_control_characters(block.text).strip()}\n{fence}"
    return f"### {_escape_markdown(block.text)}" if isinstance(block, Heading) else _escape_markdown(block)


def _escape_markdown(value: object) -> str:
    text = format_cell(value).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    text = re.sub(r"[\\`*\[\]|~#!$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=]", r"\\\g<0>", text)
    return re.sub(r"^(\d+)([.)] )", r"\1\\\2", text)  # "1. " would start an ordered list
