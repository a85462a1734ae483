"""Send the questions about a state in one request, and validate the answers."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched
from typing import Any

from kitaru_jev.errors import JevError, RefusedError, TooLargeError
from kitaru_jev.params.questions import MAX_CHOICE_LABELS, Choice, Option, Question, Verdict
from kitaru_jev.text import sort_jsonb_keys, truncate_middle
from kitaru_jev.verdicts.details import Location
lazy from kitaru_jev.jev import Judge
lazy from kitaru_jev.jev.judge import ask_judge
lazy from kitaru_jev.state.locations import list_locations

MAX_LOCATION_COUNT = 3
MIN_LOCATION_PROBABILITY = 0.03
MAX_STORED_QUOTE_LENGTH = 240
# The longest question counts against the state's token limit, and all questions together against twice that limit.
MAX_TOTAL_OPTION_LENGTH = 24_000
MIN_OPTION_LENGTH, MAX_OPTION_LENGTH = 60, 400
_LOCATION_NOUNS = {
    "final_answer": "part of `final_answer`",
    "tool_calls": "entry of `tool_calls`",
    "conversation": "message from the assistant in `conversation`",
}
# This option goes last, because jev favours the first option.
_NO_LOCATION = Option(label="none", description="None of the places above shows it.")

type Request = tuple[dict[str, Any], Mapping[str, Question]]


@dataclass(frozen=True)
class Reply:
    """The validated answers to one request."""

    verdicts: dict[str, Verdict]
    model: str
    input_tokens: int | None
    locations: dict[str, tuple[Location, ...]]
    long_context: bool


async def request_verdicts(judge: Judge, fields: dict[str, Any], questions: Mapping[str, Question]) -> Reply:
    """Send one request. Raise JevError unless every question has a valid answer."""
    locators, long_context = _build_locators(fields, questions), getattr(judge, "long_context", False)
    try:
        answers = await _request_answers(judge, fields, questions, locators)
    except TooLargeError:
        if long_context != "auto" or not hasattr(judge, "with_settings"):
            raise
        return await request_verdicts(judge.with_settings(long_context=True), fields, questions)
    return Reply(
        verdicts={name: _parse_answer(name, question, answers) for name, question in questions.items()},
        model=str(getattr(answers, "model", None) or getattr(judge, "model", None) or "unknown model"),
        input_tokens=getattr(getattr(answers, "usage", None), "input_tokens", None),
        locations={name: locator.parse_locations(answers) for name, locator in locators.items()},
        long_context=long_context is True,
    )


def add_location_choices(fields: dict[str, Any], questions: Mapping[str, Question]) -> Mapping[str, Question]:
    """Return all questions of a request: `questions`, and the choices that `locate` adds."""
    return {**questions, **_collect_choices(_build_locators(fields, questions))}


def to_sdk_questions(questions: Mapping[str, Question]) -> dict[str, Any]:
    return {name: questions[name].to_sdk() for name in sort_jsonb_keys(questions)}


class _Locator:
    """The choices that `locate` adds for one question: several if the locations exceed `MAX_CHOICE_LABELS`."""

    def __init__(self, name: str, question: Question, fields: dict[str, Any]) -> None:
        assert question.locate is not None
        locations = list_locations(fields, question.locate)
        self._by_label = {location.name.replace(" ", "_"): location for location in locations}
        max_length = min(max(MAX_TOTAL_OPTION_LENGTH // max(len(locations), 1), MIN_OPTION_LENGTH), MAX_OPTION_LENGTH)
        options = [
            Option(label=label, description=truncate_middle(location.quote, max_length))
            for label, location in self._by_label.items()
        ]
        noun = _LOCATION_NOUNS[question.locate]
        instructions = f"{question.describe_failure()}\nWhich {noun} shows that most directly?"
        # A question id cannot contain a colon, so these ids cannot collide with one.
        self.choices = {
            f"{name}:where:{number}": Choice(type="choice", instructions=instructions, criteria=[*batch, _NO_LOCATION])
            for number, batch in enumerate(batched(options, MAX_CHOICE_LABELS - 1, strict=False), 1)
        }

    def parse_locations(self, answers: Mapping[str, Any]) -> tuple[Location, ...]:
        """Return the most probable locations. A choice whose answer is invalid or "none" contributes none."""
        probabilities: dict[str, float] = {}
        for name, choice in self.choices.items():
            with suppress(JevError):
                verdict = choice.parse_answer(answers.get(name))
                if verdict.value != _NO_LOCATION.label:
                    probabilities |= verdict.probabilities or {}
        candidates = [
            Location(location.name, truncate_middle(location.quote, MAX_STORED_QUOTE_LENGTH), probability)
            for label, location in self._by_label.items()
            if (probability := probabilities.get(label, 0)) >= MIN_LOCATION_PROBABILITY
        ]
        return tuple(sorted(candidates, key=lambda location: -location.probability)[:MAX_LOCATION_COUNT])


def _build_locators(fields: dict[str, Any], questions: Mapping[str, Question]) -> dict[str, _Locator]:
    return {name: _Locator(name, question, fields) for name, question in questions.items() if question.locate}


def _collect_choices(locators: dict[str, _Locator]) -> dict[str, Choice]:
    return {name: choice for locator in locators.values() for name, choice in locator.choices.items()}


async def _request_answers(
    judge: Judge, fields: dict[str, Any], questions: Mapping[str, Question], locators: dict[str, _Locator]
) -> Mapping[str, Any]:
    """Retry a rejected request without `locators`, so that they never cost a verdict or require long context."""
    choices = _collect_choices(locators)
    try:
        return await ask_judge(judge, fields, to_sdk_questions({**questions, **choices}))
    except TooLargeError, RefusedError:
        if not choices:
            raise
        return await ask_judge(judge, fields, to_sdk_questions(questions))


def _parse_answer(name: str, question: Question, answers: Mapping[str, Any]) -> Verdict:
    try:
        if name not in answers:
            raise JevError("it is missing from the response")
        return question.parse_answer(answers[name])
    except JevError as error:
        raise JevError(
            f"The answer to {question.type} question {name!r} is invalid: {error}. "
            "Check that the server at TYPESAFE_BASE_URL implements TypeSafe's API."
        ) from None
