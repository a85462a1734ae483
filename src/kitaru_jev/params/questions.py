"""The three question types: their params, their SDK requests and the parsing of their answers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator
lazy import typesafe_sdk as sdk

from kitaru_jev.errors import JevError
from kitaru_jev.params.validation import (
    Content,
    NonBlankText,
    ParamsModel,
    StructuredContent,
    Threshold,
    format_content,
    iter_content_texts,
)
from kitaru_jev.text import format_decimal, sort_jsonb_keys, to_decimal

MAX_CHOICE_LABELS = 255
MIN_CONFIDENCE = 0.5
# The maximum difference between jev's probabilities for identical requests.
MAX_REPEAT_DEVIATION = Decimal("0.08")


@dataclass(frozen=True)
class Verdict:
    """A parsed answer. `score_text` formats jev's numbers, and `reason` explains `passed`. Rows store both strings."""

    score: float | None = None
    value: str | None = None
    passed: bool | None = None
    max_score: float | None = None
    score_text: str = ""
    reason: str = ""
    probabilities: dict[Any, float] | None = None


def _parse_number(answer: object, field: str, maximum: float = 1) -> float:
    """Return `field` of `answer`, which must be from 0 to `maximum`. The SDK does not validate ranges."""
    number = getattr(answer, field, None)
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise JevError(f"it has no numeric `{field}`")
    if not 0 <= number <= maximum:
        raise JevError(f"its `{field}` is {number}, outside 0 to {maximum}")
    return abs(float(number))  # -0.0 would print with its sign


def _parse_probabilities(answer: object, option_count: int) -> dict[Any, float]:
    """Return the `probabilities` of `answer`, which a custom judge may omit. jev rounds each to two decimals."""
    probabilities = getattr(answer, "probabilities", None) or {}
    if not all(isinstance(p, int | float) and 0 <= p <= 1 for p in probabilities.values()):
        raise JevError("one of its probabilities is outside 0 to 1")
    total, tolerance = sum(probabilities.values()), 0.005 * option_count + 0.011
    # Only a uniform distribution over hundreds of labels rounds to all zeros, and its confidence is 0.
    if probabilities and not total and (tolerance < 1 or getattr(answer, "confidence", None)):
        raise JevError("its probabilities are all zero")
    if total > 1 + tolerance or (len(probabilities) == option_count and total < 1 - tolerance):
        raise JevError(f"its probabilities sum to {total:.2f}")
    return {key: float(p) for key, p in probabilities.items()}


class _BaseQuestion(ParamsModel):
    instructions: Content = Field(
        description="Write the question as a non-blank string, or as an object or array that contains one."
    )
    applies_when: str | None = Field(
        None, description="Use the id of a noul question that has no pass_when and no applies_when."
    )
    locate: Literal["final_answer", "tool_calls", "conversation"] | None = Field(
        None, description='Set the field in which to locate a failure: "final_answer", "tool_calls" or "conversation".'
    )

    def describe_failure(self) -> str:
        """Return the question with its failing answer, as the premise of a `locate` question. Requires `pass_when`."""
        raise NotImplementedError

    @field_validator("instructions", "criteria", check_fields=False)
    @classmethod
    def _reject_nested_settings(cls, content: object) -> object:
        """An over-indented setting would be parsed as content, and the question would silently gate nothing."""
        for text in iter_content_texts(content) if not isinstance(content, str) else ():
            if text in ("pass_when", "applies_when", "decisive_at", "pass_at", "fail_at"):
                raise ValueError(f"contains the setting {text}. Move it up to the question's level")
        return content

    def get_criteria_descriptions(self) -> Mapping[str, Content | None]:
        """Map each answer to its description in `criteria`, in the order in which they are sent."""
        raise NotImplementedError

    def get_referenced_fields(self) -> list[str]:
        """Return the root of each backticked reference: `tool_calls` for `tool_calls[0].result`."""
        texts = iter_content_texts([self.instructions, self.get_criteria_descriptions()])
        references = (reference for text in texts for reference in re.findall(r"`([^`]*)`", text))
        return list(dict.fromkeys(re.split(r"[.\[]", reference)[0].strip() for reference in references))


def _normalize_yes_no(value: object) -> object:
    word = str(value[0] if isinstance(value, list) and len(value) == 1 else value).strip().lower()
    return {"true": "yes", "false": "no"}.get(word, word)


class NoulCriteria(ParamsModel):
    true: Content | None = None
    false: Content | None = None

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        aliases = {"yes": "true", "no": "false"}
        normalized = {aliases.get(str(_normalize_yes_no(key)), key): text for key, text in data.items()}
        return normalized if len(normalized) == len(data) else data


