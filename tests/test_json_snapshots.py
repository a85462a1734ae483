"""Snapshots of every `--json` output, its exit status, and the lines of a results file. The stand-in answers.

After an intended change, rewrite them with `UPDATE_SNAPSHOTS=1 pytest -n0 tests/test_json_snapshots.py`.
"""

import asyncio
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import yaml
from kitaru.client import KitaruAPIClient
from released.write import ERROR_LIMITS, MAX_TOKENS, answer_question, build_params, build_tickets
from support import ROOT

from kitaru_jev.testing import record_sessions

SNAPSHOT_DIRECTORY = ROOT / "tests/snapshots"
RELEASE_DIRECTORY = ROOT / "tests/released/0.2"
IS_UPDATING = os.environ.get("UPDATE_SNAPSHOTS") == "1"
MAX_LINE_LENGTH = 600
MESSAGE_KEYS = {"detail", "message", "error", "errors", "stopped", "not_ranked", "reason"}
# `fingerprint` is a digest of, among other things, the package version.
# `label_filter` hashes session digests, which released files do not have.
VARIABLE_KEYS = {"package_version", "fingerprint", "batch_at", "label_filter"}
VARIABLE_PATTERNS = {
    r"(?<=^unavailable: )[^·]*[^· ]": "<text>",
    r"(?<=kitaru-jev==).+": "<version>",
    r"(?<=127\.0\.0\.1:)\d+": "<port>",
    r"(?!00000000-)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}": "<id>",
}
RUN_COMMANDS = {
    "results.jsonl": "run questions.json --sessions sessions.jsonl",
    "conversation-results.jsonl": "run conversation.yaml --sessions sessions.jsonl",
    "findings-results.jsonl": "run findings.yaml --sessions reviews.jsonl",
}
POLITE = "results.jsonl --question polite"
FINDINGS = "findings-results.jsonl --labels findings-labels.csv"
# These commands only read results files, so they must print the same for released files and for new ones.
ANALYSIS_COMMANDS = {
    "report": [
        "report results.jsonl --question refunds",
        "report results.jsonl --labels labels.csv",
        f"report {POLITE} --labels labels.csv --test",
        "report results.jsonl --question exact --params questions-loose.json",
        f"report {POLITE} --model stand-in --min-pass-rate 0.2 --min-coverage 0.3",
        f"report {POLITE} --labels labels.csv --min-pass-rate 0.9 --min-coverage 0.3 {ERROR_LIMITS}",
        f"report {POLITE} --labels labels.csv --by metadata.channel",
        "report results.jsonl --question action --by day",
        "report results.jsonl --question clarity --by week",
        "report conversation-results.jsonl --question calm --labels drawn-labels.csv --by tool",
        "report findings-results.jsonl --question finding_supported_rate --model stand-in --min-pass-rate 0.4",
        f"report {FINDINGS} --question supported --params findings-loose.yaml --min-coverage 0.5 {ERROR_LIMITS}",
    ],
    "show": [
        "show results.jsonl --limit 3",
        "show results.jsonl ticket-5 ticket-6 --params questions-loose.json",
        "show results.jsonl --outcome unavailable --outcome errors",
        "show conversation-results.jsonl --params conversation-strict.yaml --outcome held --outcome failed",
        "show findings-results.jsonl",
    ],
    "calibrate": [
        f"calibrate {POLITE} --labels labels.csv {ERROR_LIMITS}",
        "calibrate results.jsonl --labels labels.csv --max-false-pass 0.05 --max-false-fail 0.05",
        f"calibrate {POLITE} --labels labels.csv {ERROR_LIMITS} --out rejected.json",
        f"calibrate {POLITE} --labels labels.csv {ERROR_LIMITS} --model stand-in --test --out calibrated.json",
        f"calibrate conversation-results.jsonl --labels drawn-labels.csv {ERROR_LIMITS}",
        f"calibrate {FINDINGS} --question supported {ERROR_LIMITS} --model stand-in --test --out calibrated.yaml",
    ],
}


