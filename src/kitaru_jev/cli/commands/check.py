"""`kitaru-jev check`."""

from kitaru_jev.cli.options import Count, JsonFlag, ParamsPath, SessionId, SessionOptions, create_session_source
from kitaru_jev.cli.output import print_output
from kitaru_jev.render.views.blocks import Block
from kitaru_jev.text import format_count
lazy from kitaru_jev.render.json_output import serialize_check
lazy from kitaru_jev.render.terminal.transcript import print_folded_state
lazy from kitaru_jev.render.views.preview import build_preview_blocks
lazy from kitaru_jev.runs.preflight.lint import lint_params
lazy from kitaru_jev.runs.preflight.preview import Preview, build_preview
lazy from kitaru_jev.storage.files.params import load_rubric
lazy from kitaru_jev.storage.sessions.readers import UnreadableSession


def run_command(
    params: ParamsPath,
    /,
    *ids: SessionId,
    options: SessionOptions = SessionOptions(),
    states: Count = None,
    as_json: JsonFlag = False,
) -> int:
    """Validate params, warn about their wording, and show what would be sent. Sends nothing to jev.

    Args:
        states: Print this many states in full, exactly as they would be sent. --json has all by default.
    """
    source, rubric = create_session_source(options, ids), load_rubric(params)
    warnings, previews, entries = lint_params(rubric), list[Preview](), list[Preview | UnreadableSession]()
    prints_sample, sample = states is None and not as_json, None
    max_state_count = 0 if prints_sample else states
    if source.is_local or source.selection.has_conditions:
        with source.open() as (sessions, _):
            for session in sessions:
                entry = session if isinstance(session, UnreadableSession) else build_preview(session, rubric)
                entries.append(entry)
                if isinstance(session, UnreadableSession) or isinstance(entry, UnreadableSession):
                    continue
                if prints_sample and sample is None:
                    sample = entry, rubric.build_state(session)
                if max_state_count is not None and len(previews) >= max_state_count:
                    entry.state = None
                previews.append(entry)
    errors = [f"{entry.source}: {entry.reason}" for entry in entries if isinstance(entry, UnreadableSession)]
    if as_json:
        print_output((), serialize_check(warnings, entries), as_json=True)
        return int(bool(errors))
    blocks: list[Block] = [f"{params} is valid: {format_count(len(rubric.row_names), 'row')} per session."]
    for question, rule, message in warnings:
        blocks.append(f"Warning: {f'{question}: ' if question else ''}{message} ({rule})")
    print_output([*blocks, *(build_preview_blocks(previews, rubric.view_params) if previews else ()), *errors])
    if sample:
        print_folded_state(*sample)
    return int(bool(errors))