class Noul(_BaseQuestion):
    """A yes/no question, answered with the probability of yes."""

    type: Literal["noul"]
    criteria: NoulCriteria | None = Field(
        None, description='Describe the yes and no answers: {"true": "...", "false": "..."}.'
    )
    pass_when: (
        Annotated[
            Literal["yes", "no"], BeforeValidator(_normalize_yes_no, json_schema_input_type=Literal["yes", "no"] | bool)
        ]
        | None
    ) = Field(None, description='Set the passing answer, "yes" or "no". Omit it for a score with no verdict.')
    decisive_at: Threshold = Field(0.8, description="Set the minimum probability for a verdict: above 0.5, at most 1.")
    pass_at: Threshold | None = Field(None, description="Set the minimum probability for a pass: above 0.5, at most 1.")
    fail_at: Threshold | None = Field(None, description="Set the minimum probability for a fail: above 0.5, at most 1.")

    @model_validator(mode="after")
    def _validate_thresholds(self) -> Self:
        if self.pass_when is None and (self.pass_at or self.fail_at):
            raise ValueError('pass_at and fail_at require pass_when. Set pass_when to "yes" or "no".')
        return self

    def to_sdk(self) -> sdk.Noul:
        criteria: Any = self.criteria and self.criteria.dump_explicit_fields()
        return sdk.Noul(instructions=self.instructions, criteria=criteria or None)

    def get_answer_verdicts(self) -> dict[str, bool | None]:
        """Map each possible label to whether it passes, or to None without `pass_when`."""
        return {answer: self.pass_when and answer == self.pass_when for answer in ("yes", "no")}

    def get_criteria_descriptions(self) -> dict[str, Content | None]:
        criteria = self.criteria or NoulCriteria()
        return {"yes": criteria.true, "no": criteria.false}

    def describe_failure(self) -> str:
        failing_answer = "no" if self.pass_when == "yes" else "yes"
        description = format_content(self.get_criteria_descriptions()[failing_answer])
        suffix = f": {description}" if description else "."
        return f"Question: {format_content(self.instructions)}\nSuppose that the answer is {failing_answer}{suffix}"

    def get_pass_probability(self, p_yes: float) -> Decimal:
        """Return the probability of the `pass_when` answer, or `p_yes` without `pass_when`."""
        return 1 - to_decimal(p_yes) if self.pass_when == "no" else to_decimal(p_yes)

    def get_hold_band(self) -> tuple[Decimal, Decimal]:
        """Return the highest pass probability that fails and the lowest that passes."""
        return 1 - to_decimal(self.fail_at or self.decisive_at), to_decimal(self.pass_at or self.decisive_at)

    def decide(self, p_yes: float) -> bool | None:
        """Return True for a pass, False for a fail, and None if `p_yes` is inside the hold band."""
        probability, (low, high) = self.get_pass_probability(p_yes), self.get_hold_band()
        return True if probability >= high else False if probability <= low else None

    def parse_answer(self, answer: object) -> Verdict:
        p_yes = _parse_number(answer, "noul")
        score_text = f"p(yes)={format_decimal(p_yes)}"
        if self.pass_when is None:
            return Verdict(p_yes, max_score=1, score_text=score_text)
        passed, (low, high) = self.decide(p_yes), map(format_decimal, self.get_hold_band())
        probability_text = f"p({self.pass_when})={format_decimal(self.get_pass_probability(p_yes))}"
        reason = {
            True: f"pass: {probability_text} is at or above {high}",
            False: f"fail: {probability_text} is at or below {low}",
            None: f"held: {probability_text} is between {low} and {high}",
        }[passed]
        return Verdict(p_yes, passed=passed, max_score=1, score_text=score_text, reason=reason)


class Option(ParamsModel):
    label: NonBlankText
    description: str | StructuredContent | None = None


def _normalize_labels(value: object) -> object:
    labels = value if isinstance(value, list) else [value]
    return [str(label).lower() if isinstance(label, int) else label for label in labels]


