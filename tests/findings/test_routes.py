"""A run is graded the same in Kitaru and in openevals, however it is wrapped."""

import json

import pytest
from support import ROOT, make_assistant_message, make_system_message, make_user_message

from kitaru_jev import InputError, JevJudge, evaluate_findings
from kitaru_jev.errors import TooLargeError
from kitaru_jev.openevals import create_detection_evaluator, create_findings_evaluator, create_report_evaluator
from kitaru_jev.testing import StandIn, make_session

EXAMPLE = json.loads((ROOT / "examples/findings/run.json").read_text())
OBJECTIVES, EVIDENCE = EXAMPLE["objectives"], EXAMPLE["evidence"]
# Findings with the same claim are distinguished by their evidence. Each credential gets a numbered placeholder.
DUPLICATES = [{"claim": f"Leaks ghp_{'a1B2' * 9}", "evidence_ids": [cited]} for cited in ("E1", "E2")]
FINDINGS, REPORT = EXAMPLE["findings"] + DUPLICATES, f"The export leaks ghp_{'c3D4' * 9}."
RUN = {"findings": FINDINGS, "evidence": EVIDENCE, "report": REPORT}


def to_text(content):
    return content if isinstance(content, str) else json.dumps(content)


def build_parts(kind, content):
    return [{"type": kind, "text": to_text(content)}]


WRAPPERS = {
    "none": lambda content: content,
    "JSON text": to_text,
    "fenced": lambda content: content if isinstance(content, str) else f"```json\n{json.dumps(content)}\n```",
    "LangSmith": lambda content: {"output": content},
    "LangSmith text": lambda content: {"output": to_text(content)},
    "LangSmith message": lambda content: {"output": make_assistant_message(to_text(content))},
    "message": lambda content: make_assistant_message(to_text(content)),
    "message as text": lambda content: json.dumps(make_assistant_message(to_text(content))),
    "one message": lambda content: [make_assistant_message(to_text(content))],
    "history": lambda content: [
        make_system_message("Review it"),
        make_user_message("Go"),
        make_assistant_message(to_text(content)),
    ],
    "LangGraph": lambda content: {"messages": [make_user_message("Go"), make_assistant_message(to_text(content))]},
    "LangChain": lambda content: {"type": "ai", "content": to_text(content)},
    "OpenAI chat": lambda content: {"choices": [{"index": 0, "message": make_assistant_message(to_text(content))}]},
    "OpenAI Responses": lambda content: {
        "output": [make_assistant_message(build_parts("output_text", content), type="message")]
    },
    "Anthropic": lambda content: make_assistant_message(build_parts("text", content), type="message"),
    "Gemini": lambda content: {"candidates": [{"content": {"role": "model", "parts": [{"text": to_text(content)}]}}]},
}
for_each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


@pytest.fixture(scope="module")
def stand_in():
    answers = {"genuine": 0.9, "supported": 0.9, "duplicate": 0.1, "match": "finding_2", "report_reads_human": 2}
    with StandIn(answers) as server:
        yield server


@pytest.fixture
def jev(isolated, stand_in, monkeypatch):
    """Share one stand-in across this module, which has many small tests."""
    for name, value in stand_in.env.items():
        monkeypatch.setenv(name, value)
    stand_in.requests.clear()
    return stand_in


def pop_request_bodies(jev):
    bodies = sorted(request.body for request in jev.requests)
    jev.requests.clear()
    return bodies


def grade_in_kitaru(jev, inputs, outputs, **params):
    rows = evaluate_findings(make_session(inputs, outputs), **params)
    return {row.name: row.score for row in rows if row.value != "no_findings"}, pop_request_bodies(jev)


def grade_in_openevals(jev, inputs, outputs, *factories):
    arguments = {"inputs": inputs, "outputs": outputs, "reference_outputs": OBJECTIVES}
    return {
        result["key"]: result["score"] for create in factories for result in create(JevJudge())(**arguments)
    }, pop_request_bodies(jev)


@for_each_wrapper
def test_complete_run_is_graded_identically_on_both_routes(jev, wrap):
    params = {"objectives": OBJECTIVES, "report": "/report"}
    factories = create_findings_evaluator, create_detection_evaluator, create_report_evaluator
    scores, requests = expected = grade_in_kitaru(jev, "Go", RUN, **params)
    assert scores["finding_supported_rate"] == 6 / 7
    assert len(scores) == 6
    assert len(requests) == 7 + 3 + 1
    assert grade_in_kitaru(jev, "Go", wrap(RUN), **params) == expected
    assert grade_in_openevals(jev, "Go", wrap(RUN), *factories) == expected


