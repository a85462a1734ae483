"""Transcripts of malformed, deeply nested, random and live-recorded sessions."""

import asyncio
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kitaru.api_models.v1.agent import AgentCreateRequest
from support import PARAMS, build_state_fields, build_state_for
from transcript.builders import make_model_node, make_tool_node, shuffle_keys
lazy from kitaru_pydantic_ai import KitaruAgent
lazy from pydantic_ai import Agent
lazy from pydantic_ai.models import test as test_models

from kitaru_jev import evaluate
from kitaru_jev.storage.sessions.readers import read_server_sessions
from kitaru_jev.storage.sessions.selection import Selection
from kitaru_jev.testing import make_session

KEYS = ["role", "type", "content", "parts", "messages", "text", "kind", "tool_calls", "function", "name", "id"]
KEYS += ["turns", "schema_version", "choices", "message", "inputs", "status", "input"]
TAGS = [
    "user",
    "assistant",
    "tool",
    "system",
    "text",
    "request",
    "response",
    "tool_use",
    "tool_result",
    "function_call",
]
PAYLOADS = st.recursive(
    st.sampled_from([None, True, 1, *TAGS, "x"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
    max_leaves=12,
)


def make_nested_value(depth):
    value = "leaf"
    for _ in range(depth):
        value = {"in": value}
    return value


def measure_depth(value):
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(measure_depth, value.values() if isinstance(value, dict) else value), default=0)


def serialize_states(inputs, outputs, prompt, reply):
    nodes = [make_model_node(prompt, reply, attributes=outputs), make_tool_node("t", prompt)]
    session = make_session(inputs, outputs, nodes)
    return json.dumps([build_state_for(session, state=view).fields for view in ("full", "conversation")])


def test_parent_cycle_and_deep_parent_chain_lose_no_calls():
    cycle = [make_tool_node("a", parent="1"), make_tool_node("b", parent="0")]
    chain = [make_tool_node("c", parent=str(index + 1)) for index in range(3000)]
    assert len(build_state_fields("Hi", "Bye", cycle + chain)["tool_calls"]) == 3002


def test_surrogates_nulls_nan_and_deep_nesting_are_sanitized(jev):
    result = {"half\ud83d": "a\0b \udc00", "ratio": float("nan"), "deep": make_nested_value(200)}
    assert evaluate(make_session("Hi", "Bye", [make_tool_node("t", result)]), **PARAMS)[0].score == 0.5
    body = jev.requests[0].json
    sent_result = body["state"]["tool_calls"][0]["result"]
    assert sent_result["half\ufffd"] == "a\u2400b \ufffd"
    assert sent_result["ratio"] is None
    assert measure_depth(body) <= 64
    assert "leaf" in json.dumps(sent_result["deep"])


def test_nesting_beyond_recursion_limit_produces_an_unavailable_row(jev):
    [row] = evaluate(make_session("Hi", make_nested_value(5000)), **PARAMS)
    assert row.value == "unavailable"
    assert "nested" in row.explanation
    assert jev.requests == []


@pytest.mark.slow
@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.lists(PAYLOADS, min_size=4, max_size=4))
def test_state_of_random_payloads_is_independent_of_key_order(payloads):
    assert serialize_states(*payloads) == serialize_states(*shuffle_keys(payloads, random.Random(0)))


def test_session_recorded_by_pydantic_ai_adapter_is_parsed(kitaru):
    def track(parcel: int) -> str:
        return "Left on Monday"

    agent_id = kitaru.run(kitaru.client.agents.create(AgentCreateRequest(name=kitaru.name))).id
    model = test_models.TestModel(custom_output_text="It left on Monday.")
    agent = Agent(model, instructions="Be brief.", tools=[track])
    asyncio.run(KitaruAgent(agent, agent_id=agent_id).run("Where is my parcel?"))
    [session] = read_server_sessions(kitaru, kitaru.run(kitaru.select_sessions(Selection(agent=kitaru.name))))
    state = build_state_for(session, state="full").fields
    assert len(state.pop("model_messages")) == 2
    assert state == {
        "request": "Where is my parcel?",
        "tool_calls": [{"tool": "track", "arguments": {"parcel": 0}, "result": "Left on Monday", "error": None}],
        "final_answer": "It left on Monday.",
        "system_prompt": "Be brief.",
    }
