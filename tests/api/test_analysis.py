import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from support import NOUL, PARAMS, ROOT, make_assistant_message, make_user_message, write_json

from kitaru_jev import InputError, build_report, calibrate_thresholds, compare_results, evaluate_sessions, load_results

LIMITS = {"max_false_pass": 0.1, "max_false_fail": 0.1}
SCORES, LABELS = [0.95] * 40 + [0.05] * 40, ["yes"] * 40 + ["no"] * 40


def format_options(keywords):
    options = ((f"--{name.replace('_', '-')}", value) for name, value in keywords.items())
    return [part for option, value in options for part in ((option,) if value is True else (option, value))]


@pytest.mark.parametrize("load", [str, Path, load_results])
@pytest.mark.parametrize(
    ("function", "command", "paths", "keywords", "passed"),
    [
        (build_report, "report", ["a"], {}, True),
        (build_report, "report", ["a"], {"min_pass_rate": 0.9}, False),
        (build_report, "report", ["a"], {"labels": "labels.csv", "min_coverage": 0.9, **LIMITS}, True),
        (build_report, "report", ["a"], {"params": "strict.json", "question": "polite", "min_coverage": 0.5}, False),
        (calibrate_thresholds, "calibrate", ["a"], {"labels": "labels.csv", "out": "gate.json", **LIMITS}, True),
        (calibrate_thresholds, "calibrate", ["a"], {"labels": "labels.csv", **LIMITS, "max_false_pass": 0.01}, False),
        (compare_results, "compare", ["a", "b"], {"max_broken": 1}, True),
        (compare_results, "compare", ["a", "b"], {"fail_on_regression": True}, False),
        (compare_results, "compare", ["a"], {"params": "params.json", "after_params": "strict.json"}, False),
        (compare_results, "compare", ["a", "b", "c"], {"labels": "labels.csv"}, True),
    ],
)
def test_each_function_matches_its_command(cli, results, labels, load, function, command, paths, keywords, passed):
    results(SCORES, name="a"), results([0.05, *SCORES[1:]], name="b"), results([0.5] * 80, name="c"), labels(LABELS)
    write_json("params.json", PARAMS)
    write_json("strict.json", PARAMS | {"questions": {"polite": NOUL | {"decisive_at": 0.99}}})
    result = function(*map(load, paths), **keywords)
    expected = cli(command, *paths, *format_options(keywords), "--json")
    assert result.to_dict() == expected.json
    assert json.loads(json.dumps(result.to_dict())) == expected.json
    assert result.passed == bool(result) == (expected.status == 0) == passed
    # `calibrate` prints why it found no thresholds on stdout.
    assert [text for text in result.failures if text.startswith("Gate ")] == expected.err.splitlines()
    assert bool(result.failures) != passed
    assert [gate._asdict() | {"only": None} for gate in result.gates] == expected.json["gates"]


def test_results_in_memory_outlive_their_file(results):
    before = load_results(results([0.9, 0.9]))
    after = load_results(results([0.9, 0.1]))
    assert compare_results(before, after, max_broken=0).to_dict()["questions"]["polite"]["broken"] == 1


@pytest.mark.parametrize("load", [str, load_results])
def test_a_gate_refuses_one_run_given_twice(results, load):
    with pytest.raises(InputError, match="the same rows"):
        compare_results(load_results(results([0.9])), load("./results.jsonl"), max_broken=0)


def test_params_of_load_results_apply_to_records_and_reports(results):
    strict = PARAMS | {"questions": {"polite": NOUL | {"decisive_at": 0.99}}}
    loaded = load_results(results([0.9]), params=strict)
    assert [record["outcome"] for record in loaded.to_records()] == ["held"]
    assert not build_report(loaded, min_pass_rate=1).passed
    assert build_report(loaded, min_pass_rate=1, params=PARAMS).passed


def test_to_pandas_has_the_record_columns_even_without_rows(results):
    frame = load_results(results([0.9, "error"])).to_pandas()
    columns = ["session_id", "session_name", "question", "outcome", "probability", "value", "location", "model"]
    assert list(frame.columns) == list(load_results(results([])).to_pandas().columns) == columns
    assert list(frame.outcome) == ["passed", "errors"]
    assert frame.probability.mean() == 0.9


