"""Time and peak memory of every command that works on files, with small and large inputs."""

import json
import tempfile
from contextlib import chdir
from pathlib import Path

from common import (
    COMMAND,
    LATENCY_SECONDS,
    PARAMS,
    measure_command,
    print_table,
    start_stand_in,
    write_results,
    write_sessions,
)

SESSION_COUNTS = 10, 1000, 10_000
REPEATS_BY_ROW_COUNT = {100: 5, 100_000: 1}
GATE_ROW_COUNT = 1_000_000


def measure_commands(env):
    def measure_row(label, size, *arguments, repeats=1, **options):
        seconds, megabytes = min(measure_command(COMMAND, *arguments, env=env, **options) for _ in range(repeats))
        return label, size, seconds, round(megabytes)

    Path("p.json").write_text(json.dumps(PARAMS))
    yield measure_row("--help", "", "--help", repeats=5)
    yield measure_row("run --help", "", "run", "--help", repeats=5)
    yield measure_row("check", "params only", "check", "p.json", repeats=3)
    for count in SESSION_COUNTS:
        sessions, size = ("--sessions", write_sessions(Path(f"{count}.in"), count)), f"{count:,} sessions"
        yield measure_row("run", size, "run", "p.json", *sessions, "--out", f"{count}.out")
        if count in (min(SESSION_COUNTS), max(SESSION_COUNTS)):
            yield measure_row("run, again", size, "run", "p.json", *sessions, "--out", f"{count}.out")
            yield measure_row("check", size, "check", "p.json", *sessions)
            yield measure_row("export", size, "export", *sessions, "--out", "export.jsonl")
            label_arguments = "label", "p.json", *sessions, "--labels", f"{count}.csv"
            yield measure_row("label, 20 answers", size, *label_arguments, stdin="y" * 20)
    template_path = f"{min(SESSION_COUNTS)}.out"
    for count, repeats in REPEATS_BY_ROW_COUNT.items():
        for stem in "ab":
            write_results(stem, count, template_path)
        inputs, size = ("a.jsonl", "--labels", "a.csv"), f"{count:,} rows"
        limits = "--max-false-pass=0.05", "--max-false-fail=0.05"
        yield measure_row("report --labels", size, "report", *inputs, repeats=repeats)
        yield measure_row("report --labels --html", size, "report", *inputs, "--html", "r.html", repeats=repeats)
        yield measure_row("calibrate", size, "calibrate", *inputs, *limits, expected_statuses=(0, 1), repeats=repeats)
        yield measure_row("compare", size, "compare", "a.jsonl", "b.jsonl", repeats=repeats)
    write_results("a", GATE_ROW_COUNT, template_path)
    gate_options = "--min-pass-rate=0.1", "--model=stand-in"
    yield measure_row("report --min-pass-rate", f"{GATE_ROW_COUNT:,} rows", "report", "a.jsonl", *gate_options)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, start_stand_in(latency=LATENCY_SECONDS) as env, chdir(directory):
        print_table(["command", "input", "seconds", "peak MB"], measure_commands(env))
