import asyncio
import json
import threading
import uuid
from collections import UserDict
from datetime import UTC, datetime
from pathlib import Path

import langsmith
import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langsmith.schemas import Example
from support import CHOICE, NOUL, PARAMS, ROOT, SCORE, make_assistant_message, make_user_message, wait_until, write_json

from kitaru_jev import InputError, JevJudge, evaluate, openevals
from kitaru_jev.testing import StubJudge, make_session

RUN = json.loads((ROOT / "examples/findings/run.json").read_text())
ANSWERS = {"genuine": 0.9, "match": "finding_1", "report_reads_human": 3, "polite": 0.9}
KINDS = {"jev": [PARAMS], "findings": [], "detection": [], "report": []}


def create_evaluators(prefix):
    judge = StubJudge(ANSWERS)
    return [getattr(openevals, f"{prefix}_{kind}_evaluator")(judge, *arguments) for kind, arguments in KINDS.items()]


@pytest.mark.parametrize(("p", "score"), [(0.9, 1), (0.1, 0), (0.5, None)])
def test_verdict_scores_one_zero_or_none(p, score):
    [result] = openevals.create_jev_evaluator(StubJudge({"polite": p}), PARAMS)(inputs="Hi", outputs="Hello")
    assert set(result) == {"key", "score", "comment", "metadata"}
    assert result["score"] == score
    assert result["metadata"]["probability"] == p


def test_question_without_pass_when_scores_its_measurement():
    questions = {"n": NOUL | {"pass_when": None}, "s": SCORE, "c": CHOICE | {"pass_when": None}}
    evaluator = openevals.create_jev_evaluator(
        StubJudge({"n": 0.3, "s": 1.5, "c": ("swap", 0.6)}), {"questions": questions}
    )
    assert [(r["score"], r["metadata"]["value"]) for r in evaluator(outputs="Hello")] == [
        (0.3, None),
        (0.75, None),
        (0.6, "swap"),
    ]


def test_messages_send_the_same_request_as_a_kitaru_session(jev):
    call = {"id": "c", "name": "track", "args": {"parcel": 1}}
    history = [
        SystemMessage("Rules"),
        HumanMessage("Where?"),
        AIMessage("", tool_calls=[call]),
        ToolMessage("Left", tool_call_id="c"),
        AIMessage("Gone"),
    ]
    evaluator = openevals.create_jev_evaluator(JevJudge(), PARAMS)
    evaluator(inputs=[("user", "Where?")], outputs={"messages": history})
    evaluator(outputs=history)
    tool_call_message = make_assistant_message(
        None, tool_calls=[{"id": "c", "function": {"name": "track", "arguments": '{"parcel": 1}'}}]
    )
    evaluator(
        inputs=[make_user_message("Where?")],
        outputs=[
            tool_call_message,
            {"role": "tool", "tool_call_id": "c", "content": "Left"},
            make_assistant_message("Gone"),
        ],
    )
    evaluate(
        make_session("Where?", "Gone", [{"tool_name": "track", "inputs": {"parcel": 1}, "outputs": "Left"}]), **PARAMS
    )
    assert len(jev.requests) == 4
    assert len({request.body for request in jev.requests}) == 1


def build_harness_options():
    example = Example(
        id=uuid.uuid4(), dataset_id=uuid.uuid4(), created_at=datetime.now(UTC), inputs={"task": "Review"}, outputs=RUN
    )
    client = langsmith.Client(api_url="http://127.0.0.1:9", api_key="unused", auto_batch_tracing=False, info={})
    return {"data": [example], "client": client, "upload_results": False}


def get_scores(row):
    return {result.key: result.score for result in row["evaluation_results"]["results"]}


SCORES = {
    "polite": 1, "finding_genuine_rate": 1, "finding_supported_rate": 0, "finding_unique_rate": 0.2,
    "severity_justified_rate": 0, "objectives_detected_rate": 1, "report_reads_human": 1,
}  # fmt: skip


@pytest.mark.filterwarnings("ignore:.*is in beta")
def test_sync_evaluators_run_in_langsmith_and_inside_an_event_loop():
    def run():
        [row] = langsmith.evaluate(
            lambda inputs: RUN, evaluators=create_evaluators("create"), max_concurrency=0, **build_harness_options()
        )
        return get_scores(row)

    async def run_in_event_loop():
        return run()

    assert run() == asyncio.run(run_in_event_loop()) == SCORES


@pytest.mark.filterwarnings("ignore:.*is in beta")
def test_async_evaluators_run_in_langsmith():
    async def run_target(inputs):
        return RUN

    async def run():
        return [
            get_scores(row)
            async for row in await langsmith.aevaluate(
                run_target, evaluators=create_evaluators("create_async"), **build_harness_options()
            )
        ]

    assert asyncio.run(run()) == [SCORES]


def test_full_view_includes_the_messages():
    params = {"state": "full", "questions": {"q": NOUL | {"instructions": "Is `model_messages` polite?"}}}
    assert (
        openevals.create_jev_evaluator(StubJudge({"q": 0.9}), params)(
            inputs=[make_user_message("Hi")], outputs=make_assistant_message("Hello")
        )[0]["score"]
        == 1
    )


class ScrubbingJudge(JevJudge):
    def __init__(self, name):
        super().__init__(model="jev-1.12.0")
        self.name, self.ask_count = name, 0

    def ask(self, state, questions):
        self.ask_count += 1
        return super().ask(json.loads(json.dumps(state).replace(self.name, "someone")), questions)


