"""Agno."""

from support import make_assistant_message, make_user_message
from transcript.dialects.examples import (
    ARGS,
    DATA,
    FAILED_CALL,
    OPENAI_CALL,
    REPLY,
    REQUEST,
    SUCCESSFUL_CALL,
    TOOL_OUTPUT,
    make_example,
    make_tool_example,
    make_user_data_example,
    parametrize_examples,
    summarize_state,
)

EXAMPLES = {
    **{f"run with {key}": make_example(outputs={"content": REPLY, "metrics": {"time": 1}, key: "r"}) for key in ("run_id", "content_type", "session_state")},
    "run's messages": make_example(outputs={"content": DATA, "run_id": "r", "messages": [
        make_user_message(REQUEST) | {"from_history": False, "created_at": 1, "add_to_agent_memory": True, "temporary": False}, make_assistant_message(None, tool_calls=[OPENAI_CALL], metrics={"time": 1}),
        {"role": "tool", "content": TOOL_OUTPUT, "tool_name": "track", "tool_args": ARGS, "stop_after_tool_call": False}]}, answer=DATA, calls=[SUCCESSFUL_CALL]),
    "failed run": make_example(outputs={"content": "Overloaded", "status": "ERROR", "run_id": "r", "metrics": {}}, answer=None),
    "failed tool": make_tool_example(FAILED_CALL, outputs={"status": "failure", "error": TOOL_OUTPUT}),
    "user data with a run's id": make_user_data_example({"run_id": "r", "content": "A note"}),
}  # fmt: skip


@parametrize_examples(EXAMPLES)
def test_example_produces_expected_state(example):
    assert summarize_state(example.session) == example.expected
