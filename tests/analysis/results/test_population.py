"""Gates and reports across agent versions and selections."""

import shutil
import uuid
from pathlib import Path

import pytest
from support import PARAMS, make_sessions, write_json

from kitaru_jev.testing import make_session

GATE = "--min-pass-rate", 0.5
PASSES, FAILURES = [0.9] * 20, [0.1] * 3


def make_uuid7(millisecond):
    return str(uuid.UUID(f"{millisecond:012x}70008000000000000000"))


def make_unnumbered(day, version_id, agent="desk"):
    return {"agent_id": agent, "version_id": version_id, "started_at": f"2026-03-{day:02}T09:00:00+00:00"}


def make_version(number, day=1, agent="desk"):
    return make_unnumbered(day, f"{agent}-{number}", agent) | {"agent": agent, "version": number}


@pytest.mark.parametrize(
    ("passing", "failing", "status"),
    [
        (make_version(9), make_version(10), 1),
        (make_version(1, day=9), make_version(2, day=1), 1),
        (make_version(2, day=1), make_version(1, day=9), 0),
        (make_version(7), make_version(1, agent="other"), 1),
        (make_unnumbered(1, make_uuid7(1)), make_unnumbered(2, make_uuid7(2)), 1),
        (make_unnumbered(2, make_uuid7(2)), make_unnumbered(1, make_uuid7(1)), 0),
        (make_unnumbered(2, make_uuid7(1)), make_unnumbered(1, make_uuid7(2)), 1),
        (make_unnumbered(1, make_uuid7(2)), make_unnumbered(2, make_uuid7(1)), 1),
        (make_unnumbered(2, "a"), make_unnumbered(1, "b"), 0),
        (make_unnumbered(1, "b"), make_unnumbered(1, "a"), 1),
        (make_version(1, day=2), make_unnumbered(1, None), 1),
        (make_version(1), make_unnumbered(2, "unnumbered"), 1),
        (make_version(1), make_unnumbered(1, "desk-1"), 0),
        (make_unnumbered(1, None), make_unnumbered(2, None), 0),
    ],
)
def test_gate_applies_to_each_possibly_newest_version(cli, write_batches, passing, failing, status):
    result = cli("report", write_batches((PASSES, passing), (FAILURES, failing)), *GATE, "--json")
    assert result.status == status
    failed_versions = [gate["only"]["version_id"] for gate in result.json["gates"] if not gate["passed"]]
    assert failed_versions == [failing["version_id"]] * status


@pytest.mark.parametrize(("newest", "status"), [([0.1] * 5, 0), ([0.9] * 5, 1), (["error"] * 5, 1)])
def test_error_gate_applies_to_the_newest_version(cli, write_batches, labels, newest, status):
    path = write_batches(([0.1] * 60, make_version(1)), (newest, make_version(2)))
    assert cli("report", path, *labels(["fail"] * 65), "--max-false-pass", 0.5, "--min-coverage", 0).status == status


@pytest.mark.parametrize(("newest", "status"), [(0.9, 0), (0.1, 1)])
def test_fixes_in_an_older_version_do_not_offset_a_regression(cli, results, write_batches, newest, status):
    after = write_batches(([0.9] * 5, make_version(1)), ([newest], make_version(2)), name="after.jsonl")
    assert cli("compare", results([0.1] * 5 + [0.9]), after, "--fail-on-regression").status == status


@pytest.mark.parametrize(
    ("other", "options", "failed_gates"),
    [
        (make_version(1), [], ["version"]),
        (make_version(1), ["--agent", "desk@latest"], ["version"]),
        (make_version(2, agent="other"), [], ["version"]),
        (make_version(1), ["--agent", "desk@1"], []),
        (make_version(2), [], []),
    ],
)
def test_newest_version_without_sessions_fails_a_gate(list_failed_gates, write_batches, other, options, failed_gates):
    path = write_batches((PASSES, make_version(1) | {"newer_version": 2}), (PASSES, other))
    baseline = shutil.copy(path, "copy.jsonl")
    assert list_failed_gates("report", path, *GATE, *options) == failed_gates
    assert list_failed_gates("compare", baseline, path, "--max-broken", 0, *options) == failed_gates
    assert list_failed_gates("report", path, *options) == []


def test_labels_of_deselected_sessions_are_not_absent(cli, write_batches, labels):
    path = write_batches(([0.9] * 60, make_version(1)), ([0.1] * 60, make_version(2)))
    command = "report", path, *labels(["fail"] * 120), "--max-false-pass", 0.05, "--min-coverage", 0.9
    assert cli(*command).status == 1
    assert cli(*command, "--agent", "desk@2").status == 0


@pytest.fixture
def mixed_path(write_batches):
    replays = [0.9] * 4, make_version(2, day=6) | {"is_replay": True}
    return write_batches((PASSES, make_version(1)), (FAILURES, make_version(2, day=5)), replays)


