"""Commands on consoles with a non-Unicode encoding, and on a full disk."""

import io
import os
import resource
import subprocess
from pathlib import Path

import pytest
from support import COMMAND, NOUL, PARAMS, make_sessions, read_jsonl, write_json, write_sessions

from kitaru_jev.cli import main
from kitaru_jev.testing import make_session

NON_ASCII_TEXT = "返金 → é"

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_commands_escape_characters_that_the_console_cannot_encode(jev, monkeypatch, encoding):
    def run_command(*args, expected_status=0):
        streams = {name: io.TextIOWrapper(io.BytesIO(), encoding) for name in ("stdout", "stderr")}
        for name, stream in (streams | {"stdin": io.TextIOWrapper(io.BytesIO(b"\x81y1"), encoding)}).items():
            monkeypatch.setattr(f"sys.{name}", stream)
        status = main(list(args))
        output = b"".join(stream.detach().getvalue() for stream in streams.values())
        assert status == expected_status, output
        return output

    criteria = [NON_ASCII_TEXT, "other"]
    choice = {"type": "choice", "instructions": NON_ASCII_TEXT, "criteria": criteria, "pass_when": ["other"]}
    jev.answers = {"polite": 0.1, "kind": NON_ASCII_TEXT}
    params = write_json("p.json", PARAMS | {"questions": {"polite": NOUL, "kind": choice}})
    sessions = "--sessions", write_sessions("s.jsonl", [make_session(NON_ASCII_TEXT, NON_ASCII_TEXT)])
    results, labels = "返金.jsonl", ("--labels", "labels.csv")
    run_command("check", params, *sessions)
    run_command("run", params, *sessions, "--out", results)
    run_command("label", params, *sessions, *labels, "--no-split")
    run_command("export", *sessions, "--out", "返金")
    run_command("report", results, *labels)
    run_command("calibrate", results, *labels, "--max-false-pass", "0.1", "--max-false-fail", "0.1", expected_status=1)
    run_command("compare", results, results)
    run_command("report", "返金.missing", expected_status=2)
    for name in ("demo", "register", "worker"):
        run_command(name, "--help")
    assert rb"\u8fd4\u91d1" in run_command("report", results)
    assert "返金".encode() in run_command("report", results, "--markdown")


def run_with_file_size_limit(max_bytes, *args, **options):
    """Run a command whose writes fail beyond `max_bytes`, as on a full disk. Return its one-line error."""

    def set_limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))

    options["env"] = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}  # the limit would truncate cached bytecode
    result = subprocess.run([*COMMAND, *args], preexec_fn=set_limit, stderr=subprocess.PIPE, text=True, **options)
    assert result.returncode == 2, result.stderr
    assert result.stderr.count("\n") == 1, result.stderr
    return result.stderr


def test_run_on_a_full_disk_names_the_file_and_can_be_resumed(cli, jev):
    sessions = write_sessions("s.jsonl", make_sessions(20))
    command = "run", write_json("p.json", PARAMS), "--sessions", sessions, "--out", "r.jsonl", "--concurrency", "1"
    error = run_with_file_size_limit(5000, *command)
    assert error.startswith("Error: r.jsonl.unfinished: File too large. Free some disk space")
    saved_row_count = len(read_jsonl("r.jsonl.unfinished"))
    assert saved_row_count > 0
    assert cli("report", "r.jsonl").status == 2
    assert cli(*command, "--json").json["sessions"]["skipped"] == saved_row_count
    assert len(read_jsonl("r.jsonl")) == 20


def test_failed_write_leaves_the_existing_file_unchanged(cli, jev):
    sessions = "--sessions", write_sessions("s.jsonl", make_sessions(5))
    run_arguments = "run", write_json("p.json", PARAMS), *sessions, "--out", "r.jsonl"
    cli(*run_arguments)
    Path("page.html").write_text("earlier")
    Path("labels.csv").write_text("session_id,polite\n" + "other,yes\n" * 20)
    original_contents = {path: path.read_bytes() for path in Path().iterdir()}
    for file_name, command in (
        ("r.jsonl.unfinished", run_arguments),
        ("page.html", ["report", "r.jsonl", "--html", "page.html"]),
        ("labels.csv", ["label", "p.json", *sessions, "--labels", "labels.csv"]),
    ):
        error = run_with_file_size_limit(100, *command, input="y", stdout=subprocess.DEVNULL)
        assert error.startswith(f"Error: {file_name}: ")
    Path("labels.draws.jsonl").unlink()  # written first, so that no label names an unrecorded draw
    assert {path: path.read_bytes() for path in Path().iterdir()} == original_contents
    with Path("summary.md").open("w") as summary:
        assert "Standard output: " in run_with_file_size_limit(100, "report", "r.jsonl", "--markdown", stdout=summary)
