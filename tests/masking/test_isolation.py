"""Strings are searched as one batch, but no string may affect what is detected in another."""

import pytest

from kitaru_jev.masking import mask

LONG_COOKIE = "request " * 12 + "Cookie: " + "theme=dark; " * 30
TEXTS = [
    "<td>Password</td><td>swordfish</td>",
    "| password | swordfish |",
    "api key: swordfish",
    "secret key: swordfish",
    "fetch -u ann:swordfish",
    "curl -u ann:swordfish",
    "identified by swordfish",
    "Insert Into users (name, password) values ('ann', 'swordfish')",
    "ann Summer2026!",
    "4111 1111 1111 1111",
    "name,password\nann,swordfish",
    'password: "',
    LONG_COOKIE + "session=t9Xk2mQv7Lp0",
]
NEIGHBORS = [
    "a: b",
    "a = b",
    "next_page",
    "existing_",
    "curl it",
    "identified by 'x'",
    "insert into",
    "net user x",
    "order id",
    "a,b",
    LONG_COOKIE,
]


@pytest.mark.parametrize("text", TEXTS, ids=lambda text: text[:40])
def test_masking_is_independent_of_neighboring_strings(text):
    expected = mask(text).value
    for neighbor in NEIGHBORS:
        # The batch is sorted, so the prefix puts the neighbor before or after `text`.
        for prefix in ("! ", "~ "):
            assert mask([text, prefix + neighbor]).value == [expected, prefix + neighbor]


def test_password_in_a_table_cell_is_masked_after_a_string_with_a_colon():
    masked = mask(["1: b", "<td>Password</td><td>swordfish</td>"])
    assert masked.value == ["1: b", "<td>Password</td><td>[masked password #1]</td>"]
