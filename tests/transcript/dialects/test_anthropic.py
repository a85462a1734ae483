"""Anthropic's Messages API and the Claude Agent SDK."""

from support import make_assistant_message, make_system_message, make_user_message
from transcript.dialects.examples import (
    ARGS,
    DATA,
    FAILED_CALL,
    FAILED_ERROR,
    NO_RESULT_ERROR,
    PENDING_CALL,
    REPLY,
    REQUEST,
    SUCCESSFUL_CALL,
    SYSTEM_PROMPT,
    TOOL_OUTPUT,
    URL,
    make_example,
    make_history_example,
    make_media_example,
    make_parts_example,
    make_reply_example,
    make_request_example,
    make_skipped_part_example,
    make_user_data_example,
    parametrize_examples,
    summarize_state,
)

TOOL_USE = {"type": "tool_use", "id": "c1", "name": "track", "input": ARGS}
SERVER_TOOLS = (
    "web_search",
    "web_fetch",
    "code_execution",
    "bash_code_execution",
    "text_editor_code_execution",
    "tool_search",
    "advisor",
)
ERROR = {"type": "web_search_tool_result_error", "error_code": "unavailable"}
DOCUMENT = {"type": "document", "source": {"type": "text", "data": "The terms"}}
RESULT = {"type": "result", "subtype": "success", "num_turns": 2, "is_error": False, "result": REPLY}
REMINDER = "<system-reminder>Stay on task.</system-reminder>"

EXAMPLES = {
    "history": make_history_example([make_system_message([{"type": "text", "text": SYSTEM_PROMPT, "cache_control": {"type": "ephemeral"}}]), make_user_message(REQUEST), make_assistant_message([TOOL_USE]),
        make_user_message([{"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": TOOL_OUTPUT}]}]), make_assistant_message(REPLY, stop_reason="end_turn", stop_sequence="x", container={"id": "c"}, context_management={"a": 1})]),
    "request": make_example({"system": SYSTEM_PROMPT, "messages": [make_user_message(REQUEST)], "thinking": {"type": "adaptive"}, "stop_sequences": ["x"], "betas": ["b"], "anthropic_version": "1"}, system_prompt=SYSTEM_PROMPT),
    **{name: make_parts_example([TOOL_USE | {"type": "server_tool_use"}, {"type": f"{name}_tool_result", "tool_use_id": "c1", "content": TOOL_OUTPUT}], SUCCESSFUL_CALL) for name in SERVER_TOOLS},
    "server's error": make_parts_example([TOOL_USE, {"type": "web_search_tool_result", "tool_use_id": "c1", "content": ERROR}], ("track", ARGS, ERROR, FAILED_ERROR)),
    "MCP error": make_parts_example([TOOL_USE | {"type": "mcp_tool_use"}, {"type": "mcp_tool_result", "tool_use_id": "c1", "content": TOOL_OUTPUT, "is_error": True}], FAILED_CALL),
    **{f"incomplete {tag}": make_parts_example([{"type": f"incomplete_{tag}", "tool_use_id": "c1", "name": "track", "partial_json": '{"par'}], ("track", '{"par', None, NO_RESULT_ERROR))
       for tag in ("tool_use", "server_tool_use", "mcp_tool_use")},
    "block outside a list": make_parts_example(TOOL_USE, PENDING_CALL),
    "incomplete text": make_reply_example(make_assistant_message([{"type": "incomplete_text", "text": REPLY}])),
    **{tag: make_skipped_part_example({"type": tag, key: "Let me see."}) for tag, key in {"thinking": "thinking", "redacted_thinking": "data", "incomplete_thinking": "thinking",
       "compaction": "content", "fallback": "to", "mcp_tool_listing": "tools", "tool_addition": "tool", "tool_removal": "tool"}.items()},
    "cited passage": make_reply_example(make_assistant_message([{"type": "text", "text": "It left on Monday", "citations": [{"url": URL}]}, {"type": "text", "text": "."}])),
    "image": make_media_example({"type": "image", "source": {"type": "url", "url": URL}}, f"[image: {URL}]"),
    "PDF": make_media_example({"type": "document", "title": "Terms", "source": {"type": "base64", "data": "AA"}}, "[document: Terms]"),
    "upload": make_media_example({"type": "container_upload", "file_id": "f"}, "[file]"),
    "text document": make_request_example([REQUEST, DOCUMENT], [REQUEST, DOCUMENT]),
    "search result": make_request_example([REQUEST, {"type": "search_result", "title": "Terms"}], [REQUEST, {"type": "search_result", "title": "Terms"}]),
    "reminder": make_request_example([{"type": "text", "text": REMINDER}, REQUEST], REQUEST, left_out=["/inputs/0/content/0"]),
    "text between reminders": make_request_example([{"type": "text", "text": REMINDER + REQUEST + REMINDER}], REMINDER + REQUEST + REMINDER),
    "stream": make_reply_example([{"type": "message_start"}, {"type": "ping"}, {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "thinking_delta", "thinking": "Hmm"}},
        *({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}} for text in (REPLY[:5], REPLY[5:])),
        {"type": "content_block_stop"}, {"type": "message_delta"}, {"type": "message_stop"}]),
    "streamed call": make_reply_example([{"type": "content_block_start", "index": 1, "content_block": TOOL_USE | {"input": {}}},
        *({"type": "content_block_delta", "index": 1, "delta": {"type": "input_json_delta", "partial_json": text}} for text in ('{"parcel"', ": 12}"))], answer=None, calls=[PENDING_CALL]),
    "Agent SDK's messages": make_example([{"type": "user", "message": make_user_message(REQUEST)}], {"type": "assistant", "message": make_assistant_message(REPLY)}),
    "Agent SDK's result": make_example(outputs=RESULT),
    "Agent SDK's structured result": make_example(outputs=RESULT | {"structured_output": DATA}, answer=DATA),
    "Agent SDK's error": make_example(outputs=RESULT | {"is_error": True}, answer=None),
    "user data with a block's tag": make_user_data_example([{"type": "fallback", "carrier": "DHL"}, {"type": "thinking", "mood": "calm"}]),
}  # fmt: skip


@parametrize_examples(EXAMPLES)
def test_example_produces_expected_state(example):
    assert summarize_state(example.session) == example.expected
