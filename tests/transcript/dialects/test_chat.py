"""The message format that most providers share, and its containers."""

from support import make_assistant_message, make_system_message, make_user_message
from transcript.dialects.examples import (
    FAILED_CALL,
    OPENAI_CALL,
    REPLY,
    REQUEST,
    SUCCESSFUL_CALL,
    SYSTEM_PROMPT,
    TOOL_OUTPUT,
    make_example,
    make_history_example,
    make_items_example,
    make_request_example,
    make_user_data_example,
    parametrize_examples,
    summarize_state,
)

EXAMPLES = {
    "history": make_history_example([make_system_message(SYSTEM_PROMPT), make_user_message(REQUEST), make_assistant_message(None, tool_calls=[OPENAI_CALL]), {"role": "tool", "tool_call_id": "c1", "content": TOOL_OUTPUT}, make_assistant_message(REPLY)]),
    "text parts": make_request_example([{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}], "One.\nTwo."),
    "uppercase role with a text field": make_example([{"role": "USER", "text": REQUEST}]),
    "ignored fields": make_example(outputs=make_assistant_message(REPLY, type="message", id="m", name="a", index=0, model="m", usage={}, timestamp="2026-01-05 09:00")),
    "prompt with settings": make_example({"prompt": REQUEST, "model": "m", "tools": [1], "stream": True, "temperature": 1, "top_p": 1, "top_k": 1, "max_tokens": 9, "stop": "x", "seed": 1}),
    "unrecognised part": make_request_example([REQUEST, {"type": "poll"}], [REQUEST, {"type": "poll"}], unrecognised=["/inputs/0/content/1"]),
    "free text in an extra field": make_example([make_user_message(REQUEST) | {"note": "Call me back", "channel": "web"}], request=[REQUEST, {"note": "Call me back"}], left_out=["/inputs/0/channel"]),
    "free text in an ignored field": make_example([make_user_message(REQUEST) | {"metadata": {"note": "Call me back"}}], left_out=["/inputs/0/metadata/note"]),
    **{f"failure in {flag}": make_items_example([make_assistant_message(None, tool_calls=[OPENAI_CALL]), {"role": "tool", "content": TOOL_OUTPUT, flag: value}], FAILED_CALL)
       for flag, value in {"status": "error", "tool_call_error": True, "is_error": True, "isError": True}.items()},
    "extra fields of a result": make_items_example([make_assistant_message(None, tool_calls=[OPENAI_CALL]), {"role": "tool", "content": TOOL_OUTPUT, "details": "x"}], SUCCESSFUL_CALL, left_out=["/outputs/2/details"]),
    "user data with a text part's tag": make_user_data_example([{"type": "text", "content": "Hello", "id": 7}, {"type": "quote", "content": "Bye"}]),
    "history under a custom key": make_example(outputs={"answer": REPLY, "history": [make_user_message(REQUEST), make_assistant_message(REPLY)]}, nodes=[{"inputs": [make_user_message(REQUEST)], "outputs": make_assistant_message(REPLY)}]),
}  # fmt: skip


@parametrize_examples(EXAMPLES)
def test_example_produces_expected_state(example):
    assert summarize_state(example.session) == example.expected
