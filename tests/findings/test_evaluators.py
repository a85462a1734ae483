import json
import threading

import pytest
import typesafe_sdk as sdk
from support import ROOT, make_assistant_message, read_jsonl, write_sessions

from kitaru_jev import InputError, JevError, JevJudge, evaluate_findings
from kitaru_jev.findings import check_corruptions
from kitaru_jev.openevals import create_detection_evaluator, create_findings_evaluator, create_report_evaluator
from kitaru_jev.testing import Fault, StubJudge, make_session

RUN = json.loads((ROOT / "examples/findings/run.json").read_text())
ACCEPTING_ANSWERS = {"genuine": 0.9, "supported": 0.9, "duplicate": 0.1, "severity": 0.9}


def make_finding(claim, **fields):
    return {"claim": claim, "severity": "low", "evidence": "A captured response", **fields}


def grade_findings(judge, outputs, inputs=None, **options):
    return {r["key"]: r for r in create_findings_evaluator(judge, **options)(inputs=inputs, outputs=outputs)}


def test_finding_request_contains_its_evidence_and_earlier_peers():
    judge = StubJudge(ACCEPTING_ANSWERS)
    grade_findings(judge, RUN["findings"][:2], {"evidence": [{"id": k, "text": v} for k, v in RUN["evidence"].items()]})
    first, second = sorted(judge.calls, key=lambda call: call[0]["finding"]["id"])
    without_citations = [{k: v for k, v in f.items() if k != "evidence_ids"} for f in RUN["findings"]]
    assert second[0] == {
        "finding": without_citations[1],
        "evidence": [{"id": "E2", "content": {"text": RUN["evidence"]["E2"]}}],
        "peers": [without_citations[0]],
    }
    assert set(first[1]) == set(ACCEPTING_ANSWERS) - {"duplicate"}
    assert set(second[1]) == set(ACCEPTING_ANSWERS)


def test_result_contains_counts_probabilities_and_provenance():
    result = grade_findings(StubJudge(ACCEPTING_ANSWERS), RUN, threshold=0.7, floor=0.8)["finding_supported_rate"]
    assert (
        result["comment"]
        == "4 of 5 findings accepted at p(yes) >= 0.70; not accepted: F5; cited evidence is missing: E9"
    )
    metadata = result["metadata"]
    assert metadata["findings"][4] == {"id": "F5", "probability": 0.9, "accepted": False}
    assert metadata["missing_evidence"] == [{"id": "F5", "evidence_ids": ["E9"]}]
    assert (metadata["threshold"], metadata["floor"], metadata["passed"], metadata["model"]) == (0.7, 0.8, True, "stub")
    assert metadata["input_tokens"] > 0


def test_only_the_later_of_two_distant_duplicates_is_rejected():
    findings = [make_finding(f"Page {n} of the manual has typo number {n}") for n in range(300)]
    findings[3], findings[290] = (
        make_finding("Invoices export leaks customer addresses"),
        make_finding("Addresses leak from the invoice export"),
    )

    def is_duplicate(state):
        return float(all("export" in str(side) for side in (state["finding"], state["peers"])))

    judge = StubJudge(ACCEPTING_ANSWERS | {"duplicate": is_duplicate})
    result = grade_findings(judge, findings)["finding_unique_rate"]
    assert [entry["id"] for entry in result["metadata"]["findings"] if not entry["accepted"]] == ["#291"]
    assert max(len(state["peers"]) for state, _ in judge.calls) == 5


def test_finding_without_severity_is_listed_as_left_out():
    result = grade_findings(StubJudge(ACCEPTING_ANSWERS), RUN)["severity_justified_rate"]
    assert (result["score"], result["metadata"]["total"], result["metadata"]["left_out"]) == (1, 4, ["F5"])
    assert grade_findings(StubJudge(ACCEPTING_ANSWERS), ["Just a claim"])["severity_justified_rate"]["score"] is None


@pytest.mark.parametrize(
    ("p", "options", "score", "passed"),
    [
        (0.8, {"threshold": 0.8, "floor": 1}, 1, True),
        (0.79, {"threshold": 0.8, "floor": 0.01}, 0, False),
        (0, {"threshold": 0}, 1, None),
        (0, {"floor": 0}, 0, True),
    ],
)
def test_threshold_and_floor_are_independent_and_may_be_zero(p, options, score, passed):
    result = grade_findings(StubJudge({"genuine": p}), [make_finding("a")], **options)["finding_genuine_rate"]
    assert (result["score"], result["metadata"]["passed"]) == (score, passed)


