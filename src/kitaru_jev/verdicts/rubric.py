"""`Rubric`: validated params, and all behaviour that differs between the two evaluators."""

import json
from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

from kitaru.api_models.v1.evaluation import EvaluationResult
lazy from kitaru.task.evaluator import SessionView

from kitaru_jev.errors import InputError, TooLargeError
from kitaru_jev.params.model import Params, RequestParams
from kitaru_jev.params.questions import Noul, Question
from kitaru_jev.verdicts.details import RowDetails
from kitaru_jev.verdicts.requests import Request, add_location_choices
from kitaru_jev.verdicts.rows import build_unavailable_rows, find_missing_fields, judge_state
lazy from kitaru_jev.concurrency import run_in_thread
lazy from kitaru_jev.jev import JevClient, Judge, create_judge
lazy from kitaru_jev.state import State, build_state
lazy from kitaru_jev.transcript import Recording


@dataclass(frozen=True)
class CaseUnit:
    """What a question is asked about, and so what its results count and a label refers to."""

    noun: Literal["session", "finding"]
    # If False, a session has any number of cases, which are correlated and are identified by an id within it.
    is_one_per_session: bool
    # If False, the answers are stored in the row of a metric, and only that row has a pass rate.
    has_own_row: bool
    # If True, one threshold decides every case, and none is held.
    has_single_threshold: bool


SESSION_UNIT = CaseUnit("session", is_one_per_session=True, has_own_row=True, has_single_threshold=False)
FINDING_UNIT = CaseUnit("finding", is_one_per_session=False, has_own_row=False, has_single_threshold=True)


class Finding(NamedTuple):
    """`id` is the value of the `finding` column of a labels file. `fields` are masked, and are all that jev reads."""

    id: str
    fields: dict[str, Any]
    questions: Mapping[str, Question]


class RecomputedRate(NamedTuple):
    score: float
    passed: bool | None
    details: RowDetails


class Rubric(ABC):
    """Every route from a session to its rows uses a rubric. Two are equal if their parsed params are."""

    entrypoint: ClassVar[str]
    default_name: ClassVar[str]
    # The unit of `labelled_questions`.
    label_unit: ClassVar[CaseUnit]
    params: RequestParams
    # The params that select the view and its fields, or None if the state is not a view of the transcript.
    view_params: Params | None = None
    questions: Mapping[str, Question]
    labelled_questions: Mapping[str, Question]
    row_names: list[str]
    # The fields that a question can reference.
    state_fields: Sequence[str]
    # Maps the name of each row that is a rate of accepted findings to the name of its question.
    finding_questions: Mapping[str, str] = {}

    @abstractmethod
    def __init__(self, params: object) -> None: ...

    @abstractmethod
    def build_state(self, session: SessionView) -> State:
        """Return all that jev will read of `session`, or raise TooLargeError."""

    @abstractmethod
    def find_missing_evidence(self, state: State) -> list[str]:
        """List the evidence that the questions require and `state` lacks."""

    @abstractmethod
    def build_requests(self, state: State) -> list[Request]:
        """List the requests that `judge_state` sends."""

    @abstractmethod
    async def judge_state(self, state: State, judge: Judge) -> list[EvaluationResult]:
        """Return one row per name in `row_names`. A request that is too large gives `unavailable` rows."""

    @abstractmethod
    def has_verdicts(self, name: str) -> bool:
        """Return whether the row or question `name` can pass or fail, as opposed to only measuring."""

    @abstractmethod
    def get_question(self, name: str) -> Question | None:
        """Return the question of row `name`, or the per-finding question `name`. A metric has none."""

    @abstractmethod
    def get_row_params(self, row_name: str) -> dict[str, Any]:
        """Return `dump_params()` without the entries that only other rows depend on."""

    @abstractmethod
    def get_wording(self, row_name: str) -> dict[str, object]:
        """Return the params that affect jev's answer or its meaning, except the thresholds and the model."""

    @abstractmethod
    def get_state_options(self) -> dict[str, object]:
        """Return the params that determine the state of `labelled_questions`, and what it can pass on."""

    @abstractmethod
    def build_calibrated_params(self, thresholds: Mapping[str, Mapping[str, float | None]]) -> dict[str, Any]:
        """Return `dump_params()` with `thresholds`, which maps a question name to its updated threshold fields."""

    def get_case_unit(self, name: str) -> CaseUnit:
        return SESSION_UNIT

    def list_findings(self, state: State) -> list[Finding]:
        """List the findings of `state` in order, each with only the questions that it is asked."""
        return []

    def recompute_rate(self, row_name: str, score: float, details: RowDetails) -> RecomputedRate | None:
        """Count `details.findings` under this rubric's threshold. Return None if the row stays as it is."""
        return None

    def get_hold_bands(self, name: str) -> list[object]:
        """Return the thresholds of the question behind `name`, and those of its condition."""
        question = self.get_question(self.finding_questions.get(name, name))
        condition = self.get_question(question.applies_when) if question and question.applies_when else None
        return [item.get_hold_band() for item in (question, condition) if isinstance(item, Noul)]

    def get_question_wording(self, name: str) -> dict[str, object]:
        """Return what question `name` and its condition ask, and which answers pass."""
        question = self.questions[name]
        pass_when = question.pass_when
        return {
            "type": question.type,
            **_serialize_content(question),
            "pass_when": sorted(set(pass_when)) if isinstance(pass_when, list) else pass_when,
            "applies_when": question.applies_when and _serialize_content(self.questions[question.applies_when]),
        }

    def dump_params(self) -> dict[str, Any]:
        """Return the params as rows store them: without each calibration record's `label_filter`."""
        return self._select_records(self.params.dump_explicit_fields(), self.questions)

    def dump_file_params(self) -> dict[str, Any]:
        """Return the params as a params file stores them."""
        records = {name: record.dump_with_filter() for name, record in self.params.calibration.items()}
        return self.dump_params() | ({"calibration": records} if records else {})

    @cached_property
    def stored_json(self) -> str:
        return json.dumps(self.dump_params())

    def matches_params(self, params: object) -> bool:
        """Return whether `params`, which were stored for this evaluator, are equivalent to this rubric's."""
        try:
            return params == self.dump_params() or self.is_equivalent(type(self)(params))
        except InputError:
            return False

    def is_equivalent(self, other: Rubric) -> bool:
        """Return whether both produce the same rows, on which calibration records have no effect."""
        return self._canonical_json == other._canonical_json

    @staticmethod
    def _select_records(params: dict[str, Any], names: Container[str]) -> dict[str, Any]:
        """Return `params` with only the calibration records of the questions in `names`."""
        records = {name: record for name, record in params.pop("calibration", {}).items() if name in names}
        return params | {"calibration": records} if records else params

    @cached_property
    def _canonical_json(self) -> str:
        return json.dumps([self.entrypoint, self.params.model_dump(exclude={"calibration"})], sort_keys=True)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Rubric)
            and self.is_equivalent(other)
            and self.params.calibration == other.params.calibration
        )

    def __hash__(self) -> int:
        return hash(self._canonical_json)


