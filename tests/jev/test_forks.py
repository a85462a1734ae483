"""The forks happen in a new interpreter, since pytest's process has other tests' threads."""

import subprocess
import sys

import pytest

SCRIPT = """
import multiprocessing, threading
import typesafe_sdk as sdk
from kitaru_jev import JevJudge, evaluate, openevals
from kitaru_jev.testing import make_session

PARAMS = {"questions": {"q": {"type": "noul", "instructions": "Is `final_answer` polite?"}}}
QUESTIONS = {"q": sdk.Noul(instructions="Polite?")}
judge, judge_with_client = JevJudge(), JevJudge(sdk.TypeSafeClient())
evaluator = openevals.create_jev_evaluator(judge, PARAMS)
ROUTES = {
    "evaluate": lambda n: evaluate(make_session("Hi", str(n)), **PARAMS)[0].score,
    "judge": lambda n: judge.ask({"final_answer": n}, QUESTIONS)["q"].noul,
    "sdk client": lambda n: judge_with_client.ask({"final_answer": n}, QUESTIONS)["q"].noul,
    "openevals": lambda n: evaluator(inputs="Hi", outputs=str(n))[0]["score"],
}

def check_route(route, number):
    assert ROUTES[route](number) == number / 100, route

def send_until_stopped(route):
    while not stopped.is_set():
        check_route(route, 99)

stopped = threading.Event()
for route in ROUTES:
    check_route(route, 1)
threads = [threading.Thread(target=send_until_stopped, args=[route]) for route in list(ROUTES) * THREADS_PER_ROUTE]
for thread in threads:
    thread.start()
try:
    with multiprocessing.get_context("fork").Pool(4) as pool:
        pool.starmap_async(check_route, [(route, n) for route in ROUTES for n in range(12)], 1).get(60)
finally:
    stopped.set()
for route in ROUTES:
    check_route(route, 50)
"""


@pytest.mark.slow
@pytest.mark.parametrize("threads_per_route", [0, 2], ids=["idle connections", "requests in flight"])
def test_forked_children_and_their_parent_each_receive_their_responses(jev, threads_per_route):
    jev.answers, jev.latency = {"q": lambda state: int(state["final_answer"]) / 100}, 0.01
    script = f"THREADS_PER_ROUTE = {threads_per_route}\n{SCRIPT}"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Exception" not in result.stderr
    assert sum(int(request.json["state"]["final_answer"]) != 99 for request in jev.requests) == 4 * (1 + 12 + 1)