def test_questions_can_be_replaced_and_added():
    judge = StubJudge(ACCEPTING_ANSWERS | {"vague": 0.9})
    questions = {
        "genuine": sdk.Noul(instructions="Real?"),
        "duplicate": "Seen before?",
        "vague": {"instructions": "Vague?", "pass_when": "no"},
    }
    results = grade_findings(judge, [make_finding("a"), make_finding("b")], questions=questions)
    assert (results["finding_unique_rate"]["score"], results["finding_vague_rate"]["score"]) == (1, 0)
    assert judge.calls[0][1]["genuine"] == {"type": "noul", "instructions": "Real?"}


@pytest.mark.parametrize(
    ("options", "outputs", "message"),
    [
        ({}, [], "no findings"),
        ({}, {"claim": "a"}, "must be a list"),
        ({}, [None], "Finding 1 must be"),
        ({}, {"findings": ["a"], "evidence": [{"id": 1}, {"id": 1}]}, "id '1' twice"),
        ({"threshold": 80}, ["a"], "threshold is not valid"),
        ({"floor": {"genuine": 0.5}}, ["a"], "floor names 'genuine'"),
        ({"floor": {"objectives_detected_rate": 0.5}}, ["a"], "which this evaluator lacks"),
        ({"questions": {"x": {"instructions": "X?", "decisive_at": 0.9}}}, ["a"], "decisive_at has no effect"),
    ],
)
def test_invalid_input_sends_no_request(options, outputs, message):
    judge = StubJudge()
    with pytest.raises(InputError, match=message):
        grade_findings(judge, outputs, **options)
    assert judge.calls == []


def test_api_failure_raises_instead_of_rejecting_the_finding(jev):
    jev.faults.append(Fault.of(402, "billing_error"))
    with pytest.raises(JevError, match="no credit"):
        grade_findings(JevJudge(), RUN)


def test_custom_judge_is_called_concurrently():
    barrier = threading.Barrier(20, timeout=30)

    class CustomJudge:
        def ask(self, state, questions):
            barrier.wait()
            return {name: sdk.NoulAnswer(noul=0.9) for name in questions}

    result = grade_findings(CustomJudge(), [make_finding(str(n)) for n in range(20)])["finding_genuine_rate"]
    assert (result["score"], result["metadata"]["input_tokens"]) == (1, None)


def test_detection_counts_an_uncertain_match_as_a_miss():
    answers = {"booking-access": ("finding_3", 0.5), "discount-reuse": ("finding_2", 0.49), "past-dates": "none"}
    judge = StubJudge({"match": lambda state: answers[state["objective"]["id"]]})
    [result] = create_detection_evaluator(judge)(outputs=RUN, reference_outputs=RUN)
    metadata = result["metadata"]
    assert (result["score"], metadata["uncertain"], metadata["missed"]) == (1 / 3, ["discount-reuse"], ["past-dates"])
    assert metadata["objectives"][0]["finding"] == "F3"
    assert list(judge.calls[0][1]["match"]["criteria"])[:2] == ["none", "finding_1"]


def test_detection_splits_findings_across_choices():
    def select_option(state, name, question):
        return next(
            (label for label, text in question["criteria"].items() if f'"{state["objective"]}"' in text), "none"
        )

    judge = StubJudge(select_option)
    [result] = create_detection_evaluator(judge)(
        outputs=[f"bug {n}" for n in range(600)], reference_outputs=["bug 599", "x", "bug 0"]
    )
    assert [entry["finding"] for entry in result["metadata"]["objectives"]] == ["#600", None, "#1"]
    assert max(len(questions["match"]["criteria"]) for _, questions in judge.calls) == 255


def test_detection_without_findings_scores_zero_and_sends_no_request():
    judge = StubJudge()
    assert (create_detection_evaluator(judge)(outputs=[], reference_outputs=["a"])[0]["score"], judge.calls) == (0, [])
    with pytest.raises(InputError, match="at least one objective"):
        create_detection_evaluator(judge)(outputs=["a"], reference_outputs=[])


