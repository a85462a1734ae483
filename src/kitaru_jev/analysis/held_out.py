"""The test split, whose sessions are counted but not named unless `--test` is given."""

from collections.abc import Iterable

from kitaru_jev.analysis.results.model import QuestionResults
from kitaru_jev.errors import InputError
from kitaru_jev.labels.splits import Splits

TEST_SPLIT_WARNING = "Looking at the test cases uses them up: if you change the check after this, label new ones."


def find_test_sessions(questions: Iterable[QuestionResults], splits: Splits) -> set[str]:
    session_ids = {case.session_id for results in questions for case in results.cases} if splits.has_test else set()
    return {session_id for session_id in session_ids if splits.get_split(session_id) == "test"}


def require_test_split(splits: Splits) -> None:
    if not splits.has_test:
        raise InputError(
            "--test needs a labels file that marks some sessions `test` in its split column. "
            "`kitaru-jev label` marks new ones; labels that a report has shown make no fair test."
        )
