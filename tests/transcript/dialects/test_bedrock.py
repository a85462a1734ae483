"""Bedrock's Converse API, and Strands."""

from support import make_assistant_message, make_system_message, make_user_message
from transcript.dialects.examples import (
    ARGS,
    DATA,
    FAILED_CALL,
    FAILED_ERROR,
    PENDING_CALL,
    REPLY,
    REQUEST,
    SYSTEM_PROMPT,
    TOOL_OUTPUT,
    make_example,
    make_history_example,
    make_media_example,
    make_parts_example,
    make_reply_example,
    make_request_example,
    make_skipped_part_example,
    make_tool_example,
    make_user_data_example,
    parametrize_examples,
    summarize_state,
)

TOOL_USE = {"toolUseId": "c1", "name": "track", "input": ARGS}
RESULT = {"toolUseId": "c1", "content": [{"text": TOOL_OUTPUT}]}
MESSAGE = make_assistant_message([{"text": REPLY}])
DOCUMENT = {"document": {"name": "Terms", "source": {"text": "No refunds"}}}

EXAMPLES = {
    "history": make_history_example([make_system_message([{"text": SYSTEM_PROMPT}]), make_user_message([{"text": REQUEST}]), make_assistant_message([{"toolUse": TOOL_USE}]), make_user_message([{"toolResult": RESULT}]), MESSAGE | {"metadata": {"a": 1}, "trackingId": "t", "tracking_id": "t"}]),
    "request": make_example({"modelId": "m", "messages": [make_user_message(REQUEST)], "inferenceConfig": {"a": 1}, "toolConfig": {"a": 1}, "additionalModelRequestFields": {"a": 1}}),
    "failure with JSON content": make_parts_example([{"toolUse": TOOL_USE}, {"toolResult": RESULT | {"status": "error", "content": [{"json": DATA}]}}], ("track", ARGS, DATA, FAILED_ERROR)),
    **{kind: make_media_example({kind: {"format": "x", "source": {"bytes": "AA"}}}, f"[{kind}]") for kind in ("image", "video", "audio", "document")},
    "text document": make_request_example([REQUEST, DOCUMENT], [REQUEST, DOCUMENT]),
    "guarded text": make_request_example([{"guardContent": {"text": {"text": REQUEST}}}], REQUEST),
    "cited passage": make_reply_example(make_assistant_message([{"citationsContent": {"content": [{"text": REPLY[:-1]}]}}, {"text": "."}])),
    **{key: make_skipped_part_example({key: {"text": "Hmm"}}) for key in ("reasoningContent", "cachePoint", "toolAddition", "toolRemoval")},
    "response": make_example(outputs={"output": {"message": MESSAGE}, "stopReason": "end_turn", "usage": {"inputTokens": 1}, "ResponseMetadata": {"RequestId": "r"}}),
    "stream": make_reply_example([{"messageStart": {"role": "assistant"}}, *({"contentBlockDelta": {"delta": {"text": text}}} for text in (REPLY[:5], REPLY[5:])),
        {"contentBlockStop": {}}, {"messageStop": {}}, {"metadata": {"usage": {}}}]),
    "streamed call": make_reply_example([{"contentBlockStart": {"contentBlockIndex": 0, "start": {"toolUse": {"toolUseId": "c1", "name": "track"}}}},
        {"contentBlockDelta": {"contentBlockIndex": 0, "delta": {"toolUse": {"input": '{"parcel": 12}'}}}}], answer=None, calls=[PENDING_CALL]),
    "Strands' result": make_example(outputs={"stop_reason": "end_turn", "message": MESSAGE, "metrics": {"cycles": 1}}),
    "Strands' result in TypeScript": make_example(outputs={"stopReason": "endTurn", "lastMessage": MESSAGE, "metrics": {"cycles": 1}}),
    "Strands' tool": make_tool_example(FAILED_CALL, inputs=TOOL_USE, outputs={"toolResult": RESULT | {"status": "error"}}),
    "Strands' structured output": make_reply_example(make_assistant_message([{"toolUse": TOOL_USE | {"name": "strands_structured_output", "input": DATA}}]), answer=DATA),
    "user data with a call's id": make_user_data_example({"toolUseId": "c9", "status": "queued"}),
}  # fmt: skip


@parametrize_examples(EXAMPLES)
def test_example_produces_expected_state(example):
    assert summarize_state(example.session) == example.expected
