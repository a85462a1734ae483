"""OpenAI's Chat Completions, and compatible servers."""

from support import make_assistant_message, make_user_message
from transcript.dialects.examples import (
    NO_RESULT_ERROR,
    OPENAI_CALL,
    PENDING_CALL,
    REPLY,
    REQUEST,
    SYSTEM_PROMPT,
    TOOL_OUTPUT,
    make_example,
    make_history_example,
    make_items_example,
    make_media_example,
    make_parts_example,
    make_reply_example,
    make_user_data_example,
    parametrize_examples,
    summarize_state,
)


def make_chunk(index=0, **delta):
    return {"object": "chat.completion.chunk", "choices": [{"index": index, "delta": delta}]}


EXAMPLES = {
    "history with functions": make_history_example([{"role": "developer", "content": SYSTEM_PROMPT}, make_user_message(REQUEST), make_assistant_message(None, function_call=OPENAI_CALL["function"]),
        {"role": "function", "name": "track", "content": TOOL_OUTPUT}, make_assistant_message(REPLY, refusal=None, annotations=[{"type": "url_citation"}], prefix=False, finish_reason="stop")]),
    "request": make_example({"messages": [make_user_message(REQUEST)], **dict.fromkeys(("max_completion_tokens", "tool_choice", "parallel_tool_calls", "response_format", "stream_options", "n",
        "frequency_penalty", "presence_penalty", "logprobs", "reasoning_effort", "store", "extra_headers"), 1)}),
    "custom tool": make_items_example([make_assistant_message(None, tool_calls=[{"id": "c1", "custom": {"name": "track", "input": "12"}}])], ("track", "12", None, NO_RESULT_ERROR)),
    "call as a content part": make_parts_example([OPENAI_CALL], PENDING_CALL),
    "refusal": make_reply_example(make_assistant_message(None, refusal=REPLY)),
    "refusal as a part": make_reply_example(make_assistant_message([{"type": "refusal", "refusal": REPLY}])),
    "audio reply": make_reply_example(make_assistant_message(None, audio={"id": "a", "transcript": REPLY})),
    **{key: make_example(outputs=make_assistant_message(REPLY, **{key: "Hmm"})) for key in ("reasoning", "reasoning_content", "reasoning_details", "thinking")},
    "image": make_media_example({"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}, "[image]"),
    "audio input": make_media_example({"type": "input_audio", "input_audio": {"data": "AA"}}, "[audio]"),
    "file": make_media_example({"type": "file", "file": {"filename": "a.pdf", "file_data": "AA"}}, "[file: a.pdf]"),
    "completion": make_example(outputs={"choices": [{"message": make_assistant_message(REPLY)}, {"message": make_assistant_message("Or not.")}], "usage": {"prompt_tokens": 1}, "system_fingerprint": "f"}),
    "completion of text": make_example(outputs={"choices": [{"text": REPLY, "finish_reason": "stop"}]}),
    "choices without a completion": make_reply_example([{"index": 0, "message": make_assistant_message(REPLY)}, {"index": 1, "message": make_assistant_message("Or not.")}]),
    "stream": make_reply_example([{"object": "", "choices": [], "prompt_filter_results": []}, make_chunk(content=REPLY[:5]), make_chunk(1, content="Or"), make_chunk(content=REPLY[5:]), make_chunk() | {"choices": []}]),
    **{f"streamed call {variant}": make_reply_example([make_chunk(tool_calls=[{"index": 0, "id": "c1", "function": {"name": "track", "arguments": '{"parcel"'}}]),
        make_chunk(tool_calls=[{"index": 0, "id": name and "c1", "function": {"name": name, "arguments": ": 12}"}}])], answer=None, calls=[PENDING_CALL])
       for variant, name in {"named once": None, "named in each chunk": "track"}.items()},
    "Ollama's stream": make_reply_example([{"model": "m", "done": done, "message": make_assistant_message(text)} for done, text in ((False, REPLY[:5]), (True, REPLY[5:]))]),
    "user data with choices": make_user_data_example({"choices": [{"text": "Paris"}, {"text": "Rome"}]}),
}  # fmt: skip


@parametrize_examples(EXAMPLES)
def test_example_produces_expected_state(example):
    assert summarize_state(example.session) == example.expected