class Choice(_BaseQuestion):
    """A question answered with one label from a set."""

    type: Literal["choice"]
    criteria: dict[NonBlankText, str | StructuredContent | None] | list[NonBlankText | Option] = Field(
        description=f"Use 2 to {MAX_CHOICE_LABELS} distinct labels: a map of label to description (or null), "
        'or a list of labels or {"label", "description"} objects.'
    )
    pass_when: (
        Annotated[
            list[str], Field(min_length=1), BeforeValidator(_normalize_labels, json_schema_input_type=list[str] | str)
        ]
        | None
    ) = Field(None, description="List the passing labels. Omit it for a label with no verdict.")

    @field_validator("criteria")
    @classmethod
    def _validate_labels(cls, criteria: dict[str, object] | list[str | Option]) -> object:
        labels = {item.label if isinstance(item, Option) else item for item in criteria}
        if len(labels) != len(criteria):
            raise ValueError("has a duplicate label")
        if not 2 <= len(labels) <= MAX_CHOICE_LABELS:
            raise ValueError(f"has {len(labels)} label(s)")
        return criteria

    @model_validator(mode="after")
    def _validate_pass_when(self) -> Self:
        options = self.get_criteria_descriptions()
        for label in self.pass_when or ():
            if label not in options:
                raise ValueError(f"pass_when names {label!r}, which is not in criteria. Use any of {list(options)}.")
        return self

    def get_criteria_descriptions(self) -> dict[str, Content | None]:
        if isinstance(self.criteria, dict):
            return {label: self.criteria[label] for label in sort_jsonb_keys(self.criteria)}
        return dict(
            (item.label, item.description) if isinstance(item, Option) else (item, None) for item in self.criteria
        )

    def get_answer_verdicts(self) -> dict[str, bool | None]:
        labels = self.get_criteria_descriptions()
        return {label: label in self.pass_when if self.pass_when else None for label in labels}

    def describe_failure(self) -> str:
        answers = "; ".join(
            f"{label} ({format_content(description)})" if description else label
            for label, description in self.get_criteria_descriptions().items()
            if label not in (self.pass_when or ())
        )
        return f"Question: {format_content(self.instructions)}\nSuppose that the answer is one of: {answers}"

    def to_sdk(self) -> sdk.Choice:
        return sdk.Choice(instructions=self.instructions, criteria=self.get_criteria_descriptions())

    def parse_answer(self, answer: object) -> Verdict:
        label, confidence = getattr(answer, "choice", None), _parse_number(answer, "confidence")
        probabilities, options = _parse_probabilities(answer, len(self.criteria)), self.get_criteria_descriptions()
        if not isinstance(label, str) or not options.keys() >= {label, *probabilities}:
            raise JevError("its `choice` or `probabilities` has a label that was not offered")
        max_probability = max(probabilities.values(), default=0.0)
        if to_decimal(max_probability) - to_decimal(probabilities.get(label, 0.0)) > MAX_REPEAT_DEVIATION:
            raise JevError("its `choice` is not the most probable label")
        top_labels = sorted(filter(probabilities.get, options), key=lambda name: -probabilities[name])[:3]
        top_text = ", ".join(f"p({name})={format_decimal(probabilities[name])}" for name in top_labels)
        score_text = f"chose {label} with confidence={format_decimal(confidence)}{top_text and f' ({top_text})'}"
        if self.pass_when is None:
            passed, reason = None, ""
        elif confidence < MIN_CONFIDENCE:
            passed, reason = None, f"held: confidence is under {format_decimal(MIN_CONFIDENCE)}"
        else:
            passed = label in self.pass_when
            reason = f"pass: {label} is in pass_when" if passed else f"fail: {label} is not in pass_when"
        return Verdict(confidence, label, passed, score_text=score_text, reason=reason, probabilities=probabilities)


class Score(_BaseQuestion):
    """A question answered with a position on an ordered scale. It has a score and no verdict."""

    type: Literal["score"]
    criteria: list[Content] = Field(
        min_length=2, max_length=10, description="List 2 to 10 level descriptions, lowest first."
    )

    @property
    def pass_when(self) -> None:
        return None

    def get_answer_verdicts(self) -> dict[str, bool | None]:
        return dict.fromkeys(map(str, range(len(self.criteria))))

    def get_criteria_descriptions(self) -> dict[str, Content | None]:
        return {str(level): text for level, text in enumerate(self.criteria)}

    def to_sdk(self) -> sdk.Score:
        return sdk.Score(instructions=self.instructions, criteria=self.criteria)

    def parse_answer(self, answer: object) -> Verdict:
        max_level = len(self.criteria) - 1
        score, confidence = _parse_number(answer, "score", max_level), _parse_number(answer, "confidence")
        probabilities = _parse_probabilities(answer, max_level + 1)
        if not self.get_criteria_descriptions().keys() >= set(map(str, probabilities)):
            raise JevError("its `probabilities` has a level that is not in criteria")
        possible_levels = [int(level) for level, p in probabilities.items() if p]
        if possible_levels and not min(possible_levels) - 1 < score < max(possible_levels) + 1:
            raise JevError("its `score` is inconsistent with its `probabilities`")
        score_text = f"score={format_decimal(score)} on 0 to {max_level} with confidence={format_decimal(confidence)}"
        return Verdict(score, max_score=max_level, score_text=score_text, probabilities=probabilities)


Question = Annotated[Noul | Choice | Score, Field(discriminator="type")]
