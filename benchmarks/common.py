"""Inputs, timers and table output shared by the benchmarks. Every answer comes from the stand-in, never from jev."""

import json
import multiprocessing
import os
import random
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from itertools import chain
from pathlib import Path

from kitaru_jev.testing import StandIn, make_session, returns_desk

LATENCY_SECONDS = 0.27
COMMAND = str(Path(sys.executable).with_name("kitaru-jev"))
# Two questions that kitaru-typesafe-evaluator also accepts.
PARAMS = {
    "model": "jev-1.13.0",
    "questions": {
        name: {key: returns_desk.PARAMS["questions"][name][key] for key in ("type", "instructions", "pass_when")}
        for name in ("invented_timeline", "refund_ran")
    },
}
_WORDS = "order refund parcel boots tent size card delivery policy return days customer please thanks the a is for and"
_START_TIME = datetime(2026, 1, 5, tzinfo=UTC)
_MEASURE_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(status, time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""

# An installed package has cached bytecode, so a checkout must be allowed to write it.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ |= {"TYPESAFE_BASE_URL": "http://127.0.0.1:9", "DO_NOT_TRACK": "1"}


def generate_text(rng, word_count):
    return " ".join(rng.choices(_WORDS.split(), k=word_count))


def generate_session(index, tool_call_count=4):
    """Build a session whose model calls each repeat the history: about 20 KB with four tool calls."""
    rng = random.Random(index)
    request, reply = generate_text(rng, 40), generate_text(rng, 50)
    history = [{"role": "system", "content": generate_text(rng, 200)}, {"role": "user", "content": request}]
    nodes = []
    for step in range(tool_call_count):
        arguments, result = {"order": f"R-{index}-{step}"}, {"paid": True, "note": generate_text(rng, 40)}
        call = {"id": f"c{step}", "function": {"name": "find_order", "arguments": json.dumps(arguments)}}
        call_message = {"role": "assistant", "content": None, "tool_calls": [call]}
        nodes += [
            {"inputs": history, "outputs": call_message},
            {"tool_name": "find_order", "inputs": arguments, "outputs": result},
        ]
        history = [*history, call_message, {"role": "tool", "tool_call_id": f"c{step}", "content": json.dumps(result)}]
    nodes.append({"inputs": history, "outputs": {"role": "assistant", "content": reply}})
    return make_session(request, reply, nodes, id=uuid.UUID(int=index + 1))


def write_sessions(path, count):
    with path.open("w") as file:
        file.writelines(generate_session(index).model_dump_json() + "\n" for index in range(count))
    return path


def write_results(stem, row_count, template_path):
    """Write `row_count` rows to `stem`.jsonl and their labels to `stem`.csv, based on the rows in `template_path`."""
    rng = random.Random(stem)
    templates = {row["name"]: row for row in map(json.loads, Path(template_path).read_text().splitlines())}
    with Path(f"{stem}.jsonl").open("w") as results, Path(f"{stem}.csv").open("w") as labels:
        labels.write("session_id,invented_timeline,refund_ran\n")
        for index in range(row_count // 2):
            true_verdicts = [rng.random() < 0.6 for _ in PARAMS["questions"]]
            labels.write(f"{index:032x},{','.join('pass' if passes else 'fail' for passes in true_verdicts)}\n")
            metadata = {"name": f"ticket {index}", "started_at": (_START_TIME + timedelta(seconds=index)).isoformat()}
            metadata |= {"agent": "desk", "version": 1 + index % 2, "version_id": f"version-{index % 2}"}
            for (name, question), passes in zip(PARAMS["questions"].items(), true_verdicts, strict=True):
                pass_probability = round(rng.betavariate(*((5, 1) if passes else (1, 5))), 2)
                score = pass_probability if question["pass_when"] == "yes" else round(1 - pass_probability, 2)
                row = {"session_id": f"{index:032x}", "name": name, "score": score}
                row |= {"passed": True if pass_probability >= 0.8 else False if pass_probability <= 0.2 else None}
                token_count = rng.randrange(999)
                row["explanation"] = f"stand-in · p(yes)={score} · request of {token_count} tokens"
                row["details"] = {"model": "stand-in", "statements": [f"p(yes)={score}"], "input_tokens": token_count}
                row["session"] = templates[name]["session"] | metadata
                results.write(json.dumps(templates[name] | row) + "\n")


@contextmanager
def start_stand_in(**options):
    """Yield the `env` of a `StandIn` in a separate process, which does not compete for the measured code's GIL."""
    parent_end, child_end = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=_serve_stand_in, args=(child_end, options), daemon=True)
    process.start()
    try:
        yield parent_end.recv()
    finally:
        parent_end.send(None)
        process.join()


def _serve_stand_in(pipe, options):
    with StandIn(keep_requests=False, **options) as stand_in:
        pipe.send(stand_in.env)
        pipe.recv()


def measure_command(*command, env=None, stdin="", expected_statuses=(0,)):
    """Return the seconds and peak MB of `command`. Its parent is a small process, as a child inherits peak RSS."""
    argv = [sys.executable, "-c", _MEASURE_SCRIPT, *map(str, command)]
    result = subprocess.run(argv, env=os.environ | (env or {}), input=stdin, capture_output=True, text=True, check=True)
    status, seconds, megabytes = map(float, result.stdout.split())
    assert status in expected_statuses, result.stderr
    return seconds, megabytes


def measure_seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def print_table(columns, rows):
    """Print a Markdown table, flushing each of `rows` as it is produced."""
    for row in chain([columns, ["---"] * len(columns)], rows):
        cells = (f"{value:,.2f}" if isinstance(value, float) else str(value) for value in row)
        print(f"| {' | '.join(cells)} |", flush=True)
    print()
