"""LangChain and LangGraph."""

from transcript.dialects.examples import (
    ARGS,
    DATA,
    FAILED_CALL,
    FAILED_ERROR,
    OPENAI_CALL,
    PENDING_CALL,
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

CALL_PART = {"id": "c1", "name": "track", "args": ARGS, "type": "tool_call"}
MESSAGES = [
    ("System", {"content": SYSTEM_PROMPT}),
    ("Human", {"content": REQUEST}),
    ("AI", {"content": "", "tool_calls": [CALL_PART]}),
    ("Tool", {"content": TOOL_OUTPUT, "tool_call_id": "c1"}),
    ("AI", {"content": REPLY, "response_metadata": {"a": "b"}, "usage_metadata": {"a": 1}, "example": False}),
]
HISTORY = [{"type": name.lower(), **fields} for name, fields in MESSAGES]
ANSWER = {"type": "ai", "content": REPLY}
ERROR_TEXT = "Error: ValueError('no')\n Please fix your mistakes."


def make_constructor(name, **kwargs):
    return {"lc": 1, "type": "constructor", "id": ["langchain", "schema", "messages", name], "kwargs": kwargs}


EXAMPLES = {
    "history": make_history_example(HISTORY),
    "history of constructors": make_history_example([make_constructor(f"{name}Message", **fields) for name, fields in MESSAGES]),
    "history from messages_to_dict": make_history_example([{"type": name.lower(), "data": fields} for name, fields in MESSAGES]),
    **{f"history of each {kind}": make_history_example([{"type": name + kind, **fields} for name, fields in MESSAGES]) for kind in ("Message", "MessageChunk")},
    **{tag: make_items_example([{"type": "ai", "content": "", "additional_kwargs": {"function_call": OPENAI_CALL["function"]}}, {"type": tag, "name": "track", "content": TOOL_OUTPUT}], SUCCESSFUL_CALL)
       for tag in ("function", "FunctionMessage", "FunctionMessageChunk")},
    "message with a role": make_example([make_constructor("ChatMessage", role="human", content=REQUEST)]),
    "role and content tuples": make_example([["system", SYSTEM_PROMPT], ["human", REQUEST]], system_prompt=SYSTEM_PROMPT),
    "provider's calls": make_items_example([{"type": "ai", "content": "", "additional_kwargs": {"tool_calls": [OPENAI_CALL]}}], PENDING_CALL),
    "call in three fields": make_items_example([{"type": "ai", "content": [{"type": "tool_use", "id": "c1", "name": "track", "input": ARGS}], "tool_calls": [CALL_PART], "additional_kwargs": {"tool_calls": [OPENAI_CALL]}}], PENDING_CALL),
    "invalid call": make_items_example([{"type": "ai", "content": "", "invalid_tool_calls": [CALL_PART | {"error": TOOL_OUTPUT}]}], FAILED_CALL),
    "invalid block": make_parts_example([CALL_PART | {"type": "invalid_tool_call", "error": TOOL_OUTPUT}], FAILED_CALL),
    **{tag: make_parts_example([CALL_PART | {"type": tag}, {"type": "server_tool_result", "tool_call_id": "c1", "status": "error", "output": TOOL_OUTPUT}], FAILED_CALL)
       for tag in ("tool_call", "tool_call_chunk", "server_tool_call", "server_tool_call_chunk")},
    **{kind: make_media_example({"type": kind, "mime_type": "a/b", "base64": "AA", "extras": {"a": 1}}, f"[{kind}]") for kind in ("image", "video", "audio", "file", "document")},
    "text file": make_media_example({"type": "text-plain", "url": URL}, f"[file: {URL}]"),
    "provider's block": make_skipped_part_example({"type": "non_standard", "value": {"type": "redacted_thinking", "data": "AA"}}),
    "stream": make_example(outputs=[[{"type": "AIMessageChunk", "content": text, "chunk_position": "last"}, {"langgraph_node": "a"}] for text in (REPLY[:5], REPLY[5:])]),
    "streamed call": make_reply_example([{"type": "AIMessageChunk", "content": [{"type": "input_json_delta", "partial_json": "", "index": 0}], "tool_calls": [CALL_PART | {"args": {}}], "tool_call_chunks": [{"index": 0, **chunk}]}
        for chunk in ({"id": "c1", "name": "track", "args": '{"parcel"'}, {"args": ": 12}"})], answer=None, calls=[PENDING_CALL]),
    "generations": make_reply_example({"generations": [[{"text": "x", "message": ANSWER}]], "type": "LLMResult"}),
    "generation of text": make_reply_example({"generations": [{"text": REPLY, "type": "Generation"}]}),
    "executor's steps": make_example(outputs={"input": REQUEST, "output": REPLY, "intermediate_steps": [[{"tool": "track", "tool_input": ARGS}, TOOL_OUTPUT]]}, calls=[SUCCESSFUL_CALL]),
    "executor's history": make_example(outputs={"input": REQUEST, "output": REPLY, "chat_history": []}),
    "graph's state": make_history_example({"messages": HISTORY, "remaining_steps": 3, "is_last_step": False, "thread_id": "t", "_privateState": {"a": 1}, "__interrupt__": [1]}),
    "stream of states": make_history_example([{"messages": HISTORY[:2]}, {"messages": HISTORY[:4]}, {"messages": HISTORY}]),
    "tool's message": make_tool_example(FAILED_CALL, inputs=CALL_PART, outputs=HISTORY[3] | {"status": "error", "artifact": DATA}, left_out=["/outputs/artifact"]),
    "tool's constructor": make_tool_example(outputs=make_constructor("ToolMessage", content=[{"type": "text", "text": TOOL_OUTPUT, "id": "lc_1"}], tool_call_id="c1")),
    "tool's message in a dict": make_tool_example(outputs={"type": "tool", "data": HISTORY[3]}),
    "error text": make_tool_example(("track", ARGS, ERROR_TEXT, FAILED_ERROR), outputs=ERROR_TEXT),
    "user data with type file": make_user_data_example([{"type": "file", "file_id": "f", "owner": "Ann"}]),
    "user data with generations": make_user_data_example({"generations": [{"text": "The first"}]}),
}  # fmt: skip


@parametrize_examples(EXAMPLES)
def test_example_produces_expected_state(example):
    assert summarize_state(example.session) == example.expected
