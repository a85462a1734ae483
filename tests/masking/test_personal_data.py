"""Personal data presets. Every address and number here is fictitious or reserved for documentation."""

import subprocess
import sys

import pytest
from result_builders import build_rows
from support import NOUL

from kitaru_jev.masking import Masked, mask
from kitaru_jev.runs.preflight.lint import lint_params
from kitaru_jev.testing import make_session
from kitaru_jev.verdicts.rubric import QuestionRubric

FORMATS = {
    "email": ["a.b+c@shop.example", "A.B+C@SHOP.EXAMPLE", "a.b%2Bc%40shop.example"],
    "phone": ["+1 (415) 555-0132", "(415) 555-0132", "415.555.0132", "+14155550132"],
    "iban": ["DE89 3704 0044 0532 0130 00", "DE89370400440532013000"],
    "ip": ["203.0.113.9"],
}


@pytest.mark.parametrize("preset", FORMATS)
def test_all_formats_of_one_value_share_a_placeholder(preset):
    text = f"The {preset} is " + " or ".join(FORMATS[preset]) + " and so on."
    expected = f"The {preset} is " + " or ".join([f"[masked {preset} #1]"] * len(FORMATS[preset])) + " and so on."
    assert mask(text, [preset]) == mask(text, ["personal"]) == Masked(expected, (), (f"[masked {preset} #1]",))
    assert mask(text) == Masked(text)


def test_placeholders_are_numbered_per_kind():
    masked = mask("メールはa@b.exampleです。c@d.example, 020 7946 0958, 2001:db8::1", ["personal"]).value
    assert masked == "メールは[masked email #1]です。[masked email #2], [masked phone #1], [masked ip #1]"


@pytest.mark.parametrize("card", ["4111 1111 1111 1111", "4111-1111-1111-1111", "4111111111111111", 4111111111111111])
def test_card_is_masked_by_default_except_for_its_last_digits(card):
    assert mask({"paid_with": card}).value == {"paid_with": "[masked card #1 ending 1111]"}


def test_unformatted_number_is_a_phone_number_only_if_labelled():
    masked = mask([{"phone": 4155550123, "total": "4155550188"}, "Rang 4155550123 twice."], ["phone"]).value
    assert masked == [{"phone": "[masked phone #1]", "total": "4155550188"}, "Rang [masked phone #1] twice."]


@pytest.mark.parametrize(
    "value",
    [
        "On 2026-01-05 at 10:30:45, or 12.05.2026, for $1,234.56 or 1234.5678",
        "order 4155550100, order 415-555-0101, order 4111111111111111",
        {"order_id": "4111111111111111", "ratio": 0.4111111111111111},
        "4111 1111 1111 1112 and 1234 5678 9012 3456 and 0.4111111111111111",
        "DE00370400440532013000",
        "logo@2x.png git@host.example:a/b react@18.2.0",
        "version 1.2.3.4, Chrome/120.0.0.0, 127.0.0.1, std::abc, 300.1.1.1",
    ],
    ids=str,
)
def test_dates_prices_and_order_numbers_are_not_masked(value):
    assert mask(value, ["personal"]) == Masked(value)


@pytest.mark.parametrize("alias", ["Email", "emails", "e-mail", "email_address", "PII"])
def test_preset_aliases_resolve_to_the_preset(alias):
    assert mask("Email: a@b.example", [alias]).value == "Email: [masked email #1]"


def test_row_counts_credentials_and_personal_data_separately():
    session = make_session("Hi", {"password": "t9Xk2mQv7Lp0", "to": ["a@b.example", "c@d.example"]})
    [row] = build_rows({"q": NOUL}, {"q": 0.9}, session, redact=["email"])
    assert "1 credential masked · 2 pieces of personal data masked" in row.explanation


def test_validation_libraries_are_imported_lazily():
    script = (
        "import sys; from kitaru_jev.masking import mask; mask('Order 48213377, +44 20 7946 0958');"
        "print({'phonenumbers', 'stdnum'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize("entry", ["name", "Street address", "date_of_birth", "SSN"])
def test_unsupported_preset_produces_a_lint_warning(entry):
    params = {"questions": {"q": {"type": "noul", "instructions": "Is it done?"}}, "redact": ["email", entry, "A-1"]}
    [warning] = [warning for warning in lint_params(QuestionRubric(params)) if warning.rule == "no-such-preset"]
    assert f"{entry!r}" in warning.message


def test_non_english_labels_are_recognised_and_times_are_not_phone_numbers():
    text = "电话:13800138000, GET /users/203.0.113.9 at 09.30-10.45, tool call 1767225600"
    assert mask(text, ["personal"]).value == (
        "电话:[masked phone #1], GET /users/[masked ip #1] at 09.30-10.45, tool call 1767225600"
    )
