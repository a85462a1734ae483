"""Time to evaluate 100 sessions through a real Kitaru server, on each kind of worker.

A worker is already running, and is timed from the creation of the jobs to their end. `kitaru-jev run` is timed as a
complete command, including start-up. Each package is installed in a separate environment, which needs the network.

With the argument `pairs`, only the baseline and `kitaru-jev run` are timed, alternately, three times.
"""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from functools import partial
from itertools import batched
from pathlib import Path

import psutil
from common import COMMAND, LATENCY_SECONDS, PARAMS, generate_session, measure_command, print_table, start_stand_in
from kitaru.api_models.v1.evaluation import EvaluationBatchCreateRequest
from kitaru.api_models.v1.plugin import EvaluatorConfig
from kitaru.client import KitaruAPIClient
from uv import find_uv_bin

from kitaru_jev.runs.jobs import JOB_SIZE
from kitaru_jev.testing import ThrowawayKitaru, record_sessions
from kitaru_jev.testing.throwaway import stop_process

ROOT = Path(__file__).resolve().parents[1]
SESSION_COUNT = 100
WARM_UP_SESSION_COUNT = 10
ROUND_COUNT = 2
PAIR_COUNT = 3
BASELINE_PACKAGE = "kitaru-typesafe-evaluator==0.1.1"
BASELINE_ENTRYPOINT = "kitaru_typesafe_evaluator.judge:judge"
STOCK_WORKER_ARGUMENTS = (
    "worker",
    "start",
    "--claim=evaluator",
    "--selector=kitaru/requires-credentials=typesafe",
    "--poll-interval=0.25",
)


def install_package(directory, package):
    """Install `package` in a new virtual environment in `directory`, and return its scripts directory."""
    uv, packages = find_uv_bin(), (package, "kitaru[cli,worker]==0.27.2")
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, directory], check=True)
    subprocess.run([uv, "pip", "install", "-q", "--compile-bytecode", "-p", directory, *packages], check=True)
    return directory / "bin"


async def measure_jobs(evaluator, session_ids, job_size):
    """Return the seconds from creating jobs of `job_size` sessions to the end of the last one."""
    async with KitaruAPIClient() as client:
        start, config = time.time(), EvaluatorConfig(evaluator=evaluator, params=PARAMS)
        requests = (
            EvaluationBatchCreateRequest(input_session_ids=batch, evaluators=[config])
            for batch in batched(session_ids, job_size, strict=False)
        )
        end_times = []
        for job in await asyncio.gather(*map(client.evaluations.create, requests)):
            while not (job := await client.jobs.get(job.id)).ended_at:
                await asyncio.sleep(1)  # frequent polling would take server CPU time from the jobs
            assert job.status == "completed", job.error
            end_times.append(job.ended_at.timestamp())
    return max(end_times) - start


async def record_benchmark_sessions():
    async with KitaruAPIClient() as client:
        return await record_sessions(client, "agent", map(generate_session, range(SESSION_COUNT)))


