"""The pi agent toolkit."""

from support import make_assistant_message, make_system_message, make_user_message
from transcript.dialects.examples import (
    ARGS,
    REPLY,
    REQUEST,
    SYSTEM_PROMPT,
    TOOL_OUTPUT,
    make_history_example,
    parametrize_examples,
    summarize_state,
)

EXAMPLES = {
    "history": make_history_example([make_system_message(SYSTEM_PROMPT), make_user_message(REQUEST), make_assistant_message([{"type": "toolCall", "id": "c1", "name": "track", "arguments": ARGS}]),
        {"role": "toolResult", "toolCallId": "c1", "toolName": "track", "content": [{"type": "text", "text": TOOL_OUTPUT}], "isError": False},
        make_assistant_message([{"type": "text", "text": REPLY, "textSignature": "s"}], api="a", provider="p", stopReason="stop", responseId="r")]),
}  # fmt: skip


@parametrize_examples(EXAMPLES)
def test_example_produces_expected_state(example):
    assert summarize_state(example.session) == example.expected
