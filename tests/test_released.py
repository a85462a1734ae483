"""Files and server rows from each release open with the counts that it printed. `released/write.py` wrote them."""

import json
import shutil
from itertools import zip_longest
from pathlib import Path

import pytest
from kitaru.task.evaluator import SessionView
from support import ROOT

RELEASES_DIRECTORY = ROOT / "tests/released"
RELEASES = "0.1.0", "0.2"


def load_expected_counts(release, file_name):
    return json.loads((RELEASES_DIRECTORY / release / file_name).read_text())


def list_file_cases(command, file_name, releases):
    return [
        pytest.param(release, command, arguments, expected, id=f"{release} {command} {arguments}")
        for release in releases
        for arguments, expected in load_expected_counts(release, file_name).items()
        if not arguments.startswith("--agent")
    ]


def copy_release_files(release):
    shutil.copytree(RELEASES_DIRECTORY / release, ".", dirs_exist_ok=True)


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def read_verdicts(*paths):
    keys = "session_id", "name", "score", "value", "passed", "explanation"
    rows = [row for path in paths if Path(path).exists() for row in read_json_lines(path)]
    return {tuple(map(row.get, keys)) for row in rows if "score" in row}


def assert_counts(result, expected):
    assert result.status == 0, result.err
    questions = result.json["questions"]
    assert questions.keys() == expected.keys()
    assert {name: {key: questions[name][key] for key in counts} for name, counts in expected.items()} == expected


@pytest.mark.parametrize(
    ("release", "command", "arguments", "expected"),
    list_file_cases("report", "reports.json", RELEASES) + list_file_cases("calibrate", "calibrations.json", ["0.2"]),
)
def test_files_open_with_the_same_counts(cli, release, command, arguments, expected):
    copy_release_files(release)
    assert_counts(cli(command, *arguments.split(), "--json"), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "agent", "sessions_path", "rows_path"),
    [
        ("0.1.0", "desk", "sessions.jsonl", "server-rows.jsonl"),
        ("0.2", "desk", "sessions.jsonl", "server-rows.jsonl"),
        ("0.2", "reviewer", "reviews.jsonl", "server-findings-rows.jsonl"),
    ],
)
def test_server_rows_open_with_the_same_counts(cli, kitaru, release, agent, sessions_path, rows_path):
    copy_release_files(release)
    lines = [line for line in Path(sessions_path).read_text().splitlines() if line.endswith("}")]
    session_ids = kitaru.record_sessions([SessionView.model_validate_json(line) for line in lines])
    stored_rows = read_json_lines(rows_path)
    # The counts do not depend on which session gets which rows. A session that gets none is an error, as it was.
    stored_ids = sorted({row["session_id"] for row in stored_rows})
    rows_by_session = {
        session_id: [row for row in stored_rows if row["session_id"] == stored_id]
        for session_id, stored_id in zip_longest(session_ids, stored_ids)
    }
    kitaru.store_rows(rows_by_session, stored_rows[0]["evaluator_params"])
    assert len(kitaru.list_rows(session_ids)) == len(stored_rows)

    reports = load_expected_counts(release, "reports.json")
    server_arguments = [arguments for arguments in reports if arguments.startswith(f"--agent {agent} ")]
    assert server_arguments
    for arguments in server_arguments:
        assert_counts(cli("report", *arguments.replace(agent, kitaru.name).split(), "--json"), reports[arguments])


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("results_path", ["results.jsonl", "server-results.jsonl", "findings-results.jsonl"])
@pytest.mark.parametrize("options", [[], ["--force"]], ids=["resume", "force"])
def test_run_onto_a_released_results_file_loses_no_row(cli, jev, release, results_path, options):
    copy_release_files(release)
    line_count = len(Path("sessions.jsonl").read_text().splitlines())
    released_verdicts = read_verdicts(results_path)
    assert released_verdicts

    result = cli("run", "questions.json", "--sessions", "sessions.jsonl", "--out", results_path, *options, "--json")

    assert result.status == 1, result.err  # the last line of sessions.jsonl is unreadable
    assert result.json["stopped"] is None
    assert result.json["sessions"]["failed"] == 1
    assert result.json["sessions"]["judged"] + result.json["sessions"]["skipped"] == line_count - 1
    assert released_verdicts <= read_verdicts(results_path, f"{results_path}.replaced")
    report = cli("report", results_path, "--params", "questions.json", "--json")
    assert report.status == 0, report.err
    assert report.json["questions"]["polite"]["attempted"] == line_count
