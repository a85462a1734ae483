"""The view of `show`: a selected session's verdicts, its findings, and its questions for a Kitaru review."""

from collections.abc import Iterator
from contextlib import suppress

lazy from kitaru.task.evaluator import SessionView

from kitaru_jev.analysis.results.model import Case
from kitaru_jev.analysis.session_selection import QuestionOutcome, SelectedSession, SessionSelection
from kitaru_jev.errors import InputError, TooLargeError
from kitaru_jev.labels.parsing import build_label_parser
from kitaru_jev.labels.wording import get_wording
from kitaru_jev.params.validation import format_content
from kitaru_jev.storage.files.results import STATUSES
from kitaru_jev.storage.sessions.digest import compute_public_digest
from kitaru_jev.text import format_count, format_decimal, to_single_line, truncate_middle
from kitaru_jev.verdicts.details import Location
lazy from kitaru_jev.masking import mask
lazy from kitaru_jev.render.views.transcript import build_full_state
lazy from kitaru_jev.state.locations import find_highlight, find_quoted_location
lazy from kitaru_jev.storage.server.investigations import ReviewQuestion, build_selector

_MAX_FINDING_SUMMARY_LENGTH = 240


def format_selection_summary(selection: SessionSelection) -> str:
    """Count the selected sessions. If there are none, suggest the outcomes that have sessions."""
    selected_count, counts = len(selection.sessions), selection.status_counts
    hidden = f", and {selection.hidden_count:,} hidden in the test split" if selection.hidden_count else ""
    if not selection.outcomes:
        return f"{format_count(selected_count, 'session')}{hidden}."
    total = format_count(selection.session_count, "session")
    summary = f"{' or '.join(selection.outcomes)}: {selected_count:,} of {total}{hidden}."
    alternatives = ", ".join(f"{status} ({counts[status]:,})" for status in STATUSES if counts[status])
    return summary if selected_count or hidden else f"{summary} Try --outcome with {alternatives}."


def format_reason(case: Case) -> str:
    if case.status == "errors":
        return "It has no row for this question." if case.error is None else to_single_line(case.error)
    reasons = case.details.reasons
    if not case.details.is_decoded:
        reasons.append("the row's details cannot be decoded, so no new threshold makes it pass")
    return "; ".join(reasons) or ("" if case.score is None else f"p(yes)={format_decimal(case.score)}")


def format_location(location: Location) -> str:
    return f'"{to_single_line(location.quote)}" ({location.name}, p={format_decimal(location.probability)})'


def summarize_findings(selected: SelectedSession, session: SessionView) -> dict[str, str]:
    """Return each finding's masked, truncated text by id, or nothing if `session` has no readable findings."""
    rubric = selected.findings[0].results.rubric
    try:
        findings = rubric.list_findings(rubric.build_state(session)) if rubric else []
    except InputError, TooLargeError:
        return {}
    summaries = {}
    for finding in findings:
        values = (value for key, value in finding.fields["finding"].items() if key not in ("id", "severity") and value)
        text = "; ".join(str(format_content(value)) for value in values)
        summaries[finding.id] = truncate_middle(text, _MAX_FINDING_SUMMARY_LENGTH)
    return summaries


def build_review_questions(selected: SelectedSession, session: SessionView) -> Iterator[ReviewQuestion]:
    """Yield each question that `selected` was selected for, with a selector for its most probable location."""
    state = None
    with suppress(TooLargeError):
        state = build_full_state(session, selected.params) if any(selected.locations.values()) else None
    digest = compute_public_digest(session, selected.params.redact)
    for outcome in (outcome for outcome in selected.outcomes if outcome.is_selected):
        name, case, location = outcome.results.name, outcome.case, next(iter(outcome.case.locations), None)
        verdict = f"Verdict: {case.status.replace('_', ' ')}. {format_reason(case)}"
        verdict = f"Look at {format_location(location)}. {verdict}" if location else verdict
        question, verdict = mask([_format_review_question(outcome), verdict], selected.params.redact).value
        questions = outcome.results.rubric.labelled_questions if outcome.results.rubric else {}
        record = get_wording(name, questions).format_record() if name in questions else ""
        if state and location and (match := find_quoted_location(location.name, location.quote, state)):
            selector = build_selector(find_highlight(match, state, session), session)
            yield ReviewQuestion(name, question, selector, verdict, record, digest)
        else:
            yield ReviewQuestion(name, f"{question} {verdict}", wording_record=record, digest=digest)


def _format_review_question(outcome: QuestionOutcome) -> str:
    """Kitaru's dashboard accepts free text, so list the answers that parse as labels."""
    question = outcome.results.question
    if question is None:
        return f"Does this session pass {outcome.results.name}? (Answer pass or fail.)"
    parser = build_label_parser(question, has_verdicts=False)
    *answers, last = (text for text in parser.list_suggestions() if parser.labels_by_text[text].answer is not None)
    return f"{format_content(question.instructions)} (Answer {', '.join(answers)} or {last}.)"
