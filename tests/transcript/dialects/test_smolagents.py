"""smolagents."""

from support import make_assistant_message, make_system_message, make_user_message
from transcript.dialects.examples import (
    ARGS,
    OPENAI_CALL,
    REPLY,
    REQUEST,
    SUCCESSFUL_CALL,
    SYSTEM_PROMPT,
    TOOL_OUTPUT,
    make_example,
    make_history_example,
    make_reply_example,
    make_tool_example,
    make_user_data_example,
    parametrize_examples,
    summarize_state,
)

EXAMPLES = {
    "history": make_history_example([make_system_message(SYSTEM_PROMPT), make_user_message(REQUEST), {"role": "tool-call", "content": f"Calling tools:\n{[OPENAI_CALL]!r}"},
        {"role": "tool-response", "content": f"Observation:\n{TOOL_OUTPUT}"}, make_assistant_message(REPLY, raw={"id": "r"}, token_usage={"a": "b"})]),
    "tool's text": make_tool_example(outputs={"_value": TOOL_OUTPUT}),
    "agent's text": make_example(outputs={"_value": REPLY}),
    **{state: make_example(outputs={"output": REPLY, "state": state, "timing": {"duration": 1}}) for state in ("success", "max_steps_error")},
    "final_answer tool": make_reply_example(make_assistant_message(None, tool_calls=[{"name": "final_answer", "arguments": {"answer": REPLY}}])),
    "tools named by their class": make_example(nodes=[{"outputs": make_assistant_message(None, tool_calls=[OPENAI_CALL])}, {"tool_name": "SimpleTool.__call__", "inputs": ARGS, "outputs": TOOL_OUTPUT},
        {"tool_name": "FinalAnswerTool.__call__", "inputs": {"answer": REPLY}, "outputs": REPLY}], calls=[SUCCESSFUL_CALL]),
    "user data with state": make_user_data_example({"state": "success", "output": "Built"}),
}  # fmt: skip


@parametrize_examples(EXAMPLES)
def test_example_produces_expected_state(example):
    assert summarize_state(example.session) == example.expected