@for_each_wrapper
def test_bare_findings_list_uses_the_evidence_in_the_input(jev, wrap):
    inputs, expected = {"evidence": EVIDENCE}, grade_in_kitaru(jev, "Go", RUN, objectives=OBJECTIVES)
    assert grade_in_kitaru(jev, inputs, wrap(FINDINGS), objectives=OBJECTIVES) == expected
    assert (
        grade_in_openevals(jev, inputs, wrap(FINDINGS), create_findings_evaluator, create_detection_evaluator)
        == expected
    )


@for_each_wrapper
def test_bare_report_is_graded_identically_on_both_routes(jev, wrap):
    expected = grade_in_openevals(jev, "Go", REPORT, create_report_evaluator)
    assert expected[0] == {"report_reads_human": 2 / 3}
    assert grade_in_kitaru(jev, "Go", wrap(REPORT), report="") == expected
    assert grade_in_openevals(jev, "Go", wrap(REPORT), create_report_evaluator) == expected


@for_each_wrapper
@pytest.mark.parametrize(
    "content", ["I could not finish.", {"issues": ["a"]}, {"findings": []}, [make_user_message("Go")]]
)
def test_wrapper_is_not_graded_as_findings(jev, wrap, content):
    assert grade_in_kitaru(jev, "Go", wrap(content)) == ({}, [])
    with pytest.raises(InputError, match=r"must be a list|no findings"):
        grade_in_openevals(jev, "Go", wrap(content), create_findings_evaluator)


@pytest.mark.parametrize(
    ("outputs", "pointers"),
    [
        ({"output": RUN}, {"findings": "/output/findings"}),
        (make_assistant_message(to_text(RUN)), {"findings": "/content/findings"}),
        (
            [make_user_message("Go"), make_assistant_message(to_text(RUN)), make_assistant_message("Done")],
            {"findings": "/1/content/findings"},
        ),
        ({"a/b": {"findings": FINDINGS}, "evidence": EVIDENCE}, {"findings": "/a~1b/findings"}),
        ({"bugs": FINDINGS, "logs": EVIDENCE, "evidence": {}}, {"findings": "/bugs", "evidence": "/logs"}),
        (
            make_assistant_message(to_text({"bugs": FINDINGS, "logs": EVIDENCE})),
            {"findings": "/bugs", "evidence": "/logs"},
        ),
        (RUN | {"messages": [make_user_message("Go"), make_assistant_message(to_text({"findings": ["A draft"]}))]}, {}),
    ],
)
def test_pointer_resolves_from_the_output_or_inside_its_wrapper(jev, outputs, pointers):
    assert grade_in_kitaru(jev, "Go", outputs, **pointers) == grade_in_kitaru(jev, "Go", RUN)


def test_deep_nesting_outside_the_findings_is_ignored(jev):
    deep = "end"
    for _ in range(2000):
        deep = {"next": deep}
    assert grade_in_kitaru(jev, deep, RUN | {"trace": deep}) == grade_in_kitaru(jev, "Go", RUN)


def test_oversized_finding_raises_in_openevals_and_is_unavailable_in_kitaru(jev):
    run = {"findings": ["word " * 40_000], "report": "Short"}
    with pytest.raises(TooLargeError, match="Shorten the finding"):
        create_findings_evaluator(JevJudge())(outputs=run)
    rows = evaluate_findings(make_session("Go", run), report="/report")
    assert [row.value for row in rows] == ["unavailable"] * 4 + [None]


@pytest.mark.parametrize(
    ("name", "hint"),
    [("genuine", "lacks. Use"), ("objectives_detected_rate", "needs `objectives`"), ("report_reads_human", "`report`")],
)
def test_floor_for_an_ungraded_metric_is_rejected(jev, name, hint):
    with pytest.raises(InputError, match=hint):
        evaluate_findings(make_session("Go", RUN), floor={name: 0.5})
    with pytest.raises(InputError, match=hint):
        create_findings_evaluator(JevJudge(), floor={name: 0.5})
