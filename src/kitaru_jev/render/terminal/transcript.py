"""Print transcripts and verdicts. Recorded lines get a margin, so that none can imitate a title, a fold or a mark."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from rich.console import Console
from rich.text import Text
lazy from kitaru.task.evaluator import SessionView

from kitaru_jev.errors import TooLargeError
from kitaru_jev.params.validation import format_content
from kitaru_jev.render.terminal.output import create_console, escape_unencodable, print_blocks
from kitaru_jev.render.views.transcript import Entry, build_entries, build_full_state, format_outline
from kitaru_jev.state import State
from kitaru_jev.text import format_count, format_decimal, to_single_line, truncate_middle
lazy from kitaru_jev.analysis.session_selection import SelectedSession
lazy from kitaru_jev.render.views.formatting import group_by
lazy from kitaru_jev.render.views.preview import build_state_heading
lazy from kitaru_jev.render.views.sessions import format_location, format_reason, summarize_findings
lazy from kitaru_jev.runs.preflight.preview import Preview

_TITLE_STYLES = {"user": "bold cyan", "assistant": "bold green", "answer": "bold green", "tool": "bold magenta"}
_MARK_STYLE, _FOLD_STYLE = "black on bright_yellow", "dim italic"
# The characters that a folded entry keeps. Messages matter more than tool results, so they keep more.
_MAX_FOLDED_LENGTHS = {"system": 240, "tool": 320}
_MAX_FOLDED_MESSAGE_LENGTH, _MAX_TITLE_LENGTH = 1200, 120
_ENTRIES_PER_END = 4
_MIN_ENTRY_LINES = 3  # a tool call's title, arguments and result
_ANSWER_LINE_MULTIPLIER = 2
_STATUS_STYLES = {"failed": "bold red", "passed": "green", "held": "yellow", "errors": "red"}
_FINDING_VERDICTS = {"failed": "rejected", "passed": "accepted"}
_MAX_NAME_LENGTH, _MAX_FOLDED_FINDINGS = 120, 20
_MIN_ALTERNATIVE_PROBABILITY = 0.1
_INDENT = " " * 6


def print_entries(entries: Iterable[Entry], fold: bool = False) -> None:
    console = create_console()
    for entry in entries:
        console.print(Text("\n").join(_iter_entry_lines(entry, fold, console)), soft_wrap=True)


def print_wrapped(text: str, margin: str = "", style: str = "", hanging_indent: str = "") -> None:
    """Print `text` wrapped, with `margin` before every line and `hanging_indent` on continuation lines."""
    console = create_console()
    console.print(Text("\n").join(_wrap_lines(text, Text(margin), style, console, hanging_indent)), soft_wrap=True)


def print_folded_state(preview: Preview, state: State) -> None:
    """Print the first and last `_ENTRIES_PER_END` entries of `state`, or its fields if it has no conversation."""
    entries = build_entries(state) or [
        Entry("other", name, "\n".join(format_outline(value))) for name, value in state.fields.items()
    ]
    print_blocks(["", *build_state_heading(preview), ""])
    if (hidden_count := len(entries) - 2 * _ENTRIES_PER_END) > 1:
        print_entries(entries[:_ENTRIES_PER_END], fold=True)
        print_blocks(["", f"  ({hidden_count:,} more messages and calls)", ""])
        entries = entries[-_ENTRIES_PER_END:]
    print_entries(entries, fold=True)
    print_blocks(["", "Add --states 1 to print it in full, exactly as it would be sent. --json has every session."])


def print_fitted(entries: Sequence[Entry], height: int) -> bool:
    """Print `entries` in `height` lines, giving priority to the request and the answer. Return whether any is cut."""
    console = create_console()
    request_index = next((index for index, entry in enumerate(entries) if entry.role == "user"), None)
    required = {index for index, entry in enumerate(entries) if entry.role == "answer" or index == request_index}
    optional = [index for index in range(len(entries)) if index not in required][-height:]
    max_length = height * console.width  # no need to wrap more text than the screen can show
    entry_lines = {
        index: list(_iter_entry_lines(entries[index]._replace(text=entries[index].text[:max_length]), False, console))
        for index in (*required, *optional)
    }

    def build_layout(optional_indexes: Sequence[int], max_lines: int) -> list[Text]:
        lines, previous_index = [], -1
        for index in (*sorted((*required, *optional_indexes)), len(entries)):
            if skipped_count := index - previous_index - 1:
                lines.append(Text(f"  ({format_count(skipped_count, 'more part')} folded)", _FOLD_STYLE))
            if index < len(entries):
                multiplier = _ANSWER_LINE_MULTIPLIER if entries[index].role == "answer" else 1
                lines += _truncate_lines(entry_lines[index], max_lines * multiplier, console.width)
            previous_index = index
        return lines

    # Shorten every entry first, then drop the earliest ones.
    candidates = [(optional, max_lines) for max_lines in range(height, _MIN_ENTRY_LINES, -1)]
    candidates += [(optional[start:], _MIN_ENTRY_LINES) for start in range(len(optional) + 1)]
    layouts = (build_layout(*candidate) for candidate in candidates)
    layout = next((lines for lines in layouts if len(lines) <= height), build_layout([], _MIN_ENTRY_LINES - 1))
    console.print(Text("\n").join(layout), soft_wrap=True)
    is_complete = len(entry_lines) == len(entries) and all(len(entry.text) <= max_length for entry in entries)
    return not is_complete or layout != [line for index in sorted(entry_lines) for line in entry_lines[index]]


def print_session(
    selected: SelectedSession, title: str, session: SessionView | None, url: str | None, fold: bool
) -> None:
    print()
    name = truncate_middle(selected.name or "", _MAX_NAME_LENGTH)
    print_wrapped(f"{title}: {name}" if name else title, style="bold", hanging_indent=_INDENT)
    print(to_single_line(selected.session_id), end="\n\n", flush=True)
    marked_questions: set[str] = set()
    if session:
        try:
            entries = build_entries(build_full_state(session, selected.params), selected.locations)
        except TooLargeError:
            print_wrapped("The session is nested too deeply to print.", "  ")
        else:
            print_entries(entries, fold)
            marked_questions = {mark.question for entry in entries for mark in entry.marks}
        print()
    for results, case, is_selected in sorted(selected.outcomes, key=lambda outcome: not outcome.is_selected):
        verdict = f"{case.status.replace('_', ' ').removesuffix('s')}: {results.name}  {format_reason(case)}"
        print_wrapped(verdict, "  ", _STATUS_STYLES.get(case.status, ""), hanging_indent=_INDENT)
        if is_selected and results.question and case.status in ("failed", "held", "measured"):
            print_wrapped(to_single_line(format_content(results.question.instructions)), _INDENT)
        for index, location in enumerate(case.locations):
            if index == 0 or location.probability >= _MIN_ALTERNATIVE_PROBABILITY:
                label = "or" if index else "where"
                print_wrapped(f"{label}: {format_location(location)}", _INDENT, hanging_indent="  ")
        if session and is_selected and case.locations and results.name not in marked_questions:
            print_wrapped("This copy of the session does not have the quoted text at that location.", _INDENT)
    _print_findings(selected, session, fold)
    if url:
        print(f"  {url}", flush=True)


def _iter_entry_lines(entry: Entry, fold: bool, console: Console) -> Iterator[Text]:
    bar, ellipsis = ("│", "…") if console.encoding.startswith("utf") else ("|", "...")
    prefix = "call " if entry.role == "tool" else ""  # a tool's name is recorded text, and could imitate a role
    title = prefix + truncate_middle(to_single_line(entry.title), _MAX_TITLE_LENGTH)
    yield from _wrap_lines(title, Text("  "), _TITLE_STYLES.get(entry.role, "bold"), console, hanging_indent="    ")
    segments = entry.split_segments(_MAX_FOLDED_LENGTHS.get(entry.role, _MAX_FOLDED_MESSAGE_LENGTH) if fold else None)
    for questions, group in groupby(segments, lambda segment: segment.questions):
        margin = Text(">>> ", "bold red") if questions else Text(f"  {bar} ", "dim")
        for segment in group:
            if segment.is_fold:
                yield Text(f"  {ellipsis} {format_count(len(segment.text), 'character')} folded", _FOLD_STYLE)
            elif text := segment.text.strip("\n") if len(segments) == 1 else _strip_segment(segment.text):
                yield from _wrap_lines(text, margin, _MARK_STYLE if questions else "", console)
        for mark in entry.marks:
            if mark.question in questions:
                caption = f"{mark.question} (p={format_decimal(mark.probability)})"
                yield from _wrap_lines(caption, Text("  ^ "), "bold red", console)


def _strip_segment(text: str) -> str:
    """Strip the whitespace at a segment's boundaries, but keep the indentation of its first line."""
    return (text if text.startswith("  ") else text.lstrip(" ")).lstrip("\n").rstrip()


