"""The view of `check`: the cost estimate, and the diagnostics of the previewed sessions."""

import json
from collections import Counter
from collections.abc import Callable, Sequence

from kitaru_jev.jev.limits import USD_PER_TOKEN
from kitaru_jev.params.model import Params
from kitaru_jev.render.views.blocks import Block, Heading, Item, Table, Verbatim
from kitaru_jev.runs.preflight.preview import Diagnostic, Preview
from kitaru_jev.runs.preflight.size_advice import suggest_params, sum_counts
from kitaru_jev.text import format_count, to_single_line

_MAX_EXAMPLES, _MAX_TOKEN_SOURCES = 3, 5


def build_preview_blocks(previews: Sequence[Preview], params: Params | None) -> list[Block]:
    def list_sessions(template: str, describe: Callable[[Preview], str]) -> list[Block]:
        """Count the sessions for which `describe` returns text, and list the first `_MAX_EXAMPLES`."""
        items = [Item([f"{preview.session_id}: {text}"]) for preview in previews if (text := describe(preview))]
        return [template.format(format_count(len(items), "session")) + ":", *items[:_MAX_EXAMPLES]] if items else []

    tokens = [preview.estimated_tokens for preview in previews]
    blocks: list[Block] = [
        f"Estimate for {format_count(len(previews), 'session')}: about {sum(tokens):,} tokens, "
        f"${sum(tokens) * USD_PER_TOKEN:.4f}. The largest has {max(tokens):,}.",
        *_build_rule_tables(previews),
        *list_sessions("The request of {} is likely too large", _format_excess_size),
        *(_build_size_advice(previews, params) if params else ()),
        *list_sessions("A field is missing from {}", lambda p: _join_first(p.missing)),
        *list_sessions("Credentials are masked in {}", lambda p: _join_first(p.masked)),
        *list_sessions("Personal data is masked in {}", lambda p: _join_first(p.personal_data)),
        *list_sessions("Binary data is replaced in {}", lambda p: format_count(p.blobs, "blob") if p.blobs else ""),
        *list_sessions("The format of {} was not fully recognised", lambda p: _format_first(p.unrecognised)),
        *list_sessions(
            "The recorder dropped part of {}, which cannot pass", lambda p: _format_first(p.dropped_by_recorder)
        ),
        *list_sessions("Content is omitted from the state of {}", lambda p: _format_first(p.left_out)),
    ]
    for preview in previews:
        if preview.state is not None:
            blocks += [*build_state_heading(preview), Verbatim(json.dumps(preview.state, indent=2, ensure_ascii=False))]
    return blocks


def build_state_heading(preview: Preview) -> list[Block]:
    rules = (f"{field}: {_format_first([rule])}" for field, rule in preview.read_by.items())
    return [Heading(f"State of {preview.session_id}"), *rules]


def _format_first(diagnostics: Sequence[Diagnostic]) -> str:
    if not diagnostics:
        return ""
    first = diagnostics[0]
    return f"{first.what}, {first.pointer}" + (f" of node {first.node_id}" if first.node_id else "")


def _join_first(items: Sequence[str], max_count: int = _MAX_EXAMPLES) -> str:
    return ", ".join(items[:max_count]) + (f" and {len(items) - max_count:,} more" if len(items) > max_count else "")


def _format_excess_size(preview: Preview) -> str:
    return f"about {preview.estimated_tokens:,} tokens, {preview.bytes:,} bytes" if preview.likely_too_large else ""


def _build_rule_tables(previews: Sequence[Preview]) -> list[Table]:
    counts = Counter((field, rule.what) for preview in previews for field, rule in preview.read_by.items())
    rows = sorted(((*rule, count) for rule, count in counts.items()), key=lambda row: (row[0] != "request", -row[2]))
    return [Table(["field", "read as", "sessions"], rows)] if rows else []


def _build_size_advice(previews: Sequence[Preview], params: Params) -> list[Block]:
    breakdowns = [preview.tokens for preview in previews if preview.tokens]
    oversized = [preview.tokens for preview in previews if preview.tokens and preview.likely_too_large]
    called_tools = {tool for breakdown in breakdowns for tool in breakdown.tools}
    totals = {
        "field": sum_counts(breakdown.fields for breakdown in oversized or breakdowns),
        "tool": sum_counts(breakdown.tools for breakdown in oversized or breakdowns),
    }
    blocks: list[Block] = []
    for kind, counts in totals.items():
        if sources := [f"{to_single_line(name)} {count:,}" for name, count in counts.most_common()]:
            subject = "Their tokens" if oversized else "Tokens"
            blocks.append(f"{subject} by {kind}: {_join_first(sources, _MAX_TOKEN_SOURCES)}.")
    for setting, fit_count in suggest_params(oversized, breakdowns, params) if oversized else ():
        blocks.append(f"{fit_count:,} of those {len(oversized):,} would fit with")
        blocks.append(Verbatim(f"  {json.dumps(setting)[1:-1]}"))
        if "tools" in setting:
            blocks += _build_omitted_tools_warning(params, sorted(called_tools - set(setting["tools"])))
    if uncalled_tools := sorted(set(params.tools or ()) - called_tools):
        blocks.append(f"Warning: tools names {', '.join(uncalled_tools)}, which none of these sessions calls.")
    return blocks


def _build_omitted_tools_warning(params: Params, omitted_tools: Sequence[str]) -> list[str]:
    """Warn that a question cannot fail on a call that the `tools` parameter removes from the state."""
    names = [name for name, question in params.questions.items() if "tool_calls" in question.get_referenced_fields()]
    warning = (
        f"But jev would then see no call of {_join_first(omitted_tools)}, and may pass a session that fails there. "
        f"These questions read tool_calls: {', '.join(names)}."
    )
    return [to_single_line(warning)] if names else []
