"""Break down a state's tokens, and suggest params with which oversized sessions would fit."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from pydantic_core import to_json

from kitaru_jev.jev.limits import RequestSize, estimate_tokens
from kitaru_jev.params.model import Params

_OPTIONAL_FIELDS = "model_messages", "system_prompt", "conversation", "tool_calls"


@dataclass(frozen=True)
class TokenBreakdown:
    """Estimated tokens per field and per tool, largest first. `over` is an upper bound on the tokens over the limit."""

    fields: dict[str, int]
    tools: dict[str, int]
    over: int
    over_long_context: int

    @classmethod
    def from_state(cls, fields: dict[str, Any], size: RequestSize) -> Self:
        by_tool = Counter[str]()
        for call in fields.get("tool_calls", ()):
            by_tool[call["tool"]] += estimate_tokens(to_json(call))
        by_field = Counter({name: estimate_tokens(to_json(value)) for name, value in fields.items()})
        over, over_long = size.count_excess_tokens(long_context=False), size.count_excess_tokens(long_context=True)
        return cls(dict(by_field.most_common()), dict(by_tool.most_common()), over, over_long)


class ParamsSuggestion(NamedTuple):
    """`fits` is the number of oversized sessions that would fit with `params`."""

    params: dict[str, Any]
    fits: int


def sum_counts(counts: Iterable[dict[str, int]]) -> Counter[str]:
    return sum(map(Counter, counts), Counter[str]())


def suggest_params(
    oversized: Sequence[TokenBreakdown], all_sessions: Sequence[TokenBreakdown], params: Params
) -> list[ParamsSuggestion]:
    def count_fitting(removed_tokens: Iterable[int]) -> int:
        excess_tokens = (tokens.over_long_context if params.long_context else tokens.over for tokens in oversized)
        return sum(0 < excess <= removed for excess, removed in zip(excess_tokens, removed_tokens, strict=True))

    suggestions = []
    if not params.long_context:
        count = sum(tokens.over > 0 and not tokens.over_long_context for tokens in oversized)
        suggestions.append(ParamsSuggestion({"long_context": "auto"}, count))
    required = {name for each in params.questions.values() for name in (*each.get_referenced_fields(), each.locate)}
    removable = [name for name in params.fields if name in _OPTIONAL_FIELDS and name not in required]
    if remaining_fields := [name for name in params.fields if name not in removable]:
        count = count_fitting(sum(tokens.fields[name] for name in removable) for tokens in oversized)
        suggestions.append(ParamsSuggestion({"include": remaining_fields}, count))
    if "model_messages" not in params.fields:
        # Remove the largest tools first, and no more of them than increases the count.
        tools = set(sum_counts(tokens.tools for tokens in all_sessions))
        removed_tokens, best = [0] * len(oversized), ParamsSuggestion({}, 0)
        for tool, _ in sum_counts(tokens.tools for tokens in oversized).most_common(max(len(tools) - 1, 0)):
            tools.remove(tool)
            removed_tokens = [n + each.tools.get(tool, 0) for n, each in zip(removed_tokens, oversized, strict=True)]
            if (count := count_fitting(removed_tokens)) > best.fits:
                best = ParamsSuggestion({"tools": sorted(tools)}, count)
        suggestions.append(best)
    return [suggestion for suggestion in suggestions if suggestion.fits]