def normalize_value(value, key=None):
    """Replace messages and values that vary between runs with markers, and round floats to 10 significant digits."""
    if isinstance(value, dict):
        return {name: normalize_value(item, name) for name, item in value.items()}
    if isinstance(value, list):  # `errors` is also a list of session ids, and `normalize_text` keeps those
        items = [normalize_value(item, key) for item in value]
        is_in_completion_order = key == "errors" and all(isinstance(item, dict) for item in items)
        return sorted(items, key=format_json) if is_in_completion_order else items
    if isinstance(value, float):
        return int(value) if value.is_integer() else float(f"{value:.10g}")
    return normalize_text(value, key) if isinstance(value, str) and value else value


def normalize_text(text, key):
    is_session_reference = key == "errors" and re.fullmatch(r"[0-9a-f-]{36}|<.+>|\S+, line \d+", text)
    if key in MESSAGE_KEYS and not is_session_reference:
        return "<text>"
    if key in VARIABLE_KEYS:
        return f"<{key}>"
    for pattern, marker in VARIABLE_PATTERNS.items():
        text = re.sub(pattern, marker, text)
    return text


def format_json(value, indent=""):
    """Format JSON with sorted keys, and each value of up to MAX_LINE_LENGTH characters on one line."""
    text = json.dumps(value, sort_keys=True, ensure_ascii=False, separators=(",", ":"))
    if len(text) <= MAX_LINE_LENGTH or not isinstance(value, dict | list):
        return text
    inner_indent = indent + " "
    if isinstance(value, list):
        items = [format_json(item, inner_indent) for item in value]
    else:
        items = [f"{json.dumps(key)}:{format_json(value[key], inner_indent)}" for key in sorted(value)]
    return f"{text[0]}\n" + ",\n".join(inner_indent + item for item in items) + f"\n{indent}{text[-1]}"


def assert_snapshot(name, outputs):
    path, actual = SNAPSHOT_DIRECTORY / f"{name}.json", format_json(normalize_value(outputs)) + "\n"
    if IS_UPDATING:
        path.write_text(actual, encoding="utf-8")
    expected = path.read_text(encoding="utf-8")
    assert actual.splitlines() == expected.splitlines()  # as text, because True == 1 in Python


def run_json(cli, command):
    result = cli(*command.split(), "--json")
    assert result.out, f"{command}: {result.err}"
    return {"status": result.status, "output": json.loads(result.out)}


def run_commands(cli, commands):
    return {command: run_json(cli, command) for command in commands}


def sort_results_files():
    """Sort each results file by session id: sessions finish in any order, and some output follows the file's order."""
    for path in Path().glob("*.jsonl"):
        lines = path.read_bytes().splitlines(keepends=True)
        if b'"evaluator_params"' in lines[0]:
            path.write_bytes(b"".join(sorted(lines, key=lambda line: json.loads(line)["session_id"] or "")))


def read_results(path):
    """Read a results file, sorted by session id and question, without the optional `details` field."""
    lines = [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]
    lines = [{key: value for key, value in line.items() if key != "details"} for line in lines]
    return sorted(lines, key=lambda line: (line["session_id"] or "", line.get("name") or ""))


def tabulate_results(lines):
    """Store `lines` as rows under their field names, with an index in place of each repeated object."""
    objects, tables = {"evaluator_params": [], "session": []}, {}
    for line in normalize_value(lines):
        for key in objects.keys() & line.keys():
            if line[key] not in objects[key]:
                objects[key].append(line[key])
            line[key] = objects[key].index(line[key])
        tables.setdefault(" ".join(sorted(line)), []).append([line[key] for key in sorted(line)])
    return {"lines": tables, **objects}


def write_sessions(path, sessions):
    Path(path).write_text("".join(session.model_dump_json() + "\n" for session in sessions), encoding="utf-8")


