"""Replacement of binary blobs."""

import base64
import random

import pytest
from support import build_state_fields, build_state_for

from kitaru_jev.testing import make_session

BYTES = random.Random(0).randbytes(3000)
BASE64 = base64.b64encode(BYTES).decode()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (BASE64, "[binary data, 4,000 characters]"),
        (base64.urlsafe_b64encode(BYTES).decode(), "[binary data, 4,000 characters]"),
        (base64.encodebytes(BYTES[:570]).decode(), "[binary data, 769 characters]\n"),
        (BYTES.hex(), "[binary data, 6,000 characters]"),
        (f"See data:image/png;base64,{'A' * 400} here", "See data:image/png;base64,[binary data, 400 characters] here"),
        (f'{{"image": "{BASE64}"}}', '{"image": "[binary data, 4,000 characters]"}'),
        ({"encrypted_content": "A" * 400}, {"encrypted_content": "[binary data, 400 characters]"}),
    ],
    ids=range(7),
)
def test_blob_is_replaced_with_a_size_marker_and_counted(value, expected):
    state = build_state_for(make_session("Hi", value))
    assert state.fields["final_answer"] == expected
    assert state.blob_count == 1
    assert build_state_fields("Hi", value, compact=False)["final_answer"] == value


@pytest.mark.parametrize(
    "text",
    ["-" * 500, "GATTACA" * 100, "1234567890" * 200, "/Docs/a-very-long-path-2024" * 20, "語" * 500],
    ids=range(5),
)
def test_long_text_is_not_a_blob(text):
    assert build_state_fields("Hi", text)["final_answer"] == text
