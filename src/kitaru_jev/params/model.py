"""The params of an evaluation: the state options, the model and the questions."""

import re
from collections.abc import Collection
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from kitaru_jev.params.calibration import CalibrationRecord
from kitaru_jev.params.questions import Noul, Question
from kitaru_jev.params.validation import NonBlankText, ParamsModel

_OUTCOME_FIELDS = ("request", "tool_calls", "final_answer")
VIEWS = {
    "outcome": _OUTCOME_FIELDS,
    "conversation": (*_OUTCOME_FIELDS, "system_prompt", "conversation"),
    "full": (*_OUTCOME_FIELDS, "system_prompt", "model_messages"),
}
# A dataset's expected answer. It is in no view, because only an evaluation harness provides it.
REFERENCE_FIELD = "reference_outputs"


def _validate_row_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,253}[A-Za-z0-9])?", name):
        raise ValueError(
            "is not a valid Kitaru row name. Use up to 255 letters, digits, '_', '.' and '-', "
            "starting and ending with a letter or digit"
        )
    return name


QuestionId = Annotated[str, AfterValidator(_validate_row_name)]


class RequestParams(ParamsModel):
    """The params common to all evaluators of this package."""

    schema_url: str | None = Field(
        None, alias="$schema", exclude=True, description="Set the URL or path of the JSON Schema, for editors."
    )
    model: NonBlankText | None = Field(None, description='Set the jev model, such as "jev-1.13.0".')
    redact: bool | list[NonBlankText] = Field(
        True,
        description="Use true to mask credentials and card numbers, false to mask nothing, or a list of additional "
        'presets ("personal", "email", "phone", "iban", "ip") and regular expressions.',
    )
    compact: bool = Field(
        True, description="Use true to deduplicate message history and replace binary blobs, or false."
    )
    long_context: bool | Literal["auto"] = Field(
        False,
        description='Use "auto" to send the long-context header only for a session that is too large without it, '
        "true to send it always, or false.",
    )
    calibration: dict[QuestionId, CalibrationRecord] = Field(
        {}, description="Let `kitaru-jev calibrate --out` write this record of what it calibrated, or remove it."
    )

    def validate_calibrated_names(self, question_names: Collection[str]) -> None:
        """Otherwise a renamed question would keep its thresholds and lose its record."""
        for name in self.calibration:
            if name not in question_names:
                raise ValueError(f"calibration names {name!r}, which is not a question. Rename or remove that entry.")

    @field_validator("redact")
    @classmethod
    def _validate_patterns(cls, redact: bool | list[str]) -> bool | list[str]:
        for number, pattern in enumerate(redact if isinstance(redact, list) else (), 1):
            try:
                re.compile(pattern)
            except (re.error, OverflowError) as error:
                raise ValueError(f"pattern {number} is not a valid regular expression: {error}") from None
        return redact


class Params(RequestParams):
    """Questions for jev about one recorded session."""

    questions: dict[QuestionId, Question] = Field(
        min_length=1, description="Map at least one question id to its question."
    )
    state: Literal["outcome", "conversation", "full"] = Field(
        "outcome", description='Set the view that is sent to jev: "outcome", "conversation" or "full".'
    )
    include: list[str] | None = Field(
        None, min_length=1, description="List the fields of the view to send. Omit it to send all."
    )
    tools: list[NonBlankText] | None = Field(
        None, min_length=1, description="List the tools whose calls are sent. Omit it to send all."
    )
    on_missing: Literal["hold", "judge"] = Field(
        "hold", description='Use "hold" to prevent a pass if a referenced field is null or blank, or "judge".'
    )

    @model_validator(mode="after")
    def _validate_referenced_fields(self) -> Self:
        view = VIEWS[self.state]
        for field in self.include or ():
            if field not in view:
                raise ValueError(f"include names {field!r}, which is not in the {self.state} view. Use any of {view}.")
        # `conversation` is an ordinary word in params written for the other two views.
        unsent_fields = {*view, *VIEWS["full"]}.difference(self.fields)
        for name, question in self.questions.items():
            for field in question.get_referenced_fields():
                if field in unsent_fields:
                    fix = "Add it to include" if field in view else 'Set state to "full"'
                    raise ValueError(f"question {name!r}: references `{field}`, which is not sent. {fix}.")
        return self

    @model_validator(mode="after")
    def _validate_tools(self) -> Self:
        if self.tools and "tool_calls" not in self.fields:
            raise ValueError("tools filters tool_calls, which is not sent. Add it to include.")
        if self.tools and "model_messages" in self.fields:
            raise ValueError('tools cannot take calls out of model_messages. Set state to "conversation".')
        return self

    @model_validator(mode="after")
    def _validate_locate(self) -> Self:
        for name, question in self.questions.items():
            if question.locate and not question.pass_when:
                fix = "Set pass_when, or remove locate"
                raise ValueError(f"question {name!r}: locate applies only to failures. {fix}.")
            if question.locate and question.locate not in self.fields:
                fix = "Add it to include" if question.locate in VIEWS[self.state] else 'Set state to "conversation"'
                raise ValueError(f"question {name!r}: locate names {question.locate}, which is not sent. {fix}.")
        return self

    @model_validator(mode="after")
    def _validate_applies_when(self) -> Self:
        for name, question in self.questions.items():
            if question.applies_when is None:
                continue
            condition = self.questions.get(question.applies_when)
            if not isinstance(condition, Noul) or condition.pass_when or condition.applies_when:
                fix = Noul.model_fields["applies_when"].description
                raise ValueError(f"question {name!r}: applies_when names {question.applies_when!r}. {fix}")
        return self

    @model_validator(mode="after")
    def _validate_calibration(self) -> Self:
        self.validate_calibrated_names(self.questions)
        return self

    @property
    def fields(self) -> list[str]:
        """The state fields that are sent, in the view's order."""
        return [field for field in VIEWS[self.state] if self.include is None or field in self.include]
