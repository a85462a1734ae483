"""The resident worker's memory over ten rounds of 128 sessions of 1 to 5 MB, which the stand-in rejects as too long.

Masking takes most of a round's time. The argument `unmasked` turns it off.
"""

import asyncio
import os
import random
import sys
import time
from itertools import batched

import psutil
from common import COMMAND, LATENCY_SECONDS, PARAMS, generate_text, measure_command, print_table, start_stand_in
from kitaru.api_models.v1.evaluation import EvaluationBatchCreateRequest
from kitaru.api_models.v1.plugin import EvaluatorConfig
from kitaru.client import KitaruAPIClient

from kitaru_jev.testing import ThrowawayKitaru, make_session, record_sessions

ROUND_COUNT = 10
SESSION_COUNT = 128
JOB_SIZE = 64
MEBIBYTE = 1024 * 1024


def generate_large_sessions():
    rng = random.Random(0)
    text = generate_text(rng, MEBIBYTE)
    for index in range(SESSION_COUNT):
        result = f"{index} {text[: rng.randint(MEBIBYTE, 5 * MEBIBYTE)]}"
        yield make_session("Where is my refund?", "On its way.", [{"tool_name": "read_log", "outputs": result}])


async def measure_round(client, worker, session_ids):
    """Return the seconds to evaluate `session_ids`, and the peak and idle MiB of `worker`."""
    config = EvaluatorConfig(evaluator="typesafe-judge", params=PARAMS | {"redact": sys.argv[1:] != ["unmasked"]})
    start, peak_bytes = time.monotonic(), 0
    requests = [
        EvaluationBatchCreateRequest(input_session_ids=batch, evaluators=[config])
        for batch in batched(session_ids, JOB_SIZE, strict=False)
    ]
    for job in [await client.evaluations.create(request) for request in requests]:
        while not (job := await client.jobs.get(job.id)).ended_at:
            assert worker.status() != psutil.STATUS_ZOMBIE, "the worker exited"
            peak_bytes = max(peak_bytes, worker.memory_info().rss)
            await asyncio.sleep(0.2)
        assert job.status == "completed", job.error
    seconds = time.monotonic() - start
    await asyncio.sleep(1)
    return seconds, peak_bytes // MEBIBYTE, worker.memory_info().rss // MEBIBYTE


def measure_rounds(kitaru, env):
    with asyncio.Runner() as runner:
        client = KitaruAPIClient()
        session_ids = runner.run(record_sessions(client, "agent", generate_large_sessions()))
        measure_command(COMMAND, "register")
        worker = psutil.Process(kitaru.spawn([COMMAND, "worker"], env).pid)
        for round_number in range(1, ROUND_COUNT + 1):
            yield round_number, *runner.run(measure_round(client, worker, session_ids))
        runner.run(client.close())


if __name__ == "__main__":
    with start_stand_in(latency=LATENCY_SECONDS) as env, ThrowawayKitaru() as kitaru:
        os.environ |= kitaru.env
        print_table(["round", "seconds", "peak MiB", "idle MiB"], measure_rounds(kitaru, env))