@pytest.mark.parametrize("kind", KINDS)
def test_every_evaluator_calls_an_overridden_ask(jev, kind):
    judge = ScrubbingJudge("Ada")
    evaluator = getattr(openevals, f"create_{kind}_evaluator")(judge, *KINDS[kind])
    evaluator(outputs={"findings": ["Ada is slow"], "report": "Ada is slow"}, reference_outputs=["Ada is slow"])
    [request] = jev.requests
    assert judge.ask_count == 1
    assert "someone is slow" in json.dumps(request.json["state"])


def test_params_model_and_long_context_do_not_modify_the_judge(jev):
    judge = ScrubbingJudge("Ada")
    pinned = openevals.create_jev_evaluator(judge, PARAMS | {"long_context": True})
    unpinned = openevals.create_jev_evaluator(judge, {"questions": PARAMS["questions"]})
    pinned(outputs="Hi"), unpinned(outputs="Hi")
    sent = [(r.json["model"], "typesafe-danger-zone-long-context" in r.headers) for r in jev.requests]
    assert sent == [("jev-1.13.0", True), ("jev-1.12.0", False)]
    assert judge.ask_count == 2
    assert type(judge) is ScrubbingJudge


def create_reference_evaluator(judge, **fields):
    question = NOUL | {"instructions": "Does it agree with `reference_outputs.answer`?"} | fields
    return openevals.create_jev_evaluator(judge, {"questions": {"q": question}})


def test_reference_is_masked_and_sent_only_if_a_question_references_it():
    judge, reference = StubJudge({"q": 0.9}), {"answer": "Paris", "password": "correct-horse-7"}
    [result] = create_reference_evaluator(judge)(outputs="Paris, with correct-horse-7", reference_outputs=reference)
    openevals.create_jev_evaluator(judge, PARAMS)(outputs="Paris", reference_outputs=object())
    (named, _), (unnamed, _) = judge.calls
    assert (result["score"], named["reference_outputs"]["answer"]) == (1, "Paris")
    assert list(named)[-2:] == ["reference_outputs", "final_answer"]
    assert "correct-horse" not in json.dumps(named)
    assert "reference_outputs" not in unnamed


@pytest.mark.parametrize("reference", [None, {}, {"answer": ""}, float("nan")])
@pytest.mark.parametrize(("p", "pass_when"), [(0.99, "yes"), (0.01, "yes"), (0.99, None)])
def test_missing_reference_gives_no_score(reference, p, pass_when):
    evaluator = create_reference_evaluator(StubJudge({"q": p}), pass_when=pass_when)
    [result] = evaluator(outputs="Paris", reference_outputs=reference)
    assert result["score"] is None
    assert "reference_outputs is missing" in result["comment"]


def test_reference_does_not_replace_a_missing_answer():
    assert (
        create_reference_evaluator(StubJudge({"q": 0.99}))(outputs=None, reference_outputs="Paris")[0]["score"] is None
    )


@pytest.mark.parametrize("path", ["p.json", Path("p.yaml")])
def test_params_load_from_a_file_and_a_choice_returns_its_label(path):
    write_json(path, {"questions": {"c": CHOICE}})
    [result] = openevals.create_jev_evaluator(StubJudge({"c": "swap"}), path)(outputs="Swapped")
    assert (result["score"], result["value"]) == (0, "swap")
    with pytest.raises(InputError, match=f"{path}: Invalid params"):
        openevals.create_jev_evaluator(StubJudge(), write_json(path, {}))


@pytest.mark.parametrize("kind", KINDS)
def test_cancelling_an_async_evaluator_does_not_wait_for_the_response(jev, kind):
    jev.latency = 60
    evaluator = getattr(openevals, f"create_async_{kind}_evaluator")(JevJudge(), *KINDS[kind])

    async def cancel_evaluation():
        task = asyncio.create_task(evaluator(outputs=RUN | {"report": "Text"}, reference_outputs=RUN))
        await asyncio.to_thread(wait_until, lambda: jev.requests)
        task.cancel()
        await asyncio.wait([task], timeout=20)
        return task.cancelled()

    assert asyncio.run(cancel_evaluation())


def test_cancelling_an_async_evaluator_stops_its_remaining_requests():
    entered, released = threading.Event(), threading.Event()

    def answer_after_release(state, name, question):
        entered.set()
        released.wait(30)

    judge = StubJudge(answer_after_release)

    async def cancel_evaluation():
        task = asyncio.create_task(openevals.create_async_findings_evaluator(judge, concurrency=1)(outputs=RUN))
        await asyncio.to_thread(entered.wait, 30)
        task.cancel()
        await asyncio.wait([task])
        released.set()
        await asyncio.sleep(0.1)

    asyncio.run(cancel_evaluation())
    assert len(judge.calls) == 1


def test_async_evaluator_builds_the_state_outside_the_callers_thread():
    threads = set()

    class RecordingMapping(UserDict):
        def __iter__(self):
            threads.add(threading.current_thread())
            return super().__iter__()

    evaluator = openevals.create_async_jev_evaluator(StubJudge(ANSWERS), PARAMS)
    [result] = asyncio.run(evaluator(outputs=RecordingMapping(answer="Hello")))
    assert result["score"] == 1
    assert threads
    assert threading.current_thread() not in threads
