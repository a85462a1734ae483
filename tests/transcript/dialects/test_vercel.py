"""Vercel's AI SDK, and Mastra."""

import json

from support import make_assistant_message, make_system_message, make_user_message
from transcript.dialects.examples import (
    ARGS,
    DATA,
    FAILED_CALL,
    OPENAI_CALL,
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

CALL_PART = {"type": "tool-call", "toolCallId": "c1", "toolName": "track", "input": ARGS}
RESULT = {"type": "tool-result", "toolCallId": "c1", "toolName": "track", "output": TOOL_OUTPUT}
INVOCATION = {"toolCallId": "c1", "toolName": "track", "args": ARGS, "result": TOOL_OUTPUT, "state": "result"}
UI_PART = {"type": "tool-track", "toolCallId": "c1", "input": ARGS}
IGNORED_FIELDS = dict.fromkeys(
    (
        "providerMetadata",
        "providerOptions",
        "experimental_providerMetadata",
        "state",
        "createdAt",
        "finishReason",
        "threadId",
        "resourceId",
    ),
    "a",
)
FINAL_STEP = {"text": REPLY, "finishReason": "stop"}

EXAMPLES = {
    "history": make_history_example([make_system_message(SYSTEM_PROMPT), make_user_message([{"type": "text", "text": REQUEST}]) | IGNORED_FIELDS, make_assistant_message([CALL_PART]), {"role": "tool", "content": [RESULT]}, make_assistant_message(REPLY)]),
    "request": make_example({"prompt": REQUEST, **dict.fromkeys(("maxTokens", "maxOutputTokens", "maxRetries", "maxSteps", "toolChoice", "stopWhen", "providerOptions", "topP",
        "schema", "output", "mode", "abortSignal", "experimental_telemetry"), 1)}),
    **{f"output in {tag}": make_tool_example(outputs={"type": tag, "value": TOOL_OUTPUT}) for tag in ("text", "json", "content")},
    **{tag: make_tool_example(FAILED_CALL, outputs={"type": tag, key: TOOL_OUTPUT}) for tag, key in {"error-text": "value", "error-json": "value", "execution-denied": "reason"}.items()},
    "error": make_parts_example([CALL_PART, {"type": "tool-error", "toolCallId": "c1", "error": TOOL_OUTPUT}], FAILED_CALL),
    "invocation": make_parts_example([{"type": "tool-invocation", "toolInvocation": INVOCATION}], SUCCESSFUL_CALL),
    "message's invocations": make_items_example([make_assistant_message("", toolInvocations=[INVOCATION])], SUCCESSFUL_CALL),
    "Mastra's payloads": make_items_example([make_assistant_message("", toolCalls=[{"payload": CALL_PART}], toolResults=[{"payload": RESULT}])], SUCCESSFUL_CALL),
    "Mistral's calls": make_items_example([make_assistant_message("", toolCalls=[OPENAI_CALL])], PENDING_CALL),
    "calls without a role": make_items_example([CALL_PART, RESULT], SUCCESSFUL_CALL),
    "UI part": make_parts_example([UI_PART | {"state": "output-available", "output": TOOL_OUTPUT}], SUCCESSFUL_CALL),
    "failed UI part": make_parts_example([UI_PART | {"state": "output-error", "errorText": TOOL_OUTPUT}], FAILED_CALL),
    "denied UI part": make_parts_example([UI_PART | {"state": "approval-responded", "approval": {"approved": False, "reason": TOOL_OUTPUT}}], FAILED_CALL),
    "pending UI part": make_parts_example([UI_PART | {"state": "input-available"}], PENDING_CALL),
    **{tag: make_media_example({"type": tag, "mediaType": "image/png"}, "[image]") for tag in ("image", "file", "media", "image-data", "image-file-id", "file-data", "file-url", "file-id")},
    **{tag: make_skipped_part_example({"type": tag, "id": "s"}) for tag in ("step-start", "source", "source-url", "source-document", "redacted-reasoning", "tool-approval-request", "tool-approval-response")},
    "Mastra's content": make_request_example({"format": 2, "parts": [{"type": "text", "text": REQUEST}], "content": REQUEST}, REQUEST),
    "stream": make_reply_example([*({"type": tag} for tag in ("start", "start-step", "reasoning-start", "reasoning-end", "tool-input-start", "tool-input-delta", "tool-input-end", "text-start")),
        {"type": "reasoning-delta", "text": "Hmm"}, {"type": "text-delta", "text": REPLY[:5]}, {"type": "text-delta", "delta": REPLY[5:]}, {"type": "text-end"}, {"type": "finish-step"}, {"type": "finish"}]),
    "result": make_example(outputs=FINAL_STEP | {"usage": {"promptTokens": 1}, "toolCalls": [INVOCATION]}, calls=[SUCCESSFUL_CALL]),
    "result with only text and calls": make_example(outputs={"text": REPLY, "toolCalls": []}),
    "result with only steps": make_example(outputs={"steps": [{"finishReason": "tool-calls", "content": [CALL_PART, RESULT]}, FINAL_STEP]}, calls=[SUCCESSFUL_CALL]),
    "structured result": make_example(outputs={"object": DATA, "finishReason": "stop"}, answer=DATA),
    "free text in a result field": make_example(outputs=FINAL_STEP | {"warnings": ["Ask a doctor"]}, left_out=["/outputs/warnings/0"]),
    "model's span": make_example(None, nodes=[{"attributes": {"ai.prompt.messages": json.dumps([make_user_message(REQUEST)]), "instructions": SYSTEM_PROMPT}}], system_prompt=SYSTEM_PROMPT),
    "tool's span": make_tool_example(tool_name="run", attributes={"ai.toolCall.name": "track"}),
    "tool's span without a name": make_example(nodes=[{"outputs": make_assistant_message([CALL_PART])}, {"tool_name": "ai.toolCall", "inputs": ARGS, "outputs": TOOL_OUTPUT}], calls=[SUCCESSFUL_CALL]),
    "call's id": make_call_id_example("ai.toolCall.id"),
    "user data with steps": make_user_data_example({"text": "Soup", "steps": [{"text": "Boil"}], "warnings": ["It is hot"]}),
    "user data with a part's tag": make_user_data_example([{"type": "source", "title": "A book"}, {"type": "file", "mimeType": "a/b", "size": 3}]),
    "user data with stream tags": make_user_data_example([{"type": "start", "at": 1}, {"type": "finish", "at": 9}]),
}  # fmt: skip


@parametrize_examples(EXAMPLES)
def test_example_produces_expected_state(example):
    assert summarize_state(example.session) == example.expected
