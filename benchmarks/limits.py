"""How much of the published rate limits a file run and fleets of workers use, and whether any task fails.

Utilization is measured at the stand-in, from its first response to its last, less its initial allowance of one second.
A Kitaru server on a small machine cannot hand out 80 tasks a second, so the fleets get sessions large enough for
tokens to bind. `--small` gives them small ones, for a machine that can.
"""

import asyncio
import json
import os
import random
import subprocess
import sys
import time
import uuid
from itertools import batched

from common import COMMAND, LATENCY_SECONDS, PARAMS, generate_text, print_table
from kitaru.api_models.v1.evaluation import EvaluationBatchCreateRequest
from kitaru.api_models.v1.plugin import EvaluatorConfig

from kitaru_jev.jev.limits import REQUESTS_PER_SECOND, TOKENS_PER_SECOND
from kitaru_jev.storage.server.client import KitaruServer
from kitaru_jev.testing import StandIn, ThrowawayKitaru, make_session, record_sessions
from kitaru_jev.testing.throwaway import stop_process

SMALL, MEDIUM, LARGE = (20, 100), (2000, 6000), (12_000, 20_000)  # words


class MeteredStandIn(StandIn):
    """Records the time and token count of each successful response."""

    def __init__(self):
        limits = {"requests_per_second": REQUESTS_PER_SECOND, "tokens_per_second": TOKENS_PER_SECOND}
        super().__init__(latency=LATENCY_SECONDS, keep_requests=False, **limits)
        self.successes, self.errors = [], []

    def respond(self, path, request):
        reply = super().respond(path, request)
        if reply.status == 200:
            self.successes.append((time.monotonic(), reply.body["usage"]["input_tokens"]))
        else:
            self.errors.append(reply.status)
        return reply

    def build_row(self, name, failed):
        times, tokens = zip(*self.successes, strict=True)
        required_seconds = {"requests": len(times) / REQUESTS_PER_SECOND, "tokens": sum(tokens) / TOKENS_PER_SECOND}
        limit, seconds = max(required_seconds, key=required_seconds.get), max(times) - min(times)
        utilization = f"{(required_seconds[limit] - 1) / seconds:.0%}"
        return name, len(times), sum(tokens) // len(times), limit, seconds, utilization, len(self.errors), failed


def generate_sessions(count, words):
    rng = random.Random(0)
    for number in range(count):
        yield make_session(
            generate_text(rng, rng.randint(*words)), generate_text(rng, 30), id=uuid.UUID(int=number + 1)
        )


def measure_file_run(directory, count, words):
    (params := directory / "p.json").write_text(json.dumps(PARAMS))
    (path := directory / "s.jsonl").write_text(
        "".join(view.model_dump_json() + "\n" for view in generate_sessions(count, words))
    )
    with MeteredStandIn() as jev:
        command = [COMMAND, "run", params, "--sessions", path, "--json"]
        result = subprocess.run(command, env=os.environ | jev.env, stdout=subprocess.PIPE, check=False)
        return jev.build_row("file run", json.loads(result.stdout)["sessions"]["failed"])


async def count_failed_tasks(client, ids, worker_count):
    """Wait for `worker_count` workers to register, and then for them to judge `ids`."""
    while (
        len([worker async for worker in client.workers.iter() if worker.name.startswith(f"of-{worker_count}-")])
        < worker_count
    ):
        await asyncio.sleep(0.2)
    config, failed = EvaluatorConfig(evaluator="typesafe-judge", params=PARAMS), 0
    requests = [
        EvaluationBatchCreateRequest(input_session_ids=list(batch), evaluators=[config])
        for batch in batched(ids, 25, strict=False)
    ]
    for job in [await client.evaluations.create(request) for request in requests]:
        while not (await client.jobs.get(job.id)).ended_at:
            await asyncio.sleep(1)
        failed += sum([task.status != "completed" async for task in client.jobs.iter_tasks(job.id)])
    return failed


def measure_fleet(kitaru, server, ids, worker_count):
    with MeteredStandIn() as jev:
        fleet = [
            kitaru.spawn([COMMAND, "worker", "--name", f"of-{worker_count}-{n}"], jev.env) for n in range(worker_count)
        ]
        failed = server.run(count_failed_tasks(server.client, ids, worker_count))
        for worker in fleet:
            stop_process(worker)
        return jev.build_row(f"fleet of {worker_count}", failed)


def measure_runs(kitaru, server):
    yield measure_file_run(kitaru.directory, 1600, SMALL)
    yield measure_file_run(kitaru.directory, 250, MEDIUM)
    subprocess.run([COMMAND, "register"], check=True, capture_output=True)
    views = generate_sessions(1500, SMALL) if "--small" in sys.argv else generate_sessions(125, LARGE)
    ids = server.run(record_sessions(server.client, "agent", views))
    for worker_count in (1, 3, 7):
        yield measure_fleet(kitaru, server, ids, worker_count)


if __name__ == "__main__":
    with ThrowawayKitaru() as kitaru:
        os.environ |= kitaru.env
        with KitaruServer() as server:
            columns = ["run", "sessions", "tokens each", "bound by", "seconds", "of the limit", "429s", "failed"]
            print_table(columns, measure_runs(kitaru, server))
