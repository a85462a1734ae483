"""No output names a session of the test split without `--test`."""

import shlex
from pathlib import Path

import pytest
from support import CHOICE, NOUL, PARAMS, make_sessions, write_json

from kitaru_jev import build_report, calibrate_thresholds, compare_results, evaluate_sessions

LABELS = "--labels", "labels.csv"
LIMITS = "--max-false-pass", 0.6, "--max-false-fail", 0.6
# Every id, name and metadata value of a test session contains `MARKER`, and nothing else does.
MARKER, DEV_MARKER = "feedface", "decafbad"


def make_id(prefix, index):
    return f"{prefix}-0000-4000-8000-{index:012}"


@pytest.fixture(autouse=True)
def write_inputs(isolated, results):
    """Each split has failures, errors, regressions, and conflicting, unmatched, outdated and hand-picked labels."""
    params = PARAMS | {"questions": {"polite": NOUL, "action": CHOICE}}
    before, after, facts, rows = {}, {}, {}, []
    for prefix, split in (DEV_MARKER, "dev"), (MARKER, "test"):
        outcomes = [(0.9, 0.9)] * 8 + [(0.1, 0.1)] * 8 + [(0.9, 0.1), (0.1, 0.9), (0.9, "error"), (0.9, 0.5)] * 2
        for index, scores in enumerate(outcomes):
            id_ = make_id(prefix, index)
            before[id_], after[id_] = ({"polite": p, "action": "swap"} if p != "error" else p for p in scores)
            facts[id_] = {"name": f"name-{id_}", "metadata": {"ticket": f"ticket-{id_}"}, "digest": "c1-aaaa"}
            digest, drawn_by = "c1-bbbb" * (index == 1), "id" * (index == 20)
            rows.append(f"{id_},{'pass' if scores[0] > 0.5 else 'fail'},{split},{digest},{drawn_by},")
        rows += [f"{make_id(prefix, 0)},fail,{split},,,other", f"{make_id(prefix, 99)},fail,{split},,,"]
    results(before, params, "a.jsonl", metadata=facts)
    results(after, params, "b.jsonl", metadata=facts)
    Path("labels.csv").write_text("\n".join(["session_id,polite,split,digest,drawn_by,labeller", *rows]))


def read_outputs(result):
    assert result.status in (0, 1), result.err
    return result.out + result.err + "".join(path.read_text() for path in Path().glob("*.html"))


@pytest.mark.parametrize("output", ["", "--json", "--markdown --html page.html"])
@pytest.mark.parametrize(
    "command",
    [
        "report b.jsonl --min-pass-rate 0.9",
        "report b.jsonl --by metadata.ticket",
        "compare a.jsonl b.jsonl --max-broken 0 --fail-on-regression",
    ],
)
def test_reports_and_comparisons_name_test_sessions_only_with_test(cli, command, output):
    arguments = *command.split(), *output.split(), *LABELS
    text = read_outputs(cli(*arguments))
    assert DEV_MARKER in text
    assert MARKER not in text
    assert MARKER in read_outputs(cli(*arguments, "--test"))


@pytest.mark.parametrize("options", ["--limit 99", "--ids", "--json", "--outcome errors", "--outcome swap --ids"])
def test_show_names_test_sessions_only_with_test(cli, options):
    arguments = "show", "b.jsonl", *options.split()
    text = read_outputs(cli(*arguments, *LABELS))
    assert DEV_MARKER in text
    assert MARKER not in text
    assert "hidden in the test split" in text or '"hidden_in_test_split": 22' in text
    revealed = read_outputs(cli(*arguments, *LABELS, "--test"))
    assert MARKER in revealed
    assert DEV_MARKER not in revealed


@pytest.mark.parametrize("reference", [make_id(MARKER, 17), f"name-{make_id(MARKER, 17)}"])
def test_show_needs_test_for_a_named_test_session(cli, reference):
    result = cli("show", "b.jsonl", reference, *LABELS)
    assert result.status == 2
    assert "add --test" in result.err
    assert f"name-{make_id(MARKER, 17)}" in cli("show", "b.jsonl", reference, *LABELS, "--test").out
    assert f"{MARKER}-" not in cli("show", "b.jsonl", MARKER, *LABELS).err


def test_calibration_ranking_and_displays_name_no_test_session(cli):
    Path("c.jsonl").write_text(Path("a.jsonl").read_text())
    for command in (
        ("calibrate", "b.jsonl", *LIMITS, "--out", "gate.json"),
        ("compare", "a.jsonl", "b.jsonl", "c.jsonl"),
    ):
        for output in (), ("--json",):
            assert MARKER not in read_outputs(cli(*command, *LABELS, *output))
    for result in (
        build_report("b.jsonl", labels="labels.csv", min_pass_rate=0.9),
        calibrate_thresholds("b.jsonl", labels="labels.csv", max_false_pass=0.6, max_false_fail=0.6),
        compare_results("a.jsonl", "b.jsonl", labels="labels.csv", max_broken=0),
    ):
        assert MARKER not in f"{result!r} {result._repr_html_()} {result.to_dict()} {result.gates} {result.failures}"


def test_hidden_regressions_still_fail_a_gate(cli):
    hidden, unlabelled = (
        cli("compare", "a.jsonl", "b.jsonl", "--max-broken", 11, *options) for options in (LABELS, ())
    )
    assert hidden.status == unlabelled.status == 1
    assert "12 regressions exceed --max-broken 11" in hidden.err
    assert "and 3 more, and 6 hidden in the test split" in hidden.err


@pytest.mark.parametrize("options", [LABELS, (*LABELS, "--test")])
def test_suggested_show_command_repeats_the_labels(cli, options):
    [line] = (line for line in cli("report", "b.jsonl", *options).out.splitlines() if "kitaru-jev show" in line)
    assert shlex.split(line) == ["kitaru-jev", "show", "b.jsonl", *options]


def test_report_of_results_in_memory_suggests_no_command(jev):
    jev.answers = {"polite": 0.1}
    assert "kitaru-jev show" not in repr(build_report(evaluate_sessions(PARAMS, make_sessions(1))))
    assert "kitaru-jev show r.jsonl" in repr(build_report(evaluate_sessions(PARAMS, make_sessions(1), "r.jsonl")))


@pytest.mark.parametrize("command", [("show", "b.jsonl"), ("compare", "a.jsonl", "b.jsonl")])
def test_test_option_needs_labels(cli, command):
    assert cli(*command, "--test").status == 2


def test_cohort_and_review_queue_exclude_test_sessions(cli, kitaru, jev):
    jev.answers, selection = {"polite": 0.1}, ("--agent", kitaru.name)
    dev_id, test_id = kitaru.record_sessions(make_sessions(2))
    cli("run", write_json("p.json", PARAMS), *selection, "--evaluator", kitaru.name)
    Path("labels.csv").write_text(f"session_id,polite,split\n{test_id},fail,test\n")
    created = cli("show", *selection, *LABELS, "--save-cohort", kitaru.name, "--dashboard", "--json").json
    assert [item["sessions"] for item in created["investigations"]] == [1]
    assert cli("show", "--cohort", kitaru.name, "--ids").out == f"{dev_id}\n"
    assert cli("show", test_id, *LABELS).status == 2