@pytest.mark.parametrize(
    ("options", "session_count", "replay_count"),
    [
        ([], 27, 0),
        (["--agent", "desk"], 23, 4),
        (["--agent", "desk@latest"], 3, 4),
        (["--agent", "desk@2", "--replays"], 7, 0),
        (["--since", "2026-03-02", "--until", "2026-03-05"], 3, 0),
    ],
)
def test_selection_filters_a_results_file(cli, mixed_path, labels, options, session_count, replay_count):
    limits = *labels(["pass"]), "--max-false-pass", 0.1, "--max-false-fail", 0.1
    for population in (
        cli("report", mixed_path, *options, "--json").json["covered"],
        cli("calibrate", mixed_path, *limits, *options, "--json").json["covered"],
        cli("compare", mixed_path, mixed_path, *options, "--json").json["covered"]["after"],
    ):
        assert (population["sessions"], population["replays_left_out"]) == (session_count, replay_count)


def test_selection_that_a_file_cannot_satisfy_is_refused(cli, results, mixed_path):
    assert "No session in the file matches" in cli("report", mixed_path, "--agent", "desk@3").err
    assert "can filter a file" in cli("report", mixed_path, "--tag", "nightly").err
    assert "Cannot apply --since" in cli("report", results([0.9]), "--since", "7d").err


def test_every_output_format_describes_the_population(cli, mixed_path):
    command = "report", mixed_path, "--agent", "desk", *GATE
    terminal, markdown = cli(*command, "--html", "page.html").out, cli(*command, "--markdown").out.replace("\\", "")
    for text in (terminal, markdown, Path("page.html").read_text()):
        assert "23 sessions (20 of desk@1; 3 of desk@2), started 2026-03-01 09:00 to 2026-03-05 09:00 UTC" in text
        assert "judged by jev-1.13.0" in text
        assert "4 replays" in text
    report = cli(*command, "--json").json
    versions = [{"agent": "desk", "agent_id": "desk", "version": n, "version_id": f"desk-{n}"} for n in (1, 2)]
    assert report["covered"] == {
        "sessions": 23,
        "versions": [versions[0] | {"sessions": 20}, versions[1] | {"sessions": 3}],
        "first_start": "2026-03-01T09:00:00+00:00",
        "last_start": "2026-03-05T09:00:00+00:00",
        "models": ["jev-1.13.0"],
        "replays_left_out": 4,
    }
    assert [(gate["only"], gate["passed"]) for gate in report["gates"]] == [(None, True), (versions[1], False)]


def test_server_and_file_give_the_same_version_gates(cli, list_failed_gates, kitaru, jev):
    [first] = kitaru.record_sessions([make_session("Hi", "Hello")])
    kitaru.record_version(first, make_sessions(5))
    kitaru.record_version(first, [make_session("Hi", "Go away")])
    kitaru.record_version(first, [make_session("Hi", "Hello"), make_session("Hi", None, status="in_progress")])
    jev.answers = {"polite": lambda state: 0.05 if state["final_answer"] == "Go away" else 0.95}
    params = write_json("p.json", PARAMS)
    cli("run", params, "--agent", kitaru.name, "--evaluator", kitaru.name, "--out", "out.jsonl")

    def run_gate(source, version, rate):
        options = "--min-pass-rate", rate, "--params", params, "--model", "stand-in", "--json"
        return cli("report", *source, "--agent", kitaru.name + version, *options)

    for source in ([], ["out.jsonl"]):
        assert [run_gate(source, version, 0.5).status for version in ("", "@1", "@2", "@3")] == [0, 0, 1, 0]
        [failed] = [gate for gate in run_gate(source, "", 0.6).json["gates"] if not gate["passed"]]
        assert failed["only"]["version"] == 3
        assert "1 of 2" in failed["detail"]
    assert "model" in list_failed_gates("report", "--agent", kitaru.name, *GATE, "--params", params)
    result = cli("report", "--agent", kitaru.name, *GATE, "--model", "stand-in")
    assert result.status == 2
    assert "--params" in result.err
    assert cli("report", "--agent", kitaru.name).status == 0


def test_newest_server_version_without_sessions_fails_a_gate(cli, kitaru, jev):
    jev.answers, agent, params = {"polite": 0.95}, kitaru.name, write_json("p.json", PARAMS)
    gate = *GATE, "--params", params, "--model", "stand-in"
    [first] = kitaru.record_sessions([make_session("Hi", "Hello")])
    kitaru.record_version(first, [])
    cli("export", "--agent", agent, "--out", "unversioned.jsonl")
    # A session without a version could belong to the newest one.
    assert "newer_version" not in Path("unversioned.jsonl").read_text()
    kitaru.record_version(first, [make_session("Hi", "Hello", started_at="2020-01-01T00:00Z")])
    kitaru.record_version(first, [])
    cli("run", params, "--agent", agent, "--evaluator", agent, "--out", "out.jsonl")
    cli("export", "--agent", agent, "--out", "sessions.jsonl")
    cli("run", params, "--sessions", "sessions.jsonl", "--out", "exported.jsonl")
    for source in (["--agent", agent], ["out.jsonl"], ["exported.jsonl"]):
        result = cli("report", *source, *gate)
        assert result.status == 1
        assert f"{agent}@3 is the newest version" in result.err
    for selection in ([f"{agent}@2"], [agent, "--until", "2020-01-01"]):
        assert cli("report", "--agent", *selection, *gate).status == 0
