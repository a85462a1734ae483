"""Agents that write reasoning and tool calls in an assistant's text: ReAct steps, think tags and smolagents."""

import re
from typing import Any

from kitaru_jev.transcript.messages import CallPart, Message, Part, ReasoningPart, ResultPart, TextPart
from kitaru_jev.transcript.parsing import rules
from kitaru_jev.transcript.parsing.fields import parse_message
from kitaru_jev.transcript.parsing.message_lists import parse_observation
from kitaru_jev.transcript.parsing.rules import RunResult
from kitaru_jev.transcript.source import Located, Source, decode_json

# A chat template may emit the first opening tag, so it can be absent. Group 1 matches code fences to preserve them.
_THINKING = re.compile(
    r"(```.*?(?:```|\Z))|\A(?:(?!<think|```).)*?^</think>\s*|^[ \t]*<(think|thinking)>.*?(?:</\2>\s*|\Z)", re.S | re.M
)
_ACTION = re.compile(r"^Action: *+(\S[^\n]*+)\n++Action Input:(.*?)(?:^Observation: *(.*))?\Z", re.S | re.M)
_FINAL_ANSWER = re.compile(r"\s*Thought:.*?^(?:Final )?Answer:\s*", re.S | re.M)


@rules.INLINE_PARTS.register_by_type(str)
def parse_smolagents_calls(text: str, source: Source) -> list[Part] | None:
    """A smolagents agent's memory stores its calls as the repr of OpenAI's `tool_calls`."""
    content, separator, calls_repr = text.rpartition("Calling tools:\n")
    if not separator or not isinstance(calls := decode_json(calls_repr), list):
        return None
    return [TextPart(content, source), *rules.MESSAGE_FIELDS["tool_calls"](calls, source.to_final())]


@rules.INLINE_PARTS.register_by_type(str)
def parse_think_tags(text: str, source: Source) -> list[Part] | None:
    if "<think" not in text and "</think>" not in text:
        return None
    content = _THINKING.sub(lambda match: match[1] or "", text)
    if content == text:
        return None
    return [ReasoningPart(source), *(rules.INLINE_PARTS.apply(content, source) or [TextPart(content, source)])]


@rules.INLINE_PARTS.register_by_type(str)
def parse_react_step(text: str, source: Source) -> list[Part] | None:
    if not text.lstrip().startswith(("Thought:", "Action:")):
        return None
    if answer := _FINAL_ANSWER.match(text):
        return [ReasoningPart(source), TextPart(text[answer.end() :], source)]
    if not (action := _ACTION.search(text)):
        return None
    name = action[1].rstrip()
    results = [ResultPart(None, name, action[3], source, is_observation=True)] if action[3] else []
    return [ReasoningPart(source), CallPart(None, name, action[2].strip(), source), *results]


# Hugging Face's smolagents.
rules.IGNORED_FIELDS |= {"raw", "token_usage"}
rules.ROLES |= {"tool-call": "assistant"}
rules.register_wrapper_key("_value")
rules.ANSWER_TOOLS.register_constant("final_answer", "answer")


@rules.RUN_RESULTS.register_by_tag("state", "success", "max_steps_error")
def parse_run_result(result: dict[str, Any], source: Source) -> RunResult | None:
    fields = {"state", "steps", "messages", "token_usage", "timing"}
    return RunResult(Located(result, source) / "output", fields) if result.keys() >= {"output", "timing"} else None


@rules.MESSAGES.register_by_tag("role", "tool-response")
def parse_tool_response(fields: dict[str, Any], source: Source) -> list[Message]:
    return [parse_observation(str(parse_message("tool", fields, source).content), source)]


@rules.TOOL_NAMES.register_by_type(str)
def parse_tool_name(name: str, source: Source) -> str | None:
    if name == "FinalAnswerTool.__call__":
        return "final_answer"
    return "" if name.endswith("Tool.__call__") else None
