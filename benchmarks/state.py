"""Time and peak memory of building a state, by the number of nodes in the session."""

import random
import tracemalloc

from common import PARAMS, generate_text, measure_seconds, print_table

from kitaru_jev.testing import make_session
from kitaru_jev.verdicts.rubric import QuestionRubric

NODE_COUNTS = 100, 1000, 10_000
RUBRIC = QuestionRubric(PARAMS | {"state": "full"})


def generate_long_session(node_count):
    rng, nodes, history = random.Random(0), [], []
    for step in range(node_count // 2):
        call = {"role": "assistant", "tool_calls": [{"id": f"c{step}", "name": "find", "args": {"order": step}}]}
        result = generate_text(rng, 30)
        nodes += [{"inputs": [{"role": "user", "content": "Help"}, *history], "outputs": call}]
        nodes += [{"tool_name": "find", "inputs": {"order": step}, "outputs": result}]
        history = [*history[-6:], call, {"role": "tool", "tool_call_id": f"c{step}", "content": result}]
    return make_session("Help", "Done", nodes)


def measure_state(node_count):
    session = generate_long_session(node_count)
    seconds = measure_seconds(lambda: RUBRIC.build_state(session))
    tracemalloc.start()  # tracing is several times slower, so memory is measured in a second call
    RUBRIC.build_state(session)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return f"{node_count:,}", f"{1000 * seconds:,.0f} ms, {peak_bytes / 1e6:.1f} MB"


if __name__ == "__main__":
    print_table(["nodes", "time, peak memory"], map(measure_state, NODE_COUNTS))