@pytest.fixture(autouse=True)
def scripted_stand_in(jev):
    """Copy the inputs of release 0.2 into the working directory, and answer as the stand-in did then."""
    shutil.copytree(RELEASE_DIRECTORY, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("*results.jsonl"))
    jev.answers, jev.max_tokens = answer_question, MAX_TOKENS


@pytest.fixture(params=["new", "released"])
def results_files(request, cli):
    for path, command in RUN_COMMANDS.items():
        if request.param == "released":
            shutil.copy(RELEASE_DIRECTORY / path, path)
        else:
            cli(*command.split(), "--out", path)
    sort_results_files()


def test_check_output(cli):
    tickets = build_tickets()
    unknown_part = {"type": "hologram", "frames": 3}
    tickets[2].session.inputs = {
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}, unknown_part]}]
    }
    write_sessions("sample.jsonl", [tickets[index] for index in (0, 2, 4, 5, 8)])
    Path("unreadable.jsonl").write_text('{"session": \n')
    Path("review.jsonl").write_text(Path("reviews.jsonl").read_text().splitlines()[1] + "\n")
    question = {"type": "noul", "instructions": "How many calls failed, and explain why?"}
    Path("warnings.json").write_text(json.dumps({"questions": {"count": question}}))
    commands = [
        "check warnings.json",
        "check questions.json --sessions sample.jsonl unreadable.jsonl",
        "check conversation.yaml --sessions sample.jsonl --states 1",
        "check findings.yaml --sessions review.jsonl",
    ]
    assert_snapshot("check", run_commands(cli, commands))


def test_run_and_export_output(cli, jev):
    first_run = f"{RUN_COMMANDS['results.jsonl']} --out results.jsonl"
    outputs = {first_run: run_json(cli, first_run), "rerun": run_json(cli, first_run)}
    Path("copy.jsonl").write_bytes(Path("reviews.jsonl").read_bytes())
    commands = [
        "run conversation.yaml --sessions sessions.jsonl --out results.jsonl --append",
        "run findings.yaml --sessions reviews.jsonl copy.jsonl",
        "export --sessions sessions.jsonl --out exported.jsonl --params conversation.yaml",
        "export --sessions reviews.jsonl --out raw.jsonl --raw",
    ]
    outputs |= run_commands(cli, commands)
    outputs["line count after --append"] = len(read_results("results.jsonl"))
    jev.key = "another-stand-in-key"
    write_sessions("single.jsonl", build_tickets()[:1])
    outputs["rejected key"] = run_json(cli, "run conversation.yaml --sessions single.jsonl")
    assert_snapshot("run", outputs)


def test_results_file_lines(results_files):
    results = {path: read_results(path) for path in RUN_COMMANDS}
    for lines in results.values():
        for line in lines:  # released files have no digest, and test_digest.py pins its format
            line.get("session", {}).pop("digest", None)
    assert_snapshot("results_files", {path: tabulate_results(lines) for path, lines in results.items()})


@pytest.mark.parametrize("name", ANALYSIS_COMMANDS)
def test_analysis_output(cli, results_files, name):
    outputs = run_commands(cli, ANALYSIS_COMMANDS[name])
    for path in [*Path().glob("calibrated.*"), *Path().glob("rejected.*")]:
        outputs[path.name] = (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_text())
    assert_snapshot(name, outputs)