def _wrap_lines(text: str, margin: Text, style: str, console: Console, hanging_indent: str = "") -> Iterator[Text]:
    width = max(console.width - margin.cell_len - len(hanging_indent), 20)
    for line in escape_unencodable(text.replace("\r\n", "\n"), console.encoding).expandtabs(4).splitlines():
        indent = " " * min(len(line) - len(line.lstrip(" ")), width // 2)
        for index, part in enumerate(Text(line.lstrip(" ")).wrap(console, width - len(indent), overflow="fold")):
            wrapped = Text.assemble(margin, indent, hanging_indent if index else "", (part.plain.rstrip(), style))
            wrapped.rstrip()
            yield wrapped


def _truncate_lines(lines: list[Text], max_lines: int, width: int) -> list[Text]:
    """Keep `max_lines`, and report the truncation in the title line, where recorded text cannot imitate it."""
    if len(lines) <= max_lines:
        return lines
    title, suffix = lines[0].copy(), " (folded)"
    title.truncate(width - len(suffix), overflow="crop")
    return [title.append(suffix, _FOLD_STYLE), *lines[1:max_lines]]


def _print_findings(selected: SelectedSession, session: SessionView | None, fold: bool) -> None:
    outcomes_by_id = group_by(selected.findings, lambda outcome: outcome.case.finding)
    summaries = summarize_findings(selected, session) if session and outcomes_by_id else {}
    visible_ids = list(outcomes_by_id)[: _MAX_FOLDED_FINDINGS if fold else None]
    for finding_id in visible_ids:
        print()
        title = ": ".join(filter(None, (f"finding {finding_id}", summaries.get(finding_id))))
        print_wrapped(to_single_line(title), "  ", "bold", hanging_indent=_INDENT)
        for results, case, _ in outcomes_by_id[finding_id]:
            verdict = f"{_FINDING_VERDICTS.get(case.status, 'not asked')}: {results.name}  {case.note}"
            print_wrapped(verdict, "    ", _STATUS_STYLES.get(case.status, ""), hanging_indent="    ")
    if hidden_count := len(outcomes_by_id) - len(visible_ids):
        print_wrapped(f"and {format_count(hidden_count, 'more finding')}: add --full.", "  ")
