"""OpenInference."""

import json

from transcript.dialects.examples import (
    ARGS,
    PENDING_CALL,
    REPLY,
    REQUEST,
    SUCCESSFUL_CALL,
    SYSTEM_PROMPT,
    TOOL_OUTPUT,
    make_call_id_example,
    make_example,
    make_history_example,
    make_items_example,
    make_span,
    make_tool_example,
    make_user_data_example,
    parametrize_examples,
    summarize_state,
)

HISTORY = [
    {"message.role": "system", "message.content": SYSTEM_PROMPT},
    {"message.role": "user", "message.content": REQUEST},
    {
        "message.role": "assistant",
        "message.tool_calls.0.tool_call.id": "c1",
        "message.tool_calls.0.tool_call.function.name": "track",
        "message.tool_calls.0.tool_call.function.arguments": ARGS,
    },
    {"message.role": "tool", "message.tool_call_id": "c1", "message.content": TOOL_OUTPUT},
    {
        "message.role": "assistant",
        "message.contents.0.message_content.type": "text",
        "message.contents.0.message_content.text": REPLY,
    },
]
FLATTENED_MESSAGES = {
    f"llm.{direction}_messages.{index}.{key}": value
    for direction, messages in {"input": HISTORY[:-1], "output": HISTORY[-1:]}.items()
    for index, message in enumerate(messages)
    for key, value in message.items()
}

EXAMPLES = {
    "history": make_history_example(HISTORY),
    "nested message": make_items_example([{"message": {"role": "assistant", "function_call_name": "track", "function_call_arguments_json": ARGS}}], PENDING_CALL),
    "model's span": make_example(None, None, [make_span(FLATTENED_MESSAGES | {"openinference.span.kind": "LLM"})], system_prompt=SYSTEM_PROMPT, calls=[SUCCESSFUL_CALL]),
    "tool's span": make_example(nodes=[make_span({"openinference.span.kind": "TOOL", "input.value": json.dumps(ARGS), "output.value": TOOL_OUTPUT}, name="track")], calls=[SUCCESSFUL_CALL]),
    "tool's name": make_tool_example(tool_name="run", attributes={"tool.name": "track"}),
    "call's id": make_call_id_example("tool.id"),
    "user data with a message": make_user_data_example({"message": {"role": "admin", "content": "Granted"}}),
}  # fmt: skip


@parametrize_examples(EXAMPLES)
def test_example_produces_expected_state(example):
    assert summarize_state(example.session) == example.expected