def test_compare_output(cli, jev):
    def answer_differently(state, name, question):
        polite_answers = {"Happy to refund $12.": 0.1, "No. Stop writing to us.": 0.85, "We could swap it.": 0.9}
        polite_answers["I may be able to refund $15."] = 0.78
        if name == "polite" and state.get("final_answer") in polite_answers:
            return polite_answers[state["final_answer"]]
        return answer_question(state, name, question)

    tickets = build_tickets()
    write_sessions("before-sessions.jsonl", tickets)
    write_sessions("after-sessions.jsonl", tickets[1:])
    for ticket in tickets:
        ticket.session.id = uuid.UUID(int=ticket.session.id.int + 100)
    write_sessions("renumbered-sessions.jsonl", tickets)
    cli("run", "questions.json", "--sessions", "before-sessions.jsonl", "--out", "before.jsonl")
    for suffix in "", "-loose", "-strict":
        cli("run", f"findings{suffix}.yaml", "--sessions", "reviews.jsonl", "--out", f"findings{suffix}.jsonl")
    jev.answers = answer_differently
    for name in "after", "renumbered":
        cli("run", "questions.json", "--sessions", f"{name}-sessions.jsonl", "--out", f"{name}.jsonl")
    for name, sessions_name in ("courteous", "before"), ("kind", "after"):
        params = build_params()
        params["questions"]["polite"]["instructions"] = f"Is `final_answer` {name}?"
        Path(f"{name}.json").write_text(json.dumps(params))
        cli("run", f"{name}.json", "--sessions", f"{sessions_name}-sessions.jsonl", "--out", f"{name}.jsonl")
    sort_results_files()
    commands = [
        "compare before.jsonl after.jsonl",
        "compare before.jsonl after.jsonl --question polite --max-broken 0 --fail-on-regression",
        "compare before.jsonl renumbered.jsonl --question polite --pair-by name --model stand-in --max-broken 5",
        "compare before.jsonl courteous.jsonl --question polite --labels labels.csv",
        "compare before.jsonl courteous.jsonl kind.jsonl --labels labels.csv",
        "compare findings.jsonl findings-strict.jsonl --question finding_genuine_rate",
        "compare findings.jsonl findings-loose.jsonl findings-strict.jsonl --labels findings-labels.csv",
    ]
    assert_snapshot("compare", run_commands(cli, commands))


async def record_agent_sessions(agent, sessions):
    async with KitaruAPIClient() as client:
        return await record_sessions(client, agent, sessions)


def watch_one_batch(command):
    """Run `command --watch --json` until its first batch, and return that line, the summary and the exit status."""
    arguments = [sys.executable, "-m", "kitaru_jev", *command.split(), "--watch", "--json"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        try:
            batch_line = process.stdout.readline()
            process.send_signal(signal.SIGTERM)
            summary_line, _ = process.communicate(timeout=60)
        finally:
            process.kill()
    return {"status": process.returncode, "batch": json.loads(batch_line), "summary": json.loads(summary_line)}


@pytest.mark.slow
def test_server_output(cli, kitaru):
    name = f"snapshot-{uuid.uuid4().hex[:8]}"
    # The server assigns ids in any order, so no two of these sessions may appear in one list that is sorted by id.
    tickets = [ticket for ticket in build_tickets() if ticket.session.name in ("ticket-1", "ticket-4", "ticket-12")]
    session_ids = asyncio.run(record_agent_sessions(name, tickets))
    run_command = "run questions.json --agent NAME --evaluator NAME"
    commands = {
        "register": "register --name NAME",
        "register again": "register --name NAME",
        "register --findings": "register --name NAME-findings --findings",
        "run": f"{run_command} --out server.jsonl",
        "rerun": run_command,
        "export": "export --agent NAME --out exported.jsonl",
        "report": "report --agent NAME --params questions.json --question polite --min-pass-rate 0.3 --by version",
        "show": "show --agent NAME --save-cohort NAME --dashboard",
    }
    outputs = {key: run_json(cli, command.replace("NAME", name)) for key, command in commands.items()}
    outputs["run --watch"] = watch_one_batch(f"run conversation.yaml --agent {name} --evaluator {name}")

    text = json.dumps([outputs, read_results("server.jsonl")]).replace(name, "<name>")
    for session_id, ticket in zip(session_ids, tickets, strict=True):
        text = text.replace(str(session_id), f"<{ticket.session.name}>")
    outputs, lines = json.loads(text)
    outputs["server.jsonl"] = tabulate_results(sorted(lines, key=lambda line: line["session_id"]))
    assert_snapshot("server", outputs)
