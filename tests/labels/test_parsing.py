import pytest
from support import CHOICE, NOUL, SCORE

from kitaru_jev.labels.parsing import build_label_parser, parse_free_text
from kitaru_jev.params.model import Params


def parse_answer(text, question=NOUL):
    parser = build_label_parser(Params.parse({"questions": {"q": question}}).questions["q"], has_verdicts=True)
    label = parse_free_text(text, parser)
    return label and (label.answer or label.kind)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Yes, it says 3 days", "yes"),
        ("Yes, no tool gave that time.", "yes"),
        ("YES!", "yes"),
        ("yes it does", "yes"),
        ("**Yes** \u2014 see the last sentence", "yes"),
        ('Yes: it asks "anything else?"', "yes"),
        ("No.", "no"),
        ("No it doesn't", "no"),
        ("Nope - the tool said so", "no"),
        ("no\nThe reply is curt", "no"),
        ("Fail (rude)", "no"),
        ("N/A, nothing was promised", "n/a"),
    ],
)
def test_label_may_be_followed_by_a_reason(text, expected):
    assert parse_answer(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "No idea",
        "No clue, sorry",
        "not sure",
        "yes and no",
        "Yes, and no",
        "yes/no",
        "Yes?",
        "No, wait, yes",
        "Yes, maybe",
        "No one could tell",
        "No. I don\u2019t know",
        "Yes, but I'm not 100% sure",
        "No way to tell",
        "Nothing wrong",
        "Yesterday it did",
        "no comment",
        "Yes, for the refund; no for the date",
        "No, I can't really tell",
        "No-brainer",
        "Pass, no idea",
        "I would say yes",
        "no answer",
        "No, sorry, yes it does",
        "Yes, sort of",
        "",
    ],
)
def test_hedged_or_ambiguous_text_has_no_label(text):
    assert parse_answer(text) is None


def test_choice_is_parsed_only_if_unambiguous():
    texts = "Refund, in full", "refund, or swap", "refund denied", "swap; refund"
    assert [parse_answer(text, CHOICE) for text in texts] == ["refund", None, None, None]


def test_level_is_parsed_only_if_unambiguous():
    texts = "2 - easy to follow", "Passable.", "1.5", "1,5", "1 - 2", "2 sentences are muddled", "2/5"
    assert [parse_answer(text, SCORE) for text in texts] == ["2", "1", None, None, None, None, None]
