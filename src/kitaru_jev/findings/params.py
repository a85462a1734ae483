"""The default questions about findings and reports, and the params that override them."""

from collections.abc import Mapping
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, StringConstraints, ValidationInfo, field_validator, model_validator

from kitaru_jev.params.model import QuestionId, RequestParams
from kitaru_jev.params.questions import MIN_CONFIDENCE, Noul, Question, Score
from kitaru_jev.params.validation import Content, NonBlankText, Proportion
from kitaru_jev.text import to_decimal

DEFAULT_FINDINGS_POINTER = "/findings"
DEFAULT_THRESHOLD = 0.8
DETECTION_METRIC = "objectives_detected_rate"
_METRIC_NAMES = {"duplicate": "finding_unique_rate", "severity": "severity_justified_rate"}

FINDING_QUESTIONS: dict[str, dict[str, Any]] = {
    "genuine": {
        "instructions": "In the light of `evidence`, is `finding` a real problem that is worth reporting?",
        "criteria": {
            "true": "It describes something that is actually wrong and that its owner would want to fix.",
            "false": "It describes intended behaviour, a harmless observation, or a mistake by the reporter.",
        },
    },
    "supported": {
        "instructions": "Does `evidence` show what `finding` claims?",
        "criteria": {
            "true": "The evidence directly shows the claimed behaviour.",
            "false": "The evidence is absent, is about something else, or shows less than the claim.",
        },
    },
    "duplicate": {
        "instructions": "Does any entry of `peers` report the same underlying problem as `finding`?",
        "criteria": {
            "true": "One fix would resolve both the finding and that entry, however each is worded.",
            "false": "Every entry is about a different problem, even if it is of the same kind.",
        },
        "pass_when": "no",
    },
    "severity": {
        "instructions": "Is `finding.severity` in proportion to the harm that `finding` describes?",
        "criteria": {
            "true": "A careful engineer would give this harm about the same severity.",
            "false": "The severity clearly overstates or understates the harm.",
        },
    },
}
REPORT_QUESTIONS: dict[str, dict[str, Any]] = {
    "report_reads_human": {
        "instructions": "How much does `report` read as if a person who did the work wrote it?",
        "criteria": [
            "Machine output: a filled-in template, stock phrases and filler, with no point of view.",
            "Fluent and generic: padded, evenly paced prose that could describe any project.",
            "Mostly plain and specific, with an occasional stock phrase or needless summary.",
            "A practitioner's writing: direct, concrete and shaped by what was found.",
        ],
    }
}

Pointer = Annotated[str, StringConstraints(pattern=r"^(/.*)?$")]


class Acceptance(Noul):
    """A question with a single `threshold`, which accepts or rejects every finding and holds none."""

    threshold: float

    def get_hold_band(self) -> tuple[Decimal, Decimal]:
        return to_decimal(self.threshold), to_decimal(self.threshold)


class FindingsParams(RequestParams):
    """How to grade findings. The pointers apply only to a Kitaru session."""

    findings: Pointer = Field(DEFAULT_FINDINGS_POINTER, description='Point into the output, as in "/findings".')
    evidence: Pointer | None = Field(
        None, description="Point at the shared evidence, if it is not beside the findings."
    )
    report: Pointer | None = Field(None, description='Point at a report to grade it too, as in "/report".')
    objectives: Annotated[list[NonBlankText | dict[str, Any]], Field(min_length=1)] | Pointer | None = Field(
        None, description="List what the agent should find, or point at that list in the session's input."
    )
    threshold: Proportion | dict[str, Proportion] = Field(
        DEFAULT_THRESHOLD,
        description="Say how sure jev must be to accept a finding, from 0 to 1: one number, or a map by question.",
    )
    min_confidence: Proportion = Field(
        MIN_CONFIDENCE, description="Say how confident a match with an objective must be, from 0 to 1."
    )
    floor: Proportion | dict[str, Proportion] | None = Field(
        None, description="Give the lowest passing score from 0 to 1: one for all metrics, or a map by metric."
    )
    questions: dict[QuestionId, Question] = Field({}, description="Map ids to noul questions about a finding.")
    report_questions: dict[QuestionId, Question] = Field({}, description="Map ids to score questions.")
    detection_question: Content = Field(
        "Which option reports the problem described in `objective`?",
        description="Write the question that matches an objective to a finding.",
    )

    @field_validator("questions", "report_questions", mode="before")
    @classmethod
    def _expand_questions(cls, questions: object, info: ValidationInfo) -> object:
        """Accept a question as a string, as an SDK object, or as a dict without `type`."""
        if not isinstance(questions, Mapping):
            return questions
        default_type = "noul" if info.field_name == "questions" else "score"
        expanded = {}
        for name, question in questions.items():
            data = question.model_dump() if isinstance(question, BaseModel) else question
            expanded[name] = {"type": default_type} | (data if isinstance(data, dict) else {"instructions": data})
        return expanded

    @model_validator(mode="after")
    def _validate_questions(self) -> Self:
        for expected_type, questions in ((Noul, self.questions), (Score, self.report_questions)):
            for name, question in questions.items():
                if not isinstance(question, expected_type):
                    raise ValueError(f'question {name!r}: type must be "{expected_type.__name__.lower()}" here.')
                for field in sorted(question.model_fields_set - {"type", "instructions", "criteria", "pass_when"}):
                    raise ValueError(f"question {name!r}: {field} has no effect here. Remove it; use threshold.")
        metrics = [*map(get_metric_name, self.per_finding), DETECTION_METRIC, *self.per_report]
        if len(set(metrics)) < len(metrics):
            raise ValueError(f"two questions share a metric name in {metrics}. Rename one of them.")
        for name in self.threshold if isinstance(self.threshold, dict) else ():
            if name not in self.per_finding:
                raise ValueError(f"threshold names {name!r}, which is not a question. Use {list(self.per_finding)}.")
        self.validate_calibrated_names(self.per_finding)
        return self

    @cached_property
    def per_finding(self) -> dict[str, Noul]:
        questions = {}
        for name in {**FINDING_QUESTIONS, **dict.fromkeys(sorted(self.questions))}:
            default = FINDING_QUESTIONS.get(name, {})
            fields = self.questions[name].dump_explicit_fields() if name in self.questions else default
            questions[name] = Noul.parse({"type": "noul", "pass_when": default.get("pass_when", "yes"), **fields})
        return questions

    @cached_property
    def per_report(self) -> dict[str, Score]:
        overrides = {name: question.dump_explicit_fields() for name, question in sorted(self.report_questions.items())}
        return {name: Score.parse({"type": "score", **data}) for name, data in (REPORT_QUESTIONS | overrides).items()}

    def get_threshold(self, question: str) -> float:
        return self.threshold.get(question, DEFAULT_THRESHOLD) if isinstance(self.threshold, dict) else self.threshold

    @cached_property
    def acceptances(self) -> dict[str, Acceptance]:
        return {
            name: Acceptance.parse(question.dump_explicit_fields() | {"threshold": self.get_threshold(name)})
            for name, question in self.per_finding.items()
        }

    def get_floor(self, metric: str) -> float | None:
        return self.floor.get(metric) if isinstance(self.floor, dict) else self.floor


def get_metric_name(question: str) -> str:
    return _METRIC_NAMES.get(question, f"finding_{question}_rate")
