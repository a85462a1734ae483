"""AutoGen."""

from transcript.dialects.examples import (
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
    make_items_example,
    make_reply_example,
    make_tool_example,
    make_user_data_example,
    parametrize_examples,
    summarize_state,
)

TASK = {"type": "TextMessage", "source": "user", "content": REQUEST}
CALLS = [{"id": "c1", "name": "track", "arguments": '{"parcel": 12}'}]
RESULT = {"call_id": "c1", "name": "track", "content": TOOL_OUTPUT, "is_error": False}


def make_message(tag, content, **fields):
    return {"type": tag, "source": "desk", "content": content, **fields}


EXAMPLES = {
    "model's history": make_history_example([{"type": "SystemMessage", "content": SYSTEM_PROMPT}, make_message("UserMessage", REQUEST), make_message("AssistantMessage", CALLS),
        {"type": "FunctionExecutionResultMessage", "content": [RESULT]}, make_message("AssistantMessage", REPLY)]),
    "task's result": make_example(outputs={"stop_reason": "Done", "messages": [TASK, make_message("ToolCallRequestEvent", CALLS),
        make_message("ToolCallExecutionEvent", [RESULT | {"is_error": True}]), make_message("ToolCallSummaryMessage", TOOL_OUTPUT)]}, calls=[FAILED_CALL], answer=TOOL_OUTPUT),
    **{tag: make_example(outputs=[TASK, make_message(tag, REPLY)]) for tag in ("MultiModalMessage", "StopMessage", "HandoffMessage", "CodeGenerationEvent")},
    **{tag: make_example(outputs=[TASK, make_message("TextMessage", REPLY), make_message(tag, "Hmm")])
       for tag in ("ThoughtEvent", "MemoryQueryEvent", "UserInputRequestedEvent", "SelectSpeakerEvent", "SelectorEvent", "ModelClientStreamingChunkEvent")},
    "structured message": make_example(outputs=[TASK, make_message("StructuredMessage[Delay]", DATA, models_usage=None)], answer=DATA),
    "failed code execution": make_items_example([{"type": "CodeExecutionEvent", "result": {"exit_code": 1, "output": TOOL_OUTPUT}}], ("code_execution", None, TOOL_OUTPUT, FAILED_ERROR)),
    "model's result": make_reply_example({"finish_reason": "function_calls", "cached": False, "content": CALLS}, answer=None, calls=[PENDING_CALL]),
    "agent's response": make_example(outputs={"chat_message": make_message("TextMessage", REPLY), "inner_messages": []}),
    "tool's result": make_tool_example(FAILED_CALL, outputs=RESULT | {"is_error": True}),
    "user data with a source": make_user_data_example({"source": "user", "content": "A review"}),
}  # fmt: skip


@parametrize_examples(EXAMPLES)
def test_example_produces_expected_state(example):
    assert summarize_state(example.session) == example.expected
