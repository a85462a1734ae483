"""Kitaru's adapters."""

from support import make_system_message, make_user_message
from transcript.dialects.examples import (
    ARGS,
    DATA,
    REPLY,
    REQUEST,
    SYSTEM_PROMPT,
    TOOL_OUTPUT,
    make_example,
    make_span,
    make_tool_example,
    make_user_data_example,
    parametrize_examples,
    summarize_state,
)

SUMMARY = {"text": REPLY, "finish_reason": "stop", "step_count": 1}
TRUNCATED_TEXT = "a " * 2048

EXAMPLES = {
    "TypeScript summary": make_example(outputs=SUMMARY),
    "summary with an object": make_example(outputs=SUMMARY | {"text": "", "object": DATA}, answer=DATA),
    "summary with empty text": make_example(outputs=SUMMARY | {"text": ""}, answer=None),
    "Mastra's memory": make_example({"mastra_conversation_context": {"messages": [make_system_message(SYSTEM_PROMPT), make_user_message(REQUEST)]}, "supplied_messages": REQUEST}, system_prompt=SYSTEM_PROMPT),
    "Mastra's memory, incomplete": make_example({"mastra_conversation_context": {"complete": False}, "supplied_messages": REQUEST}, gaps=["/inputs"]),
    "Mastra's supplied messages": make_example({"mastra_conversation_context": {"complete": True}, "supplied_messages": [make_user_message(REQUEST)]}),
    **{name: make_tool_example(outputs={"schema": f"kitaru.{name}.tool_result.v1", "replayable": True, "payload": TOOL_OUTPUT}) for name in ("langgraph", "claude_agent_sdk")},
    **{f"marker {key}": make_example(nodes=[{"tool_name": "track", "inputs": ARGS, "outputs": {key: "max_depth"}}], calls=[("track", ARGS, "[not recorded]")], gaps=[""])
       for key in ("__kitaru_capture__", "_kitaru_unsupported_type", "kitaru_recording", "truncated", "unsupported_type")},
    **{f"text truncated with {name}": make_example(nodes=[{"tool_name": "track", "inputs": ARGS, "outputs": truncated}], calls=[("track", ARGS, f"{TRUNCATED_TEXT} [the rest was not recorded]")], gaps=[""])
       for name, truncated in {"suffix": f"{TRUNCATED_TEXT}[truncated]", **{key: {"value": TRUNCATED_TEXT, key: True} for key in ("_kitaru_truncated", "truncated_items", "truncated")}}.items()},
    **{key: make_example(session_fields={"metadata": {key: 1}}, gaps=["/metadata"])
       for key in ("dropped_nodes", "dropped_bytes", "recording_truncated", "recording_incomplete", "omitted_new_items", "omitted_raw_responses")},
    "nothing dropped": make_example(session_fields={"metadata": {"dropped_nodes": 0, "omitted_new_items": 0}}),
    "system prompt in the input": make_example({"system_prompt": SYSTEM_PROMPT, "items": [make_user_message(REQUEST)]}, system_prompt=SYSTEM_PROMPT),
    "system prompt in a span": make_example(nodes=[make_span({"options": {"system_prompt": SYSTEM_PROMPT}})], system_prompt=SYSTEM_PROMPT),
    "voice spans": make_example(None, None, [make_span({"role": "user"}, inputs=REQUEST), make_span({"role": "agent"}, outputs="One moment."), make_span({"role": "agent"}, outputs=REPLY)], conversation=[REQUEST, "One moment.", REPLY]),
    "user data with a truncated flag": make_user_data_example({"truncated": True, "value": "A short page"}),
}  # fmt: skip


@parametrize_examples(EXAMPLES)
def test_example_produces_expected_state(example):
    assert summarize_state(example.session) == example.expected