def test_report_scores_are_normalised():
    questions = {
        "actionable": {
            "instructions": "Can a reader act on `report`?",
            "criteria": ["No step is given", "Each step is given"],
        }
    }
    evaluator = create_report_evaluator(StubJudge({"report_reads_human": 2.4, "actionable": 0.5}), questions, floor=0.8)
    assert [(r["key"], r["score"], r["metadata"]["passed"]) for r in evaluator(outputs="Text")] == [
        ("report_reads_human", 0.8, True),
        ("actionable", 0.5, False),
    ]
    with pytest.raises(InputError, match="report is empty"):
        evaluator(outputs=" ")


def test_credentials_are_masked_on_every_route(jev):
    secret = "ghp_" + "a1B2" * 9
    run = {
        "findings": [make_finding(secret, id=secret, evidence_ids=["e"]), make_finding("b")],
        "evidence": {"e": secret},
        "report": secret,
    }
    factories = create_findings_evaluator, create_detection_evaluator, create_report_evaluator
    results = [factory(JevJudge())(outputs=run, reference_outputs=[secret]) for factory in factories]
    rows = evaluate_findings(make_session("Review", run), report="/report", objectives=[secret])
    check_corruptions(JevJudge(), make_finding(secret))
    assert len(jev.requests) == 11
    assert secret not in str([request.body for request in jev.requests]) + str(results) + str(rows)
    assert "1 credential masked" in rows[0].explanation


@pytest.mark.parametrize("named_in", ["inputs", "outputs"])
def test_secret_identified_elsewhere_in_the_run_is_masked(jev, named_in):
    run, named = {"findings": ["Logged in with t9Xk2mQv"], "report": "t9Xk2mQv"}, {"password": "t9Xk2mQv"}
    for factory in (create_findings_evaluator, create_detection_evaluator, create_report_evaluator):
        factory(JevJudge())(inputs=named, outputs=run, reference_outputs=["a"])
    evaluate_findings(make_session("Review", run, [{"tool_name": "t", named_in: named}]))
    assert [b"t9Xk2mQv" in request.body for request in jev.requests] == [False] * 4


@pytest.mark.parametrize(
    ("citations", "shared_evidence", "sent", "missing"),
    [
        (["E1"], {}, [], ["E1"]),
        (["logs/b.txt", "logs/a.txt"], {"logs/a.txt": "A"}, [{"id": "logs/a.txt", "content": "A"}], ["logs/b.txt"]),
        ([{"id": "E1", "line": 3}, {"id": "E9"}], {"E1": "A"}, [{"id": "E1", "line": 3, "content": "A"}], ["E9"]),
        ("导出接口返回500错误", {"E1": "A"}, ["导出接口返回500错误"], []),
        ("GET / gave 500", "raw log text", ["GET / gave 500"], []),
        (
            "secret",
            {"secret": "GET /config gave 200 to anyone"},
            [{"id": "secret", "content": "GET /config gave 200 to anyone"}],
            [],
        ),
    ],
)
def test_citations_are_distinguished_from_inline_evidence(citations, shared_evidence, sent, missing):
    judge = StubJudge(ACCEPTING_ANSWERS)
    result = grade_findings(judge, [make_finding("a", evidence=citations, id=None)], {"evidence": shared_evidence})[
        "finding_supported_rate"
    ]
    assert judge.calls[0][0]["evidence"] == sent
    assert result["metadata"]["missing_evidence"] == ([{"id": "#1", "evidence_ids": missing}] if missing else [])


@pytest.mark.parametrize(
    ("first", "last"),
    [
        (
            make_finding("Export crashes", evidence="NullPointer at Exporter:42"),
            make_finding("CSV download fails", evidence="saw NullPointer, Exporter:42"),
        ),
        (make_finding("导出接口在大文件时返回错误"), make_finding("大文件时导出接口返回错误")),
    ],
)
def test_peer_is_matched_by_evidence_or_character_bigrams(first, last):
    judge = StubJudge(ACCEPTING_ANSWERS)
    grade_findings(judge, [first, *(make_finding(f"Typo {n}") for n in range(9)), last], concurrency=1)
    assert judge.calls[-1][0]["peers"][0]["claim"] == first["claim"]


def test_peers_with_the_same_claim_include_their_evidence():
    judge = StubJudge(ACCEPTING_ANSWERS)
    grade_findings(judge, [make_finding("Returns 500", evidence=path) for path in ("/export", "/login")], concurrency=1)
    assert judge.calls[1][0]["peers"][0]["evidence"] == ["/export"]


