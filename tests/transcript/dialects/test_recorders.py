"""The wrappers and attributes of Braintrust, Langfuse, LangSmith and Logfire."""

import json

from support import make_assistant_message, make_user_message
from transcript.dialects.examples import (
    ARGS,
    OPENAI_CALL,
    PENDING_CALL,
    REPLY,
    REQUEST,
    SUCCESSFUL_CALL,
    TOOL_OUTPUT,
    make_attributes_example,
    make_example,
    make_items_example,
    make_span,
    make_tool_example,
    make_user_data_example,
    parametrize_examples,
    summarize_state,
)

EXAMPLES = {
    **{key: make_attributes_example({"request_data": json.dumps({"messages": [make_user_message(REQUEST)]}), key: json.dumps({"message": make_assistant_message(REPLY)})}) for key in ("response", "response_data")},
    "tool's definition": make_example([make_user_message(REQUEST), {"role": "tool", "content": {"type": "function", "function": {"name": "track"}}}]),
    **{f"calls as the {role}'s content": make_items_example([{"role": role, "content": json.dumps([OPENAI_CALL])}], PENDING_CALL) for role in ("assistant", "tool")},
    "result that is a call": make_items_example([make_assistant_message(None, tool_calls=[OPENAI_CALL]), {"role": "tool", "content": OPENAI_CALL}], ("track", ARGS, OPENAI_CALL)),
    "output": make_example(outputs={"output": REPLY}),
    "traced function": make_tool_example(tool_name="tool: track", inputs={"args": [], "kwargs": ARGS}, outputs={"output": TOOL_OUTPUT}),
    "Logfire's function": make_example(nodes=[make_span({"name": "track"}, name="Function: {name}", inputs=ARGS, outputs=TOOL_OUTPUT)], calls=[SUCCESSFUL_CALL]),
    "user data with an output": make_user_data_example({"output": "12 kW", "unit": 3}),
}  # fmt: skip


@parametrize_examples(EXAMPLES)
def test_example_produces_expected_state(example):
    assert summarize_state(example.session) == example.expected
