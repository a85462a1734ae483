"""Time of each Python API function, beside the command that does the same work.

The API is timed in this process after a warm-up call, so its figures exclude imports. A command's figure includes
process start-up and loading its results files.
"""

import json
import os
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

from common import (
    COMMAND,
    LATENCY_SECONDS,
    PARAMS,
    measure_command,
    measure_seconds,
    print_table,
    start_stand_in,
    write_results,
    write_sessions,
)

from kitaru_jev import build_report, calibrate_thresholds, compare_results, evaluate_sessions, load_results

SESSION_COUNTS = 10, 1000
REPEATS_BY_ROW_COUNT = {100: 5, 100_000: 1}


def measure_row(name, size, function, arguments=(), repeats=1):
    """Return the best of `repeats` timings of `function`, and of the command with `arguments` if there is one."""
    api_seconds = min(measure_seconds(function) for _ in range(repeats))
    if not arguments:
        return name, size, f"{api_seconds:,.3f}", "", ""
    command_seconds, _ = min(measure_command(COMMAND, *arguments, expected_statuses=(0, 1)) for _ in range(repeats))
    return name, size, f"{api_seconds:,.3f}", arguments[0], command_seconds


def measure_evaluation(count):
    path = write_sessions(Path(f"{count}.in"), count)
    evaluate = partial(evaluate_sessions, PARAMS, [path], output_path=f"{count}.api.out")
    arguments = "run", "p.json", "--sessions", path, "--out", f"{count}.out"
    return measure_row("evaluate_sessions", f"{count:,} sessions", evaluate, arguments)


def measure_analysis(count, repeats):
    for stem in "ab":
        write_results(stem, count, f"{SESSION_COUNTS[0]}.out")
    measure = partial(measure_row, size=f"{count:,} rows", repeats=repeats)
    yield measure("load_results", function=lambda: load_results("a.jsonl"))
    before, after = load_results("a.jsonl"), load_results("b.jsonl")
    yield measure("to_records", function=before.to_records)
    inputs, limits = ("a.jsonl", "--labels", "a.csv"), ("--max-false-pass=0.05", "--max-false-fail=0.05")
    yield measure("build_report", function=lambda: build_report(before, labels="a.csv"), arguments=("report", *inputs))
    calibrate = partial(calibrate_thresholds, before, labels="a.csv", max_false_pass=0.05, max_false_fail=0.05)
    yield measure("calibrate_thresholds", function=calibrate, arguments=("calibrate", *inputs, *limits))
    compare = partial(compare_results, before, after)
    yield measure("compare_results", function=compare, arguments=("compare", "a.jsonl", "b.jsonl"))


def measure_functions():
    Path("p.json").write_text(json.dumps(PARAMS))
    evaluate_sessions(PARAMS, [write_sessions(Path("warm-up.in"), 1)], output_path="warm-up.out")
    yield from map(measure_evaluation, SESSION_COUNTS)
    for count, repeats in REPEATS_BY_ROW_COUNT.items():
        yield from measure_analysis(count, repeats)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, start_stand_in(latency=LATENCY_SECONDS) as env, chdir(directory):
        os.environ |= env
        print_table(["function", "input", "seconds", "command", "command's seconds"], measure_functions())
