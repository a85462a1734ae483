"""Distinguish the labelled sessions of another release from those that a set of results has lost."""

from collections.abc import Collection, Iterable

from kitaru_jev.analysis.results.model import QuestionResults
from kitaru_jev.labels.draws import Draw
from kitaru_jev.labels.splits import get_sampling_key


def find_sessions_of_other_draws(
    results: QuestionResults, draws: Collection[Draw], session_ids: Iterable[str]
) -> set[str]:
    """Return those of `session_ids` that `draws` show to be outside the population of `results`.

    Such a session is in a draw that has no session of `results`, while `results` have a draw of their own. A draw that
    spans both shows a loss instead, unless `results` are exactly the populations of some draws.
    """
    present_ids = {*results.session_ids, *results.population.origins}
    if len(draws) < 2 or not (missing_ids := set(session_ids) - present_ids):
        return set()
    present = Draw.from_session_ids(present_ids).members
    disjoint = [draw for draw in draws if draw.members.isdisjoint(present)]
    if not (overlapping := [draw for draw in draws if draw not in disjoint]):
        return set()
    is_complete = present == frozenset[bytes]().union(*(d.members for d in overlapping if d.members <= present))
    keys = {session_id: get_sampling_key(session_id) for session_id in missing_ids}
    return {
        session_id
        for session_id, key in keys.items()
        if any(draw.contains_key(key) for draw in disjoint)
        and (is_complete or not any(draw.contains_key(key) for draw in overlapping))
    }
