"""Time and tokens of grading findings, concurrently and sequentially."""

import os
import random

from common import LATENCY_SECONDS, generate_text, measure_seconds, print_table, start_stand_in

from kitaru_jev import JevJudge
from kitaru_jev.openevals import create_findings_evaluator


def measure_grading(count, **options):
    """Return the seconds to grade `count` findings, and the input tokens per finding."""
    rng, results = random.Random(0), []
    findings = [
        {"claim": generate_text(rng, 25), "severity": "low", "evidence": generate_text(rng, 60)} for _ in range(count)
    ]
    evaluator = create_findings_evaluator(JevJudge(), **options)
    seconds = measure_seconds(lambda: results.extend(evaluator(outputs=findings)))
    return seconds, results[0]["metadata"]["input_tokens"] / count


if __name__ == "__main__":
    with start_stand_in(latency=LATENCY_SECONDS) as env:
        os.environ |= env
        rows = [(50, "sequential", *measure_grading(50, concurrency=1))]
        rows += [(count, "default", *measure_grading(count)) for count in (50, 500)]
    print_table(["findings", "requests", "seconds", "tokens per finding"], rows)
    print(f"50 findings: {rows[0][2] / rows[1][2]:.1f} times faster.")
