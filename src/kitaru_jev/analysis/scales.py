"""The meaning of a row's score for each question type, and the measurements that follow from it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kitaru_jev.analysis.results.model import Case
from kitaru_jev.analysis.statistics import inference
from kitaru_jev.analysis.statistics.inference import Forecast, Mean, Rate
from kitaru_jev.params.questions import MAX_REPEAT_DEVIATION, MIN_CONFIDENCE, Choice, Noul, Question, Score
from kitaru_jev.text import to_decimal

# Each labelled case with the answer that its label gives.
type ExpectedAnswers = Sequence[tuple[Case, str]]


@dataclass(frozen=True)
class Forecasts:
    """`pairs` holds jev's p(yes) for each labelled case, and whether the label is yes."""

    pairs: list[Forecast]
    brier: float | None
    calibration_error: float | None


@dataclass(frozen=True)
class AnswerCounts:
    """`cases` is keyed by jev's answer; `confusion` by the expected answer, then jev's."""

    cases: dict[str, list[Case]]
    confusion: dict[str, Counter[str]]
    accuracy: Rate

    @property
    def counts(self) -> dict[str, int]:
        return {answer: len(cases) for answer, cases in self.cases.items()}


@dataclass(frozen=True)
class Measurements:
    """A field is None if it is undefined for the question type."""

    mean: Mean | None = None
    mean_absolute_error: Mean | None = None
    forecasts: Forecasts | None = None
    answers: AnswerCounts | None = None


@dataclass(frozen=True)
class Scale[Q]:
    """A score from 0 to 1 without a question: a findings metric, or a row without params."""

    question: Q

    def get_max_score(self) -> int:
        return 1

    def get_hold_band(self) -> tuple[float, float] | None:
        """Return the scores between which a verdict is held."""
        return None

    def is_near_threshold(self, score: float, is_fail_threshold: bool) -> bool:
        """Whether `score` is within `MAX_REPEAT_DEVIATION` of the fail threshold, or else of the pass threshold."""
        return False

    def measure_cases(self, cases: Sequence[Case], expected: ExpectedAnswers) -> Measurements:
        return Measurements(mean=_compute_mean_score(cases))


class ProbabilityScale(Scale[Noul]):
    def get_hold_band(self) -> tuple[float, float] | None:
        if self.question.pass_when is None:
            return None
        low, high = self.question.get_hold_band()
        return (float(low), float(high)) if self.question.pass_when == "yes" else (float(1 - high), float(1 - low))

    def is_near_threshold(self, score: float, is_fail_threshold: bool) -> bool:
        low, high = self.question.get_hold_band()
        return (
            abs(self.question.get_pass_probability(score) - (low if is_fail_threshold else high))
            <= MAX_REPEAT_DEVIATION
        )

    def measure_cases(self, cases: Sequence[Case], expected: ExpectedAnswers) -> Measurements:
        pairs = [(case.score, answer == "yes") for case, answer in expected if case.score is not None]
        brier = inference.compute_brier_score(pairs) if pairs else None
        error = inference.compute_calibration_error(pairs) if pairs else None
        return Measurements(mean=_compute_mean_score(cases), forecasts=Forecasts(pairs, brier, error))


class ConfidenceScale(Scale[Choice]):
    def get_hold_band(self) -> tuple[float, float] | None:
        return (0, MIN_CONFIDENCE) if self.question.pass_when else None

    def is_near_threshold(self, score: float, is_fail_threshold: bool) -> bool:
        return abs(to_decimal(score) - to_decimal(MIN_CONFIDENCE)) <= MAX_REPEAT_DEVIATION

    def measure_cases(self, cases: Sequence[Case], expected: ExpectedAnswers) -> Measurements:
        return Measurements(answers=_count_answers(self.question, cases, expected))


class LevelScale(Scale[Score]):
    def get_max_score(self) -> int:
        return len(self.question.criteria) - 1

    def measure_cases(self, cases: Sequence[Case], expected: ExpectedAnswers) -> Measurements:
        errors = [abs(case.score - int(answer)) for case, answer in expected if case.score is not None]
        answers = _count_answers(self.question, cases, expected)
        return Measurements(_compute_mean_score(cases), inference.compute_mean(errors), answers=answers)


def get_scale(question: Question | None) -> Scale[Any]:
    match question:
        case Noul():
            return ProbabilityScale(question)
        case Choice():
            return ConfidenceScale(question)
        case Score():
            return LevelScale(question)
        case None:
            return Scale(None)


def _compute_mean_score(cases: Sequence[Case]) -> Mean:
    return inference.compute_mean([case.score for case in cases if case.score is not None])


def _count_answers(question: Question, cases: Sequence[Case], expected: ExpectedAnswers) -> AnswerCounts:
    """A labelled case that jev did not answer counts against `accuracy`."""
    cases_by_answer: defaultdict[str | None, list[Case]] = defaultdict(list)
    for case in cases:
        cases_by_answer[_get_answer(case)].append(case)
    confusion: dict[str, Counter[str]] = {answer: Counter() for answer in question.get_answer_verdicts()}
    for case, expected_answer in expected:
        if (answer := _get_answer(case)) is not None:
            confusion[expected_answer][answer] += 1
    return AnswerCounts(
        cases={answer: cases_by_answer[answer] for answer in confusion},
        confusion={answer: row for answer, row in confusion.items() if row},
        accuracy=inference.compute_rate(sum(row[answer] for answer, row in confusion.items()), len(expected)),
    )


def _get_answer(case: Case) -> str | None:
    """Return jev's choice, or the level nearest to its score."""
    if case.score is None:
        return None
    return case.value if case.value is not None else str(int(case.score + 0.5))