def test_findings_metrics_are_values_and_not_probabilities():
    records = load_results(ROOT / "tests/released/0.1.0/findings-results.jsonl").to_records()
    assert len(records) == 4
    assert {record["probability"] for record in records} == {None}
    assert {record["question"]: record["value"] for record in records}["finding_genuine_rate"] == 1


def test_to_params_equals_the_written_file_and_refuses_the_stand_in(results, labels):
    labels(LABELS)
    calibration = calibrate_thresholds(results(SCORES), labels="labels.csv", out="gate.json", **LIMITS)
    assert calibration.to_params() == json.loads(Path("gate.json").read_text())
    with pytest.raises(InputError, match="stand-in"):
        calibrate_thresholds(results(SCORES, model="stand-in"), labels="labels.csv", **LIMITS).to_params()


def test_displays_keep_recorded_text_as_text(jev):
    jev.answers = {"polite": 0.1}
    chat = {"name": "<script>\x1b[31m", "messages": [make_user_message("Hi"), make_assistant_message("Go away.")]}
    results = evaluate_sessions({"questions": {"polite": NOUL}}, chat)
    report = build_report(results, html="report.html", sessions=chat)
    for displayed in (results, report):
        assert "polite" in repr(displayed) and "\x1b" not in repr(displayed)
        assert "<table" in displayed._repr_html_() and "<script>" not in displayed._repr_html_()
    assert "&lt;script&gt;" in report.to_markdown()
    assert "Go away." in Path("report.html").read_text()


def test_an_error_names_the_keyword_for_each_option(results):
    with pytest.raises(InputError, match="--min-coverage is `min_coverage`"):
        build_report(results([0.9]), max_false_pass=0.05)


def test_outputs_never_replace_inputs(results, labels):
    labels(LABELS)
    loaded = load_results(results(SCORES))
    shutil.copy("results.jsonl", "copy")
    with pytest.raises(InputError, match="also an input"):
        build_report(loaded, html="results.jsonl")
    with pytest.raises(InputError, match="also an input"):
        calibrate_thresholds(loaded, labels="labels.csv", out="labels.csv", **LIMITS)
    assert Path("results.jsonl").read_text() == Path("copy").read_text()


def test_labels_may_be_an_iterator(results, labels):
    before, after = results(SCORES, name="a"), results(SCORES[::-1], name="b")
    labels(LABELS)
    for function, runs, limits in (
        (build_report, [before], {}),
        (calibrate_thresholds, [before], LIMITS),
        (compare_results, [before, after], {}),
    ):
        expected = function(*runs, labels="labels.csv", **limits).to_dict()
        assert function(*runs, labels=Path().glob("labels.csv"), **limits).to_dict() == expected


def test_an_empty_iterator_of_ids_does_not_select_every_session():
    with pytest.raises(InputError, match="Give either a results file, or a selection"):
        build_report(ids=iter([]))


def test_an_invalid_id_is_reported_before_a_missing_server():
    with pytest.raises(InputError, match=r"'results\.jsonl' is not an id"):
        build_report(ids=["results.jsonl"])


@pytest.mark.parametrize(
    ("function", "keywords", "message"),
    [
        (build_report, {"min_pass_rate": "0.9"}, "min_pass_rate must be a number, not str"),
        (build_report, {"min_pass_rate": True}, "min_pass_rate must be a number, not bool"),
        (build_report, {"html": True}, "html must be a path"),
        (build_report, {"labels": pd.DataFrame({"session_id": []})}, "labels must be a path or a list of paths"),
        (calibrate_thresholds, LIMITS | {"max_false_pass": None}, "max_false_pass must be a number"),
        (compare_results, {"max_broken": "0"}, "max_broken must be an integer"),
    ],
)
def test_a_wrong_type_names_the_keyword(results, function, keywords, message):
    with pytest.raises(InputError, match=message):
        function(results([0.9]), **keywords)


def test_limits_may_be_numpy_numbers(results):
    assert build_report(results([0.9]), min_pass_rate=pd.Series([0.5]).mean()).passed
