"""Reasoning and tool calls embedded in an assistant's text."""

from support import make_assistant_message, make_user_message
from transcript.dialects.examples import (
    REPLY,
    REQUEST,
    SUCCESSFUL_CALL,
    TOOL_OUTPUT,
    make_example,
    make_items_example,
    parametrize_examples,
    summarize_state,
)

ACTION = 'Thought: I should look.\nAction: track \nAction Input: {"parcel": 12}\n'
FENCED = "Write:\n```\n<think>Hmm</think>\n```"

EXAMPLES = {
    **{name: make_example(outputs=reasoning + REPLY) for name, reasoning in {"think": "<think>Hmm</think>\n", "thinking": "<thinking>Hmm</thinking>", "opened by a template": "Hmm\n</think>\n"}.items()},
    "unclosed think tag": make_example(outputs="<think>Hmm", answer=None),
    "tag in a code block": make_example(outputs=FENCED, answer=FENCED),
    "final answer": make_example(outputs=f"Thought: I know.\nFinal Answer: {REPLY}"),
    "action": make_items_example([make_assistant_message(ACTION), make_user_message(f"Observation: {TOOL_OUTPUT}")], SUCCESSFUL_CALL),
    "action with its observation": make_items_example([make_assistant_message(f"{ACTION}Observation: {TOOL_OUTPUT}")], SUCCESSFUL_CALL),
    "error reported by the user": make_example([make_user_message(REQUEST), make_assistant_message("```x```"), make_user_message("Error: no")], request=[REQUEST, "Error: no"], conversation=[REQUEST, "```x```", "Error: no", REPLY]),
}  # fmt: skip


@parametrize_examples(EXAMPLES)
def test_example_produces_expected_state(example):
    assert summarize_state(example.session) == example.expected
