import hashlib
import json
import uuid

import httpx
import pytest
from support import NOUL, SHARED, requires_shared

from kitaru_jev import evaluate
from kitaru_jev.jev.limits import RequestSize, estimate_tokens
from kitaru_jev.runs.preflight.preview import build_preview
from kitaru_jev.testing import make_session
from kitaru_jev.verdicts.rubric import QuestionRubric

REQUEST_BODY = {"model": "jev-1.13.0", "state": "Hi", "questions": {"q": {"type": "noul"}}}


def post_request(jev, **changes):
    jev.answers = {}
    body = {name: value for name, value in (REQUEST_BODY | changes).items() if value is not ...}
    return httpx.post(f"{jev.url}/v1/systemone", json=body, headers={"Authorization": f"Bearer {jev.key}"}).status_code


def generate_text(tokens):
    return "many words " * round(tokens * 1000 / estimate_tokens(b"many words " * 1000))


@pytest.mark.parametrize(
    ("state", "questions", "long_context", "fits"),
    [
        (30_000, [1000], False, True),
        (30_000, [3000], False, False),
        (30_000, [1000] * 30, False, True),
        (30_000, [1000] * 36, False, False),
        (250_000, [1000], True, True),
        (263_000, [1000], True, False),
    ],
)
def test_check_and_the_stand_in_apply_the_same_token_limits(jev, state, questions, long_context, fits):
    question_params = {
        f"q{number}": NOUL | {"instructions": generate_text(tokens)} for number, tokens in enumerate(questions)
    }
    session, params = (
        make_session("Hi", generate_text(state)),
        {"questions": question_params, "long_context": long_context},
    )
    row, preview = evaluate(session, **params)[0], build_preview(session, QuestionRubric(params))
    assert (row.value != "unavailable") == fits
    assert (not preview.likely_too_large) == fits
    assert (f"{preview.estimated_tokens:,} tokens" in row.explanation) is fits


def test_ids_and_hashes_cost_more_tokens_than_text():
    digests = [hashlib.sha256(bytes([number])).hexdigest() for number in range(200)]
    for text in (" ".join(digests), " ".join(str(uuid.UUID(digest[:32])) for digest in digests)):
        assert estimate_tokens(text[:5000].encode()) > 3 * estimate_tokens(generate_text(2000)[:5000].encode())


@requires_shared
def test_estimate_is_within_4_percent_of_billed_tokens():
    recorded = [json.loads(path.read_text()) for path in (SHARED / "jev-replies").glob("0*.json")]
    assert len(recorded) == 9
    for call in recorded:
        size = RequestSize.from_request(call["request"]["state"], call["request"]["questions"])
        assert size.tokens == pytest.approx(call["response"]["body"]["usage"]["input_tokens"], rel=0.04)


@pytest.mark.parametrize(
    "changes",
    [
        {"model": ...},
        {"state": 7},
        {"state": None},
        {"questions": {}},
        {"questions": {"q": {"type": "essay"}}},
        {"questions": {"q": {"type": "score", "criteria": []}}},
        {"questions": {"q": {"type": "choice", "criteria": ["a"]}}},
    ],
)
def test_stand_in_rejects_schema_violations(jev, changes):
    assert post_request(jev, **changes) == 422


def test_stand_in_accepts_at_most_64_nesting_levels(jev):
    assert [post_request(jev, state=json.loads("[" * depth + "]" * depth)) for depth in (63, 64, 400)] == [
        200,
        422,
        422,
    ]


def test_stand_in_limits_tokens_per_second(jev):
    jev.tokens_per_second = 1  # so that the first request uses up minutes
    assert [post_request(jev), post_request(jev)] == [200, 429]
