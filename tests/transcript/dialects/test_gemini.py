"""Gemini, its Interactions, and the ADK."""

import json

from support import make_user_message
from transcript.dialects.examples import (
    ARGS,
    FAILED_ERROR,
    REPLY,
    REQUEST,
    SUCCESSFUL_CALL,
    SYSTEM_PROMPT,
    TOOL_OUTPUT,
    URL,
    make_attributes_example,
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

HOSTED_TOOLS = (
    "google_search",
    "google_maps",
    "url_context",
    "code_execution",
    "file_search",
    "retrieval",
    "mcp_server_tool",
    "processing",
)
FUNCTION_CALL = {"id": "c1", "name": "track", "args": ARGS}


def make_content(role, *parts):
    return {"role": role, "parts": list(parts)}


REPLY_MESSAGE = make_content("model", {"text": "Hmm", "thought": True}, {"text": REPLY, "function_call": None})

EXAMPLES = {
    "history": make_history_example([make_content("system", {"text": SYSTEM_PROMPT}), make_content("user", {"text": REQUEST}), make_content("model", {"function_call": FUNCTION_CALL}),
        make_content("user", {"function_response": {"name": "track", "response": {"output": TOOL_OUTPUT}}}), REPLY_MESSAGE]),
    "failure": make_parts_example([{"functionCall": FUNCTION_CALL}, {"functionResponse": {"name": "track", "response": {"error": TOOL_OUTPUT}}}], ("track", ARGS, {"error": TOOL_OUTPUT}, FAILED_ERROR)),
    **{call: make_parts_example([{call: {"id": "c1", kind: "track", "args": ARGS}}, {result: {"id": "c1", "response": TOOL_OUTPUT}}], SUCCESSFUL_CALL)
       for call, result, kind in (("tool_call", "tool_response", "tool_type"), ("toolCall", "toolResponse", "toolType"))},
    **{code: make_parts_example([{code: {"code": "1/0"}}, {result: {"outcome": "OUTCOME_FAILED", "output": TOOL_OUTPUT}}], ("code_execution", "1/0", TOOL_OUTPUT, FAILED_ERROR))
       for code, result in (("executable_code", "code_execution_result"), ("executableCode", "codeExecutionResult"))},
    **{key: make_media_example({key: {"mime_type": "audio/wav", "data": "AA"}}, "[audio]") for key in ("inline_data", "inlineData")},
    **{key: make_media_example({key: {"mimeType": "application/pdf", "fileUri": URL}}, f"[file: {URL}]") for key in ("file_data", "fileData")},
    **{key: make_skipped_part_example({key: "AA"}) for key in ("thought_signature", "thoughtSignature")},
    "request without a role": make_example({"contents": [{"parts": [{"text": REQUEST}]}], "generationConfig": {"a": 1}, "generation_config": {"a": 1}, "safetySettings": [1], "safety_settings": [1]}),
    **{key: make_example({"contents": REQUEST, key: {"parts": [{"text": SYSTEM_PROMPT}]}}, system_prompt=SYSTEM_PROMPT) for key in ("system_instruction", "systemInstruction")},
    **{f"{key} in the config": make_example({"contents": REQUEST, "config": {key: SYSTEM_PROMPT}}, system_prompt=SYSTEM_PROMPT) for key in ("system_instruction", "systemInstruction")},
    "response": make_example(outputs={"candidates": [{"content": REPLY_MESSAGE}], "usage_metadata": {"prompt_token_count": 1}, "sdk_http_response": {"headers": {"server": "a b"}}}),
    "HTTP response": make_example(outputs={"content": REPLY_MESSAGE, "usage": {"promptTokenCount": 1}}),
    "Genkit's signed text": make_reply_example(make_content("model", {"text": REPLY, "metadata": {"thoughtSignature": "AA"}})),
    "stream": make_reply_example([*({"candidates": [{"content": make_content("model", {"text": text})}]} for text in (REPLY[:5], REPLY[5:])), {"candidates": [{"finishReason": "STOP"}]}]),
    **{f"events with {key}": make_example({"new_message": make_user_message(REQUEST), "user_id": "u", "session_id": "s", "run_config": {"a": 1}},
        [{"content": make_content("model", {"text": "It"}), "partial": True, key: "e"}, {"content": REPLY_MESSAGE, "author": "desk", key: "e"}])
       for key in ("invocation_id", "invocationId", "usage_metadata", "usageMetadata", "finish_reason")},
    "ADK's model span": make_attributes_example({"gcp.vertex.agent.llm_request": json.dumps({"contents": [make_user_message(REQUEST)]}), "gcp.vertex.agent.llm_response": json.dumps({"content": REPLY_MESSAGE})}),
    "ADK's tool span": make_tool_example(inputs=None, outputs=None, attributes={"gcp.vertex.agent.tool_call_args": json.dumps(ARGS), "gcp.vertex.agent.tool_response": TOOL_OUTPUT}),
    "interaction's steps": make_history_example([{"type": "system_input", "content": SYSTEM_PROMPT}, {"type": "user_input", "content": REQUEST}, {"type": "thought", "signature": "AA"},
        {"type": "function_call", "id": "c1", "name": "track", "arguments": ARGS}, {"type": "function_result", "call_id": "c1", "result": TOOL_OUTPUT}, {"type": "model_output", "content": REPLY}]),
    **{name: make_items_example([{"type": f"{name}_call", "id": "c1", "arguments": ARGS}, {"type": f"{name}_result", "call_id": "c1", "result": TOOL_OUTPUT}], (name, ARGS, TOOL_OUTPUT)) for name in HOSTED_TOOLS},
    "tool search": make_items_example([{"type": "tool_search_call", "id": "c1", "arguments": ARGS}, {"type": "tool_search_result", "call_id": "c1", "result": TOOL_OUTPUT}], ("tool_search", ARGS, TOOL_OUTPUT)),
    "interaction": make_example(outputs={"object": "interaction", "id": "i", "steps": [{"type": "model_output", "content": REPLY}]}),
    "interaction's outputs": make_example(outputs={"object": "interaction", "id": "i", "outputs": [{"type": "text", "text": REPLY}]}),
    "user data with candidates": make_user_data_example({"candidates": [{"content": "A CV"}]}),
    "user data with type thought": make_user_data_example({"type": "thought", "content": "Less is more"}),
}  # fmt: skip


@parametrize_examples(EXAMPLES)
def test_example_produces_expected_state(example):
    assert summarize_state(example.session) == example.expected
