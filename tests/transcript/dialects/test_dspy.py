"""DSPy."""

from transcript.dialects.examples import (
    ARGS,
    DATA,
    FAILED_CALL,
    FAILED_ERROR,
    REPLY,
    SUCCESSFUL_CALL,
    TOOL_OUTPUT,
    make_example,
    make_parts_example,
    make_tool_example,
    make_user_data_example,
    parametrize_examples,
    summarize_state,
)

STEP = {
    "tool_name_0": "track",
    "tool_args_0": ARGS,
    "observation_0": TOOL_OUTPUT,
    "tool_name_1": "finish",
    "tool_args_1": {},
    "observation_1": "Completed.",
}
ERROR_TEXT = "Execution error in track: no"

EXAMPLES = {
    "parts": make_parts_example([{"type": "tool_call", "id": "c1", "name": "track", "input": ARGS}, {"type": "tool_result", "id": "c1", "content": TOOL_OUTPUT, "is_error": True}], FAILED_CALL),
    "trajectory": make_example(outputs={"trajectory": STEP, "reasoning": "Hmm", "answer": REPLY}, calls=[SUCCESSFUL_CALL]),
    "failure, and several outputs": make_example(outputs={"trajectory": STEP | {"observation_0": ERROR_TEXT}, **DATA}, calls=[("track", ARGS, ERROR_TEXT, FAILED_ERROR)], answer=DATA),
    "history": make_example(outputs={"history": {"messages": []}, "termination_reason": "submit", "answer": REPLY}),
    **{name: make_tool_example(tool_name=name) for name in ("Tool.track", "track.__call__")},
    "user data with a trajectory": make_user_data_example({"trajectory": {"angle": 45}, "range": 12}),
}  # fmt: skip


@parametrize_examples(EXAMPLES)
def test_example_produces_expected_state(example):
    assert summarize_state(example.session) == example.expected
