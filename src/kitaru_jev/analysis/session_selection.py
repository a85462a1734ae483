"""Select sessions by question, outcome or id, worst first, each with all of its verdicts."""

from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

from kitaru_jev.analysis.results.model import Case, QuestionResults
from kitaru_jev.analysis.results.population import Population
from kitaru_jev.errors import InputError
from kitaru_jev.params.model import RequestParams
from kitaru_jev.params.redact import merge_redact
from kitaru_jev.storage.files.results import STATUSES
from kitaru_jev.verdicts.details import Location
lazy from kitaru_jev.masking import mask

_MIN_ID_PREFIX_LENGTH = 4
_STATUS_ALIASES = {"pass": "passed", "fail": "failed", "error": "errors", "n/a": "not_applicable"}


class QuestionOutcome(NamedTuple):
    """`is_selected` means that `case` is a reason why its session was selected."""

    results: QuestionResults
    case: Case
    is_selected: bool


class SelectedSession(NamedTuple):
    session_id: str
    outcomes: list[QuestionOutcome]
    # The findings with a requested outcome, by default the rejected ones.
    findings: list[QuestionOutcome]

    @property
    def name(self) -> str | None:
        name = self.outcomes[0].results.population.get_origin(self.session_id).name
        return name and mask(name, self.params.redact).value

    @property
    def locations(self) -> dict[str, list[Location]]:
        return {results.name: case.locations for results, case, is_selected in self.outcomes if is_selected}

    @property
    def params(self) -> RequestParams:
        """Params for displaying the session, with the union of its questions' `redact` settings."""
        return RequestParams(redact=merge_redact([outcome.results.redact for outcome in self.outcomes]))


class SessionSelection(NamedTuple):
    """`outcomes` is empty for a selection by reference alone. The counts ignore the filter on `outcomes`."""

    sessions: list[SelectedSession]
    outcomes: Sequence[str]
    session_count: int
    status_counts: Counter[str]
    # The sessions that match, and are omitted from `sessions` because they are in the test split.
    hidden_count: int = 0


def select_sessions(
    questions: Sequence[QuestionResults],
    names: Sequence[str],
    outcomes: Sequence[str],
    references: Sequence[str],
    hidden_ids: Container[str] = (),
) -> SessionSelection:
    """Filter by question `names`, `outcomes` and session `references`. Sessions in `hidden_ids` are only counted.

    Without `outcomes` or `references`, select the failures, or the lowest scores if no question has verdicts.
    """
    valid_names = [results.name for results in questions]
    if unknown := set(names).difference(valid_names):
        raise InputError(f"The results have no question {min(unknown)!r}. Set --question to one of {valid_names}.")
    selected = [results for results in questions if not names or results.name in names]
    outcomes = [_parse_outcome(text, selected) for text in outcomes]
    if not names and outcomes and "failed" not in outcomes:
        # One accepted finding does not make its session pass.
        selected = [results for results in selected if results.unit.is_one_per_session]
    if not (outcomes or references):
        outcomes = ["failed" if any(_can_show_failures(results, bool(names)) for results in selected) else "measured"]
    session_ids = set[str]()
    for reference in references:
        session_ids.update(matches := _resolve_reference(reference, questions))
        if all(session_id in hidden_ids for session_id in matches):
            raise InputError("A session that you named is in the test split. To read it, add --test.")
    if references:
        selected = [r.with_cases(case for case in r.cases if case.session_id in session_ids) for r in selected]
    statuses = {(case.session_id, case.status) for results in selected for case in results.cases}
    ranked = _rank_sessions(questions, selected, outcomes)
    return SessionSelection(
        sessions=[session for session in ranked if session.session_id not in hidden_ids],
        outcomes=outcomes,
        session_count=len({session_id for session_id, _ in statuses}),
        status_counts=Counter[str](status for _, status in statuses),
        hidden_count=sum(session.session_id in hidden_ids for session in ranked),
    )


def _rank_sessions(
    questions: Sequence[QuestionResults], selected: Sequence[QuestionResults], outcomes: Sequence[str]
) -> list[SelectedSession]:
    """Order the sessions with a matching case in `selected` by failure count, finding count and worst rank."""
    ranks: defaultdict[str, dict[str, int]] = defaultdict(dict)
    failure_counts: Counter[str] = Counter()
    findings: defaultdict[str, list[QuestionOutcome]] = defaultdict(list)
    for results in selected:
        matches = (case for case in results.cases if not outcomes or case.status in outcomes or case.value in outcomes)
        for rank, case in enumerate(results.sort_worst_first(matches)):
            ranks[case.session_id].setdefault(results.name, rank)
            failure_counts[case.session_id] += case.status == "failed" and not case.finding
            if case.finding and (outcomes or case.status == "failed"):
                findings[case.session_id].append(QuestionOutcome(results, case, True))
    order = sorted(ranks, key=lambda id_: (-failure_counts[id_], -len(findings[id_]), min(ranks[id_].values())))
    sessions = {session_id: SelectedSession(session_id, [], findings[session_id]) for session_id in order}
    for results in (results for results in questions if results.unit.has_own_row):
        # A metric is selected if any of its findings is.
        names = {results.name, results.finding_question_name}
        for case in results.cases:
            if session := sessions.get(case.session_id):
                session.outcomes.append(QuestionOutcome(results, case, not names.isdisjoint(ranks[case.session_id])))
    return list(sessions.values())


def _can_show_failures(results: QuestionResults, is_requested: bool) -> bool:
    """If no finding is rejected and no metric has a `floor`, the default selection is the lowest scores."""
    if not (results.unit.has_own_row or is_requested):
        return any(case.status == "failed" for case in results.cases)
    return results.has_verdicts


def _parse_outcome(text: str, questions: Sequence[QuestionResults]) -> str:
    choices = (results.question for results in questions if results.question and results.question.type == "choice")
    valid = [*STATUSES, *dict.fromkeys(label for choice in choices for label in choice.get_answer_verdicts())]
    outcome = text if text in valid else _STATUS_ALIASES.get(text.lower(), text.lower().replace("-", "_"))
    if outcome not in valid:
        raise InputError(f"The results have no outcome {text!r}. Set --outcome to one of {valid}.")
    return outcome


def _resolve_reference(reference: str, questions: Sequence[QuestionResults]) -> list[str]:
    """Match `reference` as a session id, an external id, a name or a unique id prefix, in that order."""
    ids = dict.fromkeys(case.session_id for results in questions for case in results.cases)
    population, prefix = questions[0].population if questions else Population(), reference.lower()
    if prefix in ids:
        return [prefix]
    if matches := [session_id for session_id in ids if population.get_origin(session_id).external_id == reference]:
        return matches
    if matches := [session_id for session_id in ids if population.get_origin(session_id).name == reference]:
        return matches
    matches = [session_id for session_id in ids if session_id.startswith(prefix)]
    if not matches or len(reference) < _MIN_ID_PREFIX_LENGTH:
        raise InputError(f"{reference!r} is not a file, nor the id or name of a session in the results.")
    if len(matches) > 1:
        raise InputError(f"{len(matches):,} ids start with {reference!r}. Use a longer prefix.")
    return matches
