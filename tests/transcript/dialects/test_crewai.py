"""CrewAI."""

from support import make_user_message
from transcript.dialects.examples import (
    ARGS,
    DATA,
    FAILED_ERROR,
    REPLY,
    REQUEST,
    make_example,
    make_tool_example,
    make_user_data_example,
    parametrize_examples,
    summarize_state,
)

ERROR_TEXT = "\nI encountered an error while trying to use the tool. This was the error: no"

EXAMPLES = {
    "crew's output": make_example(outputs={"raw": REPLY, "pydantic": None, "json_dict": None, "tasks_output": [], "token_usage": {"total_tokens": 1}}),
    "task's structured output": make_example(outputs={"raw": "{}", "json_dict": DATA, "output_format": "json"}, answer=DATA),
    "agent's output": make_example([make_user_message(REQUEST) | {"cache_breakpoint": "yes"}], {"raw": REPLY, "agent_role": "Clerk"}),
    "failed tool": make_tool_example(("track", ARGS, ERROR_TEXT, FAILED_ERROR), inputs={"tool_name": "track", "tool_args": ARGS}, outputs=ERROR_TEXT),
    "user data with a format": make_user_data_example({"output_format": "pdf", "pages": 2}),
}  # fmt: skip


@parametrize_examples(EXAMPLES)
def test_example_produces_expected_state(example):
    assert summarize_state(example.session) == example.expected