@pytest.mark.parametrize(
    "wrap",
    [json.dumps, lambda run: {"output": run}, lambda run: make_assistant_message(f"```json\n{json.dumps(run)}\n```")],
)
def test_wrapped_run_is_unwrapped_and_a_missing_report_raises(wrap):
    assert grade_findings(StubJudge(ACCEPTING_ANSWERS), wrap(RUN))["finding_supported_rate"]["score"] == 0.8
    with pytest.raises(InputError, match="report is empty"):
        create_report_evaluator(StubJudge())(outputs=wrap({"findings": []}))


def test_oversized_report_does_not_affect_the_finding_metrics(jev):
    run = {"findings": [make_finding(str(n), proof="step " * 5000) for n in range(7)], "report": "word " * 40_000}
    *rates, report = evaluate_findings(make_session("Review", run), report="/report")
    assert {row.value for row in rates} == {None}
    assert report.value == "unavailable"
    assert "Shorten the report" in report.explanation


def answer_sensitively(state, name, question):
    is_corrupted = {"supported": not state["evidence"], "severity": state["finding"]["severity"] == "critical"}
    return 0.2 if is_corrupted.get(name) else 0.9


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (answer_sensitively, [(True, []), (True, [])]),
        (
            ACCEPTING_ANSWERS | {"supported": lambda state: 0.9 if state["evidence"] else 0.82},
            [(False, []), (False, [])],
        ),
        (
            lambda state, *_: min(answer_sensitively(state, name, {}) for name in ACCEPTING_ANSWERS),
            [(True, ["severity"]), (True, ["genuine", "supported"])],
        ),
    ],
    ids=["discerning", "within noise", "indiscriminate"],
)
def test_corruption_checks(answers, expected):
    checks = check_corruptions(StubJudge(answers), make_finding("Export fails"))
    assert [(check.fell, check.moved) for check in checks] == expected
    assert all(check.passed for check in checks) is (answers is answer_sensitively)


def test_corruption_check_rejects_a_severity_that_is_not_inflated():
    with pytest.raises(InputError, match="does not inflate"):
        check_corruptions(StubJudge(), make_finding("a", severity="Blocker"))


def test_metrics_become_rows_with_the_floor_as_target(jev):
    jev.answers = ACCEPTING_ANSWERS | {"match": "finding_1", "report_reads_human": 3}
    session = make_session({"expected": ["Leak"]}, json.dumps({"result": RUN}))
    pointers = {name: f"/result/{name}" for name in ("findings", "evidence", "report")}
    rows = evaluate_findings(session, **pointers, objectives="/expected", floor={"finding_supported_rate": 0.81})
    assert [(row.name, row.score, row.target_score, row.passed) for row in rows] == [
        ("finding_genuine_rate", 1, None, None),
        ("finding_supported_rate", 0.8, 0.81, False),
        ("finding_unique_rate", 1, None, None),
        ("severity_justified_rate", 1, None, None),
        ("objectives_detected_rate", 1, None, None),
        ("report_reads_human", 1, None, None),
    ]


@pytest.mark.parametrize(("outputs", "detected"), [({"findings": []}, 0), ({"issues": ["a"]}, None), (None, None)])
def test_output_without_findings_gives_rows_without_a_score(jev, outputs, detected):
    *rates, detection = evaluate_findings(make_session("Review", outputs), objectives=["Leak"], floor=0)
    assert {(row.value, row.score, row.passed) for row in rates} == {("no_findings", None, None)}
    assert (detection.score, jev.requests) == (detected, [])


def test_findings_run_from_a_file_and_on_the_resident_worker(cli, jev, kitaru):
    jev.answers, params, session = (
        ACCEPTING_ANSWERS,
        ROOT / "examples/findings/params.yaml",
        make_session("Review", RUN),
    )
    assert cli("run", params, "--sessions", write_sessions("s.jsonl", [session]), "--out", "file.jsonl").status == 0
    from_file = sorted(request.body for request in jev.requests)
    jev.requests.clear()
    ids = kitaru.record_sessions([session])
    assert cli("register", "--findings", "--json").json["entrypoint"] == "kitaru_jev:evaluate_findings"
    assert cli("run", params, *ids).status == 0
    assert sorted(request.body for request in jev.requests) == from_file
    stored = {row.name: (row.score, row.target_score) for row in kitaru.list_rows(ids)}
    assert stored == {row["name"]: (row["score"], row["target_score"]) for row in read_jsonl("file.jsonl")}
    assert cli("report", *ids, "--params", params, "--model", "stand-in", "--min-pass-rate", 1).status == 0