class QuestionRubric(Rubric):
    """Asks questions about a session, with one row per question."""

    entrypoint = "kitaru_jev:evaluate"
    default_name = "typesafe-judge"
    label_unit = SESSION_UNIT
    params: Params

    def __init__(self, params: object) -> None:
        self.params = self.view_params = Params.parse(params)
        self.questions = self.labelled_questions = self.params.questions
        self.row_names, self.state_fields = list(self.questions), self.params.fields

    def build_state(self, session: SessionView) -> State:
        return build_state(Recording.from_view(session), self.params)

    def find_missing_evidence(self, state: State) -> list[str]:
        return sorted({name for question in self.questions.values() for name in find_missing_fields(question, state)})

    def build_requests(self, state: State) -> list[Request]:
        return [(state.fields, add_location_choices(state.fields, self.questions))]

    async def judge_state(self, state: State, judge: Judge) -> list[EvaluationResult]:
        try:
            return (await judge_state(state, self.params, judge))[0]
        except TooLargeError as error:
            return build_unavailable_rows(self.row_names, str(error), state)

    def has_verdicts(self, name: str) -> bool:
        return name in self.questions and self.questions[name].pass_when is not None

    def get_question(self, name: str) -> Question | None:
        return self.questions.get(name)

    def get_row_params(self, row_name: str) -> dict[str, Any]:
        names = filter(None, (row_name, self.questions[row_name].applies_when))
        params = self.params.model_copy(update={"questions": {name: self.questions[name] for name in names}})
        return self._select_records(params.dump_explicit_fields(), [row_name])

    def get_wording(self, row_name: str) -> dict[str, object]:
        return self.get_state_options() | self.get_question_wording(row_name)

    def get_state_options(self) -> dict[str, object]:
        params = self.params
        return {
            **params.model_dump(include={"state", "redact", "compact", "on_missing", "long_context"}),
            "include": params.fields,
            "tools": params.tools and sorted(set(params.tools)),
        }

    def build_calibrated_params(self, thresholds: Mapping[str, Mapping[str, float | None]]) -> dict[str, Any]:
        params = self.dump_params()
        for name, fields in thresholds.items():
            params["questions"][name] |= fields
        return params


async def judge_session(session: SessionView, rubric: Rubric, client: JevClient) -> list[EvaluationResult]:
    try:
        state = await run_in_thread(rubric.build_state, session)
    except TooLargeError as error:
        return build_unavailable_rows(rubric.row_names, str(error), None)
    return await rubric.judge_state(state, create_judge(client, rubric.params))


def _serialize_content(question: Question) -> dict[str, str]:
    """JSON text is compared because, unlike a dict, it preserves label order and distinguishes true from 1."""
    return {
        "instructions": json.dumps(question.instructions),
        "criteria": json.dumps(question.get_criteria_descriptions()),
    }