class ServerBenchmark:
    """Records the sessions on `kitaru`, and installs and registers both evaluators. `env` points at the stand-in."""

    def __init__(self, kitaru, env):
        self.kitaru, self.env = kitaru, env
        self.session_ids = asyncio.run(record_benchmark_sessions())
        baseline_scripts = install_package(kitaru.directory / "baseline", BASELINE_PACKAGE)
        self.scripts = install_package(kitaru.directory / "kitaru-jev", f"{ROOT}[cli]")
        self.baseline_worker = [baseline_scripts / "kitaru", *STOCK_WORKER_ARGUMENTS]
        options = "--package", BASELINE_PACKAGE, "--entrypoint", BASELINE_ENTRYPOINT, "--provider", "typesafe"
        measure_command(baseline_scripts / "kitaru", "evaluator", "register", "baseline", *options)
        measure_command(COMMAND, "register")
        self.params_path = kitaru.directory / "p.json"
        self.params_path.write_text(json.dumps(PARAMS))

    def start_worker(self, command, evaluator):
        worker = self.kitaru.spawn(command, self.env)
        asyncio.run(measure_jobs(evaluator, self.session_ids[:WARM_UP_SESSION_COUNT], WARM_UP_SESSION_COUNT))
        return worker

    def measure_worker(self, evaluator, job_size):
        return asyncio.run(measure_jobs(evaluator, self.session_ids, job_size))

    def measure_run(self, *selection):
        command = self.scripts / "kitaru-jev", "run", self.params_path, *selection, "--force"
        return measure_command(*command, env=self.env)[0]

    def measure_server_cpu(self, function):
        """Return the result of `function`, and the CPU seconds that the server used during the call."""
        process = psutil.Process(self.kitaru.server.pid)
        start = sum(process.cpu_times()[:2])
        return function(), sum(process.cpu_times()[:2]) - start

    def measure_pairs(self):
        """Time the baseline on jobs of the size that `run` creates, then `run`. Both are warmed up first."""
        for pair_number in range(1, PAIR_COUNT + 1):
            worker = self.start_worker(self.baseline_worker, "baseline")
            baseline_seconds = self.measure_worker("baseline", JOB_SIZE)
            stop_process(worker)
            self.measure_run(*self.session_ids[:WARM_UP_SESSION_COUNT])
            seconds, cpu_seconds = self.measure_server_cpu(partial(self.measure_run, "--all"))
            yield pair_number, baseline_seconds, seconds, cpu_seconds, baseline_seconds / seconds

    def measure_workers(self):
        """Interleave the workers, so that drift in the machine's speed affects all of them equally."""
        baseline_name = "kitaru-typesafe-evaluator 0.1.1, stock worker"
        workers = [
            (baseline_name, self.baseline_worker, "baseline", 1),
            ("kitaru-jev worker", [self.scripts / "kitaru-jev", "worker"], "typesafe-judge", 2),
            ("kitaru-jev, stock worker", [self.scripts / "kitaru", *STOCK_WORKER_ARGUMENTS], "typesafe-judge", 1),
        ]
        samples = defaultdict(list)
        for _ in range(ROUND_COUNT):
            for _ in range(2):
                sample = self.measure_server_cpu(partial(self.measure_run, "--all"))
                samples["kitaru-jev run, with start-up", JOB_SIZE].append(sample)
            for name, command, evaluator, repeats in workers:
                worker = self.start_worker(command, evaluator)
                for job_size in (100, JOB_SIZE) * repeats:
                    sample = self.measure_server_cpu(partial(self.measure_worker, evaluator, job_size))
                    samples[name, job_size].append(sample)
                stop_process(worker)
        for name, job_size in sorted(samples, key=lambda key: key[1]):
            seconds, cpu_seconds = zip(*samples[name, job_size], strict=True)
            baseline_seconds, _ = zip(*samples[baseline_name, job_size], strict=True)
            median, spread = statistics.median(seconds), f"{min(seconds):.1f} to {max(seconds):.1f}"
            speedup = statistics.median(baseline_seconds) / median
            yield name, job_size, median, spread, statistics.median(cpu_seconds), speedup

    def measure_commands(self):
        for label, *arguments in (
            ("register", "register"),
            ("run, again", "run", self.params_path, "--all"),
            ("check", "check", self.params_path, "--all"),
            ("export", "export", "--all", "--out", self.kitaru.directory / "out.jsonl"),
            ("report", "report", "--all"),
        ):
            yield label, measure_command(COMMAND, *arguments, env=self.env)[0]


if __name__ == "__main__":
    with start_stand_in(latency=LATENCY_SECONDS) as env, ThrowawayKitaru() as kitaru:
        os.environ |= kitaru.env
        benchmark = ServerBenchmark(kitaru, env)
        if sys.argv[1:] == ["pairs"]:
            columns = ["pair", "baseline's seconds", "run's seconds", "server's CPU seconds in run", "ratio"]
            print_table(columns, benchmark.measure_pairs())
        else:
            columns = ["worker", "job size", "median seconds", "range", "server's CPU seconds", "speedup over baseline"]
            print_table(columns, benchmark.measure_workers())
            print_table([f"command, on those {SESSION_COUNT} sessions", "seconds"], benchmark.measure_commands())
