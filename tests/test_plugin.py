"""The session inputs that `evaluate` and `evaluate_findings` accept."""

import asyncio
import uuid

import pytest
from kitaru.api_models.v1.connection import ConnectionCreateRequest
from kitaru.api_models.v1.session import SessionResponse
from langchain_core.messages import AIMessage, HumanMessage
from pydantic import create_model
from support import PARAMS, make_assistant_message, make_user_message, write_json, write_jsonl

from kitaru_jev import InputError, evaluate, evaluate_findings
from kitaru_jev.jev.error_mapping import is_setup_error
from kitaru_jev.testing import StandIn, make_session

VIEW = make_session("Hi", "Hello")
MESSAGES = [make_user_message("Hi"), make_assistant_message("Hello")]
SESSIONS = {
    "messages": {"messages": MESSAGES},
    "inputs and outputs": {"inputs": "Hi", "outputs": "Hello"},
    "list": MESSAGES,
    "LangChain messages": (HumanMessage("Hi"), AIMessage("Hello")),
    "view dict": VIEW.model_dump(mode="json"),
    "other model": create_model("Response", session=SessionResponse, nodes=list)(session=VIEW.session, nodes=[]),
}


@pytest.mark.parametrize("session", SESSIONS.values(), ids=SESSIONS)
def test_every_session_input_sends_the_same_request(jev, session):
    assert evaluate(session, **PARAMS) == evaluate(VIEW, **PARAMS)
    assert jev.requests[0].body == jev.requests[1].body


def test_chat_dict_sends_the_same_request_as_its_line_in_a_chat_log(cli, jev):
    chat, params = {"system": "Be brief.", "messages": MESSAGES * 2}, PARAMS | {"state": "conversation"}
    evaluate(chat, **params)
    cli("run", write_json("params.json", params), "--sessions", write_jsonl("chats.jsonl", [chat]))
    assert jev.requests[0].body == jev.requests[1].body


def test_entry_points_work_inside_a_running_event_loop(jev):
    jev.answers = {"polite": 0.9, "genuine": 0.9}

    async def evaluate_both():
        return evaluate(MESSAGES, **PARAMS), evaluate_findings({"inputs": "Go", "outputs": {"findings": ["It leaks"]}})

    question_rows, metric_rows = asyncio.run(evaluate_both())
    assert question_rows[0].passed is True
    assert metric_rows[0].score == 1


@pytest.mark.parametrize("entry_point", [evaluate, evaluate_findings])
@pytest.mark.parametrize(
    "session",
    [
        None,
        "Hello",
        7,
        {},
        [],
        ["Hello"],
        [VIEW],
        [{"messages": MESSAGES}],
        [{"claim": "It leaks"}],
        VIEW.session,
        {"outputs": "Hello"},
        {"messages": "Hello"},
        {"messages": [object()]},
        {"session": {}, "nodes": []},
        {"session": "Hello"},
    ],
)
def test_invalid_session_raises_input_error_with_a_correct_call(entry_point, session):
    with pytest.raises(InputError, match=rf"A correct call: {entry_point.__name__}\("):
        entry_point(session, **PARAMS)


def test_stock_worker_key_is_not_sent_to_a_connection_url(kitaru, jev):
    ids = kitaru.record_sessions([make_session("Hi", "Hello")])
    kitaru.register_evaluator()
    kitaru.start_stock_worker("--claim", "evaluator", env=jev.env)
    with StandIn(key="the-connection-key") as other:
        request = ConnectionCreateRequest(
            name=f"test-{uuid.uuid4().hex[:8]}", provider="typesafe", env={"TYPESAFE_BASE_URL": other.url}
        )
        [failed_task] = kitaru.wait_for_job(
            kitaru.submit_job(ids, connection=kitaru.run(kitaru.client.connections.create(request)))
        )
        [completed_task] = kitaru.wait_for_job(kitaru.submit_job(ids, connection=kitaru.create_connection(other)))
    assert "never sent" in failed_task.error
    assert is_setup_error(failed_task.error)
    assert completed_task.status == "completed"
    assert [request.headers["authorization"] for request in other.requests] == ["Bearer the-connection-key"]
