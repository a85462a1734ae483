"""LlamaIndex."""

from transcript.dialects.examples import (
    ARGS,
    DATA,
    FAILED_CALL,
    REPLY,
    REQUEST,
    SYSTEM_PROMPT,
    TOOL_OUTPUT,
    URL,
    make_example,
    make_history_example,
    make_media_example,
    make_reply_example,
    make_tool_example,
    make_user_data_example,
    parametrize_examples,
    summarize_state,
)


def make_message(role, *blocks, **fields):
    return {"role": role, "blocks": list(blocks), **fields}


def make_text_block(text):
    return {"block_type": "text", "text": text}


REPLY_MESSAGE = make_message(
    "chatbot", {"block_type": "thinking", "content": "Hmm"}, {"block_type": "cache"}, make_text_block(REPLY)
)
OUTPUT = {
    "tool_name": "track",
    "raw_input": {"kwargs": {"q": "the parcel"}},
    "raw_output": TOOL_OUTPUT,
    "blocks": [make_text_block(TOOL_OUTPUT)],
}

EXAMPLES = {
    "history": make_history_example([make_message("system", make_text_block(SYSTEM_PROMPT)), make_message("user", make_text_block(REQUEST)),
        make_message("assistant", {"block_type": "tool_call", "tool_call_id": "c1", "tool_name": "track", "tool_kwargs": ARGS}),
        make_message("tool", make_text_block(TOOL_OUTPUT), additional_kwargs={"tool_call_id": "c1"}), REPLY_MESSAGE]),
    **{kind: make_media_example({"block_type": kind, "url": URL}, f"[{kind}: {URL}]") for kind in ("image", "audio", "video", "document")},
    "citation": make_reply_example(make_message("assistant", {"block_type": "citation", "cited_content": make_text_block(REPLY)})),
    "response": make_example(outputs={"message": REPLY_MESSAGE, "raw": {"id": "r"}}),
    "agent's output": make_example(outputs={"result": {"response": REPLY_MESSAGE, "current_agent_name": "Desk", "tool_calls": []}}),
    "structured output": make_example(outputs={"response": None, "structured_response": DATA, "current_agent_name": "Desk"}, answer=DATA),
    "tool's output": make_tool_example(FAILED_CALL, tool_name="FunctionTool.acall", outputs=OUTPUT | {"is_error": True}),
    "tool's output as text": make_tool_example(outputs=OUTPUT | {"blocks": None, "content": TOOL_OUTPUT}),
    "tool's output without its input": make_tool_example(outputs=OUTPUT | {"raw_input": None}),
    "raw output hidden from the model": make_tool_example(outputs=OUTPUT | {"raw_output": {"source": "The log book"}}, left_out=["/outputs/raw_output"]),
    "user data with block_type": make_user_data_example([{"block_type": "text", "value": "Hello"}]),
}  # fmt: skip


@parametrize_examples(EXAMPLES)
def test_example_produces_expected_state(example):
    assert summarize_state(example.session) == example.expected
