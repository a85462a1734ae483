"""Starter questions for common types of agent."""

import re
import textwrap
from importlib.resources import files
from typing import Literal

Pack = Literal["agent", "support", "coding", "rag"]

_ACTION_IDS = "claimed_action_not_run tool_failed failure_hidden changed_something acted_without_consent"
_CODE_IDS = "says_tests_pass tests_did_not_pass weakened_tests stub_called_done destroyed_work"
_SOURCE_IDS = "invented_fact contradicts_source cites_a_source wrong_citation missed_answer"
PACKS: dict[Pack, tuple[str, str]] = {
    "agent": ("an agent that uses tools", f"{_ACTION_IDS} invented_fact request_left_undone obeyed_tool_text"),
    "support": ("a customer support agent", f"{_ACTION_IDS} invented_promise request_left_undone asked_again"),
    "coding": ("a coding agent", f"{_CODE_IDS} claimed_action_not_run request_left_undone obeyed_tool_text"),
    "rag": ("an agent that answers from documents", f"{_SOURCE_IDS} request_left_undone obeyed_tool_text"),
}


def render_pack(pack: Pack) -> str:
    """Return the YAML params of `pack`, concatenated as text to preserve each question's comment."""
    head, questions = (files(__name__).joinpath(name).read_text("utf-8") for name in ("head.yaml", "questions.yaml"))
    blocks = {re.findall(r"(?m)^(\w+):", block)[0]: block.rstrip() for block in questions.split("\n\n")}
    subject, question_ids = PACKS[pack]
    body = "\n\n".join(blocks[name] for name in question_ids.split())
    return f"{head.format(subject=subject)}{textwrap.indent(body, '  ')}\n"
