from pathlib import Path

import pytest
from support import NOUL, PARAMS, SCORE, write_json, write_jsonl

GATE = "--min-pass-rate", 0.5
CONDITION = NOUL | {"pass_when": None}
CONDITIONAL = {"questions": {"polite": NOUL | {"applies_when": "asked"}, "asked": CONDITION}}


def make_params(**question_fields):
    return PARAMS | {"questions": {"polite": NOUL | question_fields}}


@pytest.mark.parametrize(
    ("other_options", "difference", "filter_options"),
    [
        ({"params": make_params(instructions="Is it kind?")}, "instructions", ["--params", "p.json"]),
        ({"params": PARAMS | {"state": "full"}}, "state", ["--params", "p.json"]),
        ({"model": "another"}, "models another and jev-1.13.0", ["--model", "jev-1.13.0"]),
    ],
)
def test_rows_with_different_params_or_models_are_not_pooled(
    cli, get_report, results, other_options, difference, filter_options
):
    paths = results({"a": 0.9}), results({"b": 0.9}, name="other.jsonl", **other_options)
    write_json("p.json", PARAMS)
    result = cli("report", *paths)
    assert result.status == 2
    assert difference in result.err
    report = get_report(*paths, *filter_options)
    assert (report["passed"], report["errors"]) == (1, 1)


def test_aliases_of_one_model_are_pooled(cli, results):
    paths = results({"a": 0.9}), results({"a": 0.9, "b": 0.9}, name="b.jsonl", model="typesafe/jev-1.13")
    assert cli("report", *paths, *GATE).status == 0
    assert cli("compare", *paths, "--json").json["questions"]["polite"]["differs_in"] == []


@pytest.mark.parametrize("outcome", [0.95, "error"])
@pytest.mark.parametrize(("instructions", "status"), [("Is it kind?", 2), (NOUL["instructions"], 0)])
def test_two_wordings_of_the_same_sessions_are_refused(cli, results, outcome, instructions, status):
    other = results([outcome], make_params(instructions=instructions), "other")
    result = cli("report", other, results([0.9]), *GATE)
    assert result.status == status
    assert ("differ in instructions" in result.err) == bool(status)


@pytest.mark.parametrize(("candidate", "status"), [(0.1, 2), (0.5, 2), (0.95, 0), ("error", 0)])
def test_later_file_does_not_override_a_conflicting_verdict(cli, results, candidate, status):
    result = cli("report", results([candidate], name="candidate.jsonl"), results([0.9]), *GATE)
    assert result.status == status
    assert ("The files disagree" in result.err) == bool(status)


def test_params_option_counts_every_session_for_every_question(cli, results):
    both = PARAMS | {"questions": {"polite": NOUL, "kind": NOUL}}
    paths = results({"a": 0.9}, both), results({"b": 0.9, "c": 0.9}, name="other.jsonl")
    assert cli("report", *paths, *GATE, "--params", write_json("p.json", PARAMS)).status == 0
    assert cli("report", *paths, *GATE, "--params", write_json("p.json", both)).status == 1


def test_params_without_a_model_prefer_unpinned_rows(get_report, results):
    unpinned = {"questions": PARAMS["questions"]}
    paths = results([0.9], unpinned), results([0.1], name="newer.jsonl", model="jev-1.13.0")
    assert get_report(*paths, "--params", write_json("p.json", unpinned))["passed"] == 1


def test_new_thresholds_apply_to_stored_probabilities(get_report, results):
    params = write_json("p.json", make_params(pass_at=0.6, fail_at=0.95))
    report = get_report(results([0.6, 0.99, 0.7, 0.1, 0.05], unanswered=["s1", "s2", "s4"]), "--params", params)
    assert (report["passed"], report["failed"]) == (1, 1)
    assert report["sessions"]["held"] == ["s1", "s2", "s3"]


@pytest.mark.parametrize(("decisive_at", "passed", "held"), [(0.51, 2, 1), (0.9, 1, 3)])
def test_row_held_by_its_condition_never_passes(get_report, results, decisive_at, passed, held):
    path = results([{"polite": 0.99, "asked": p} for p in (0.95, 0.85, 0.6, 0.15)], CONDITIONAL)
    params = {"questions": CONDITIONAL["questions"] | {"asked": CONDITION | {"decisive_at": decisive_at}}}
    report = get_report(path, "--params", write_json("p.json", params))
    assert (report["passed"], report["held"]) == (passed, held)


def test_score_without_a_verdict_is_measured_unless_it_may_not_apply(load_questions):
    params = {"questions": {"clear": SCORE | {"applies_when": "asked"}, "asked": CONDITION}}
    clear, _ = load_questions([{"clear": 1, "asked": p} for p in (0.9, 0.5, 0.1)] + ["unavailable"], params)
    assert [case.status for case in clear.cases] == ["measured", "held", "not_applicable", "unavailable"]


@pytest.mark.parametrize(
    "params",
    [
        make_params(instructions="Kind?"),
        make_params(pass_when="no"),
        PARAMS | {"redact": False},
        PARAMS | {"model": "jev-1.14.0"},
        {"questions": {"new": NOUL}},
    ],
)
def test_params_that_differ_beyond_thresholds_are_refused(cli, results, params):
    assert cli("report", results([0.9, "error", "unavailable"]), "--params", write_json("p.json", params)).status == 2


@pytest.mark.parametrize(
    "line", ['{"session_id": "a", "name": "q", "score": NaN}', '{"session_id": "a"}', "[]", '{"session_id": "a", "na']
)
def test_invalid_row_is_refused_with_its_line_number(cli, results, line):
    path = Path(results([0.9]))
    path.write_text(path.read_text() + line)
    result = cli("report", path)
    assert result.status == 2
    assert "line 2" in result.err


def test_new_thresholds_apply_to_rows_of_kitaru_typesafe_evaluator(get_report):
    common = {"name": "polite", "evaluator_params": PARAMS, "evaluator_name": "typesafe-judge", "evaluator_version": 1}
    rows = [
        {"session_id": "a", "score": 0.71, "explanation": "jev-1.13.0 · p(yes)=0.71 · held: between 0.20 and 0.80"},
        {"session_id": "b", "value": "unavailable", "explanation": "Over the input limit."},
    ]
    path = write_jsonl("r.jsonl", [common | row for row in rows])
    report = get_report(path, "--params", write_json("p.json", make_params(decisive_at=0.7)))
    assert (report["model"], report["passed"], report["unavailable"]) == ("jev-1.13.0", 1, 1)
