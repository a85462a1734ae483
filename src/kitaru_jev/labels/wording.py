"""The record of the wording that a label answered, and the translation of its answer to another wording."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Self
from urllib.parse import quote, unquote

from kitaru_jev.labels.parsing import UNLABELLED, Label, LabelParser, build_label_parser, parse_free_text
from kitaru_jev.params.questions import Question, Score
from kitaru_jev.params.validation import format_content

_MAX_CELL_LENGTH = 32_000  # Excel's limit is 32,767
_ID = "w[0-9a-f]{10}"
_RECORD = re.compile(rf"({_ID})(?: pass=(\S+))?(?: confirmed=({_ID}(?:\+{_ID})*))?(?: (\{{.*))?", re.I | re.S)


@dataclass(frozen=True)
class Wording:
    """What a labeller was asked, and which answers passed. Thresholds, `locate`, the view and the model are excluded.

    `confirmed` has the ids of the later wordings to which the label also applies. `text` is the wording as JSON. Only
    one cell of a file stores it, so it is empty if that row was deleted. `is_inferred` marks the wording of a label
    that has no record in a column that has records. Its `id` is empty if they name several wordings.
    """

    id: str
    passing: tuple[str, ...] = ()
    confirmed: tuple[str, ...] = ()
    text: str = ""
    is_inferred: bool = False

    @classmethod
    def from_question(cls, question: Question, condition: Question | None) -> Self:
        passing = tuple(sorted(answer for answer, passes in question.get_answer_verdicts().items() if passes))
        fields = _serialize_question(question) | {"type": question.type, "pass_when": passing}
        if condition:
            fields["applies_when"] = _serialize_question(condition)
        # ASCII, because Excel's plain CSV format drops the characters that its code page lacks.
        text = json.dumps(fields, sort_keys=True)
        return cls(f"w{hashlib.sha256(text.encode()).hexdigest()[:10]}", passing, text=text)

    @property
    def is_ambiguous(self) -> bool:
        return not self.id

    @property
    def latest_id(self) -> str:
        return self.confirmed[-1] if self.confirmed else self.id

    @cached_property
    def fields(self) -> dict[str, Any]:
        """The parsed `text`. Empty if that is missing, truncated or edited."""
        is_intact = self.id == f"w{hashlib.sha256(self.text.encode(errors='replace')).hexdigest()[:10]}"
        return json.loads(self.text) if is_intact else {}

    def applies_to(self, current: Wording) -> bool:
        return current.id == self.id or current.id in self.confirmed

    def confirm(self, current: Wording) -> Self:
        return replace(self, confirmed=(*self.confirmed, current.id))

    def format_record(self, with_text: bool = False) -> str:
        """Return, for example, `w3fa9c2d1e0 pass=no`. A spreadsheet reads that as neither a number nor a formula."""
        passing = "+".join(quote(answer, safe="") for answer in self.passing)
        confirmed = "+".join(self.confirmed)
        parts = self.id, passing and f"pass={passing}", confirmed and f"confirmed={confirmed}", with_text and self.text
        return " ".join(part for part in parts if part)[:_MAX_CELL_LENGTH]

    def describe(self) -> str:
        if not (fields := self.fields):
            text = self.text or "(the row with its text is no longer in the file)"
            return f"{text} Passes when: {', '.join(self.passing)}." if self.passing else text
        parts = [_describe_question(fields)]
        if condition := fields.get("applies_when"):
            parts.append(f"Applies when: {_describe_question(condition)}")
        return " ".join([*parts, f"Passes when: {', '.join(self.passing)}."] if self.passing else parts)


@lru_cache(maxsize=1024)
def parse_wording_record(text: str) -> Wording | None:
    """Invert `Wording.format_record`. Return None if `text` is not a record."""
    if not (match := _RECORD.fullmatch(text)):
        return None
    passing, confirmed = (tuple(filter(None, (group or "").split("+"))) for group in match.group(2, 3))
    return Wording(match[1].lower(), tuple(map(unquote, passing)), tuple(map(str.lower, confirmed)), match[4] or "")


def infer_wording(records: Collection[Wording]) -> Wording | None:
    """Return the wording of the labels that have no record, in a column that has `records`."""
    if not records:
        return None
    first = next(iter(records))
    if any(record.confirmed or record.passing != first.passing for record in records):
        return Wording("", is_inferred=True)
    if any(record.id != first.id for record in records):
        return Wording("", first.passing, is_inferred=True)
    return replace(first, is_inferred=True)


def get_wording(name: str, questions: Mapping[str, Question]) -> Wording:
    return Wording.from_question(questions[name], questions.get(questions[name].applies_when or ""))


class LabelReader:
    """Parses the answers that were given under any wording into labels of `question`, whose wording is `wording`."""

    def __init__(self, question: Question | None, condition: Question | None, has_verdicts: bool) -> None:
        self.question, self.parser = question, build_label_parser(question, has_verdicts)
        self.wording = Wording.from_question(question, condition) if question else None
        self._answer_parser, self._keyword_parser = build_label_parser(question, False), build_label_parser(None, True)
        self._labels = {label.answer: label for label in self.parser.labels_by_text.values() if label.answer}

    @classmethod
    def from_questions(cls, name: str, questions: Mapping[str, Question]) -> Self:
        question = questions[name]
        return cls(question, questions.get(question.applies_when or ""), question.pass_when is not None)

    def is_current(self, wording: Wording | None) -> bool:
        """Whether a label with the record `wording` counts. One without a record does."""
        return wording is None or self.wording is None or wording.applies_to(self.wording)

    def is_translated(self, wording: Wording | None) -> bool:
        return wording is not None and self.wording is not None and wording.id != self.wording.id

    def read(self, text: str, wording: Wording | None, is_free_text: bool = False) -> Label | None:
        """Return None if `text` is not a label, and UNLABELLED if it has no equivalent under the current wording."""

        def parse_text(parser: LabelParser) -> Label | None:
            return parse_free_text(text, parser) if is_free_text else parser.parse(text)

        if wording is None or not self.is_translated(wording):
            return parse_text(self.parser)
        if wording.is_ambiguous and not wording.passing:  # an answer's verdict is unknown, unlike a keyword's
            keyword = self._keyword_parser.parse(text)
            return self._translate_keyword(keyword) if keyword else UNLABELLED
        answers = wording.fields.get("answers") or [*wording.passing, *self._labels]
        spelling = text.casefold().removeprefix("level ") if isinstance(self.question, Score) else text.casefold()
        matches = [text] if text in answers else [answer for answer in answers if answer.strip().casefold() == spelling]
        if matches:
            return self._translate_answer(matches[0], wording)
        label = self._keyword_parser.parse(text.strip("()")) or parse_text(self._answer_parser)
        if label := label or parse_text(self._keyword_parser):
            return self._translate_answer(label.answer, wording) if label.answer else self._translate_keyword(label)
        # Without the list of the earlier answers, an unknown cell is taken for one that has since been removed.
        return None if is_free_text or wording.fields else self._translate_answer(text, wording)

    def _translate_answer(self, answer: str, wording: Wording) -> Label:
        """Keep the verdict of `answer`, and `answer` itself if it still has that verdict."""
        label = self._labels.get(self._find_level(answer, wording) if isinstance(self.question, Score) else answer)
        if not (wording.passing and self.wording and self.wording.passing):
            return label or UNLABELLED
        verdict = Label("pass" if answer in wording.passing else "fail")
        return label if label and label.kind == verdict.kind else self._translate_keyword(verdict)

    def _translate_keyword(self, label: Label) -> Label:
        if label.kind not in ("pass", "fail"):
            return label
        if not (self.wording and self.wording.passing):
            return UNLABELLED
        # Of a choice's options, even the only one with this verdict may not be what the labeller meant.
        is_noul = self.question is not None and self.question.type == "noul"
        return next(each for each in self._labels.values() if each.kind == label.kind) if is_noul else label

    def _find_level(self, level: str, wording: Wording) -> str:
        """Return the level with the same description, or else the same level of a scale of the same length."""
        assert self.wording
        before, after = wording.fields.get("answers"), self.wording.fields["answers"]
        if not before:
            return level
        matches = [other for other, description in after.items() if description == before.get(level)]
        if matches and level not in matches:
            return str(matches[0])
        return level if matches or before.keys() == after.keys() else ""


def _serialize_question(question: Question) -> dict[str, Any]:
    """Whitespace is normalized, since a YAML block and a JSON string of one text differ in it."""
    answers = question.get_criteria_descriptions()
    return {
        "instructions": " ".join(format_content(question.instructions).split()),
        "answers": {answer: " ".join(format_content(text).split()) for answer, text in answers.items()},
    }


def _describe_question(fields: Mapping[str, Any]) -> str:
    if fields["answers"] == {"yes": "", "no": ""}:
        return str(fields["instructions"])
    answers = (f"{answer}: {text}" if text else answer for answer, text in fields["answers"].items())
    return f"{fields['instructions']} ({'; '.join(answers)})"
