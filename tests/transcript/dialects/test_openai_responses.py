"""OpenAI's Responses API and the Agents SDK."""

from support import make_assistant_message, make_user_message
from transcript.dialects.examples import (
    ARGS,
    DATA,
    FAILED_CALL,
    FAILED_ERROR,
    OPENAI_CALL,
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
    make_reply_example,
    make_tool_example,
    make_user_data_example,
    parametrize_examples,
    summarize_state,
)

REPLY_MESSAGE = make_assistant_message(
    [{"type": "output_text", "text": REPLY, "logprobs": [1], "parsed": {"a": 1}}],
    type="message",
    status="completed",
    phase="final_answer",
    providerData={"a": "b"},
    provider_data={"a": "b"},
)
RESPONSE = {"object": "response", "id": "r", "output": [REPLY_MESSAGE], "usage": {"input_tokens": 1}}
APPROVAL_REQUEST = {"type": "mcp_approval_request", "id": "r1", "name": "track", "arguments": ARGS}
APPROVAL_RESPONSE = {"type": "mcp_approval_response", "approval_request_id": "r1"}
# Call type, arguments key, output type, output key.
CALL_TYPES = [
    ("custom_tool_call", "input", "custom_tool_call_output", "output"),
    ("computer_call", "actions", "computer_call_output", "output"),
    ("local_shell_call", "action", "local_shell_call_output", "output"),
    ("shell_call", "action", "shell_call_output", "output"),
    ("apply_patch_call", "operation", "apply_patch_call_output", "output"),
    ("tool_search_call", "arguments", "tool_search_output", "tools"),
    ("program", "code", "program_output", "result"),
    ("function_call", "arguments", "function_call_result", "output"),
    ("clock_call", "arguments", "clock_call_output", "output"),
    ("video_metadata_call", "video_id", "video_metadata_call_output", "output"),
    ("video_read_call", "video_id", "video_read_call_output", "output"),
]
HOSTED_TOOLS = [
    ("web_search", "action", "results"),
    ("file_search", "queries", "results"),
    ("code_interpreter", "code", "outputs"),
    ("image_generation", "revised_prompt", "result"),
    ("mcp", "arguments", "output"),
    ("hosted_tool", "arguments", "output"),
]
ERROR_TEXT = "An error occurred while running the tool. Please try again."

EXAMPLES = {
    "history": make_history_example([{"role": "developer", "content": SYSTEM_PROMPT}, make_user_message([{"type": "input_text", "text": REQUEST}]), {"type": "reasoning", "id": "r", "summary": []},
        {"type": "function_call", "call_id": "c1", **OPENAI_CALL["function"]}, {"type": "function_call_output", "call_id": "c1", "output": TOOL_OUTPUT}, REPLY_MESSAGE]),
    "request": make_example({"input": REQUEST, "instructions": SYSTEM_PROMPT, "model": "m", "max_output_tokens": 1, "reasoning": {"a": 1}, "include": ["a"], "truncation": "auto"}, system_prompt=SYSTEM_PROMPT),
    **{call: make_items_example([{"type": call, "call_id": "c1", arguments_key: ARGS}, {"type": output, "callId": "c1", output_key: TOOL_OUTPUT}], (call.removesuffix("_call"), ARGS, TOOL_OUTPUT)) for call, arguments_key, output, output_key in CALL_TYPES},
    **{name: make_items_example([{"type": f"{name}_call", "id": "c1", "status": "completed", arguments_key: ARGS, output_key: TOOL_OUTPUT}], (name, ARGS, TOOL_OUTPUT)) for name, arguments_key, output_key in HOSTED_TOOLS},
    "failed hosted call": make_items_example([{"type": "mcp_call", "id": "c1", "name": "track", "arguments": ARGS, "error": TOOL_OUTPUT}], FAILED_CALL),
    "denied call": make_items_example([APPROVAL_REQUEST, APPROVAL_RESPONSE | {"approve": False, "reason": TOOL_OUTPUT}], FAILED_CALL),
    "approved call": make_items_example([APPROVAL_REQUEST, APPROVAL_RESPONSE | {"approve": True}, APPROVAL_REQUEST | {"type": "mcp_call", "id": "c1", "approval_request_id": "r1", "output": TOOL_OUTPUT}], SUCCESSFUL_CALL),
    **{tag: make_items_example([{"type": tag, "id": "i"}]) for tag in ("mcp_list_tools", "additional_tools", "item_reference", "compaction", "compaction_trigger")},
    **{tag: make_media_example({"type": tag, "image_url": URL}, f"[image: {URL}]") for tag in ("input_image", "computer_screenshot")},
    "file": make_media_example({"type": "input_file", "filename": "a.pdf"}, "[file: a.pdf]"),
    "response": make_example(outputs=RESPONSE | {"temperature": 1}),
    "stream": make_reply_example([{"type": "response.output_text.delta", "sequence_number": 0, "output_index": 0, "delta": "It"}, {"type": "response.completed", "sequence_number": 1, "response": RESPONSE}]),
    **{f"run with {key}": make_example(outputs={"input": REQUEST, "final_output": DATA, key: []}, answer=DATA) for key in ("raw_responses", "new_items")},
    "error text": make_tool_example(("track", ARGS, ERROR_TEXT, FAILED_ERROR), outputs=ERROR_TEXT),
    "user data with an item's tag": make_user_data_example([{"type": "reasoning", "score": 3}, {"type": "program", "code": "BSC"}, {"type": "compaction", "table": "orders"}]),
}  # fmt: skip


@parametrize_examples(EXAMPLES)
def test_example_produces_expected_state(example):
    assert summarize_state(example.session) == example.expected
