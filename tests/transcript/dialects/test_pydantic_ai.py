"""Pydantic AI. `HISTORY` is serialized by the framework's own classes."""

import json

from pydantic_ai import messages as sdk
from transcript.dialects.examples import (
    ARGS,
    DATA,
    FAILED_CALL,
    REPLY,
    REQUEST,
    SUCCESSFUL_CALL,
    SYSTEM_PROMPT,
    TOOL_OUTPUT,
    URL,
    make_example,
    make_history_example,
    make_items_example,
    make_media_example,
    make_parts_example,
    make_reply_example,
    make_skipped_part_example,
    make_tool_example,
    make_user_data_example,
    parametrize_examples,
    summarize_state,
)

OBJECTS = [
    sdk.ModelRequest([sdk.UserPromptPart([REQUEST, sdk.CachePoint()])], instructions=SYSTEM_PROMPT),
    sdk.ModelResponse([sdk.ThinkingPart("Hmm"), sdk.ToolCallPart("track", ARGS, "c1")]),
    sdk.ModelRequest([sdk.ToolReturnPart("track", TOOL_OUTPUT, "c1")]),
    sdk.ModelResponse([sdk.TextPart(REPLY)]),
]
HISTORY = sdk.ModelMessagesTypeAdapter.dump_python(OBJECTS, mode="json")
CALL_PART = {"part_kind": "tool-call", "tool_name": "track", "args": ARGS, "tool_call_id": "c1"}
RESULT = {"part_kind": "tool-return", "tool_name": "track", "content": TOOL_OUTPUT, "tool_call_id": "c1"}


def make_request(*parts):
    return {"kind": "request", "parts": list(parts)}


EXAMPLES = {
    "history": make_history_example(HISTORY),
    "history without nulls": make_history_example(sdk.ModelMessagesTypeAdapter.dump_python(OBJECTS, mode="json", exclude_none=True)),
    **{tag: make_example([make_request({"part_kind": tag, "content": SYSTEM_PROMPT}, {"part_kind": "user-prompt", "content": [{"kind": "text-content", "content": REQUEST}]})], system_prompt=SYSTEM_PROMPT) for tag in ("system-prompt", "instruction")},
    "speech": make_example([make_request({"part_kind": "speech", "transcript": REQUEST})]),
    "retry": make_parts_example([CALL_PART, RESULT | {"part_kind": "retry-prompt"}], FAILED_CALL),
    "retry of the answer": make_items_example([make_request({"part_kind": "retry-prompt", "content": "Again"})]),
    "denied built-in tool": make_parts_example([CALL_PART | {"part_kind": "builtin-tool-call"}, RESULT | {"part_kind": "builtin-tool-return", "outcome": "denied"}], FAILED_CALL),
    **{tag: make_skipped_part_example({"part_kind": tag}) for tag in ("compaction", "tool-availability-delta")},
    **{kind: make_media_example({"kind": f"{kind}-url", "url": URL}, f"[{kind.replace('document', 'file')}: {URL}]") for kind in ("image", "audio", "video", "document")},
    **{tag: make_media_example({"kind": tag, "media_type": "image/png"}, "[image]") for tag in ("binary", "uploaded-file")},
    "file": make_media_example({"part_kind": "file", "content": {"kind": "binary", "media_type": "image/png"}}, "[image]"),
    "run": make_example(outputs={"output": REPLY, "_state": {"message_history": HISTORY}}, system_prompt=SYSTEM_PROMPT, calls=[SUCCESSFUL_CALL]),
    "run without its state": make_example(outputs={"output": DATA, "_new_message_index": 0}, answer=DATA),
    **{name: make_reply_example({"kind": "response", "parts": [CALL_PART | {"tool_name": name, "args": DATA}]}, answer=DATA) for name in ("final_result", "final_result_Delay")},
    "tool's span": make_tool_example(inputs=None, outputs=None, attributes={"tool_arguments": json.dumps(ARGS), "tool_response": TOOL_OUTPUT}),
    "user data with kind and parts": make_user_data_example({"kind": "response", "parts": ["bolt", "nut"]}),
    "user data with kind binary": make_user_data_example([{"kind": "binary", "name": "ls"}]),
}  # fmt: skip


@parametrize_examples(EXAMPLES)
def test_example_produces_expected_state(example):
    assert summarize_state(example.session) == example.expected
