"""CPU time that loading the plugin adds to a task's process."""

import statistics
import subprocess
import sys

from common import PARAMS, generate_session, print_table

RUN_COUNT = 15
PROBE_SCRIPT = f"""
import sys, time
import kitaru.task.__main__, typesafe_sdk
from kitaru.task.evaluator import SessionView
view = SessionView.model_validate_json(sys.stdin.read())
start = time.process_time()
import kitaru_jev
kitaru_jev.evaluate
loaded = time.process_time()
from kitaru_jev.verdicts.rubric import QuestionRubric
QuestionRubric({PARAMS}).build_state(view)
print(loaded - start, time.process_time() - loaded, start)
"""

if __name__ == "__main__":
    command, session_json = [sys.executable, "-c", PROBE_SCRIPT], generate_session(0).model_dump_json()
    # The first run writes the bytecode cache, and is discarded.
    _, *runs = (subprocess.check_output(command, input=session_json, text=True).split() for _ in range(RUN_COUNT + 1))
    steps = "loading the plugin", "then validating params and building the first state", "Python, Kitaru and the SDK"
    medians = [1000 * statistics.median(map(float, column)) for column in zip(*runs, strict=True)]
    print_table(["step", f"CPU ms, median of {RUN_COUNT}"], zip(steps, medians, strict=True))
