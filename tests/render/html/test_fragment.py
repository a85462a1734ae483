"""The HTML fragment that a notebook displays."""

from kitaru_jev.render.html.page import render_html_fragment
from kitaru_jev.render.views.blocks import CaseCell, Heading, Item, Table, Verbatim


def test_fragment_escapes_the_text_of_every_block_type():
    text = "<img src=x>\x1b"
    blocks = [
        Heading(text),
        text,
        Item([text], text),
        Verbatim(text),
        Table([text], [[text], [CaseCell(text, "", [])]]),
    ]
    fragment = render_html_fragment(blocks)
    assert fragment.count(r"&lt;img src=x&gt;\x1b") == 8
    assert "<img" not in fragment
