"""Parse a CSV cell or a free-text answer into a question's label."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kitaru_jev.params.questions import Question, Score
from kitaru_jev.params.validation import format_content

type LabelKind = Literal["pass", "fail", "answer", "uncertain", "missing", "n/a", "unlabelled"]

_KIND_BY_VERDICT: dict[bool | None, LabelKind] = {True: "pass", False: "fail", None: "answer"}
_VERDICT_WORDS: dict[LabelKind, tuple[str, ...]] = {"pass": ("pass", "absent"), "fail": ("fail", "present")}
_SYNONYMS = {"yes": ("y", "yep", "yeah", "true"), "no": ("n", "nope", "false")}
# Separates a label from its reason: "yes, ...", "2 - ...", "refund (...)".
_REASON_SEPARATOR = r"[.!,;:]*$|[.!,;:]+\s|,(?=[a-z])|\s+-+\s|\s*[\u2013\u2014(\n]|\s+because\b"
# A sentence may follow yes or no without a separator: "no it does not", but not "no idea".
_SENTENCE_START = r"\s+(?:it|the|this|that|there|they|he|she|we|since)\b"
_CLAUSE_END = r"\s*(?:$|[.,;:!)\n]|(?:for|on|if|in|to|and|or|but|it|too)\b)"
_HEDGE = re.compile(
    r"\b(?:maybe|perhaps|probably|possibly|might|guess|unsure|uncertain|unclear|ambiguous|borderline|depends|dunno|idk"
    r"|partly|partially|somewhat|(?:sort|kind) of(?! \w)|i think|i mean|not really|second thought|scratch that"
    r"|no (?:idea|clue)|(?:hard|difficult|impossible|way) to (?:say|tell|know|judge)|either way|or not)\b"
    r"|(?:\bnot|n't)(?: [\w%]+){0,2} (?:sure|certain|know)\b"
    r"|\b(?:can't|cannot|can not|couldn't) (?:\w+ )?(?:tell|say|judge)\b"
    r"|^\W*(?:wait|actually|or|and no|idea)\b|\?(?![\"'\u201d])"
)


class Label(NamedTuple):
    """`answer` is the expected answer, if the label states it: yes or no, a choice, or a level."""

    kind: LabelKind
    answer: str | None = None


UNCERTAIN, MISSING, NOT_APPLICABLE, UNLABELLED = Label("uncertain"), Label("missing"), Label("n/a"), Label("unlabelled")


@dataclass(frozen=True)
class LabelParser:
    """`labels_by_text` has every accepted spelling. The first spelling of a label is its canonical one."""

    labels_by_text: dict[str, Label]

    def parse(self, text: str) -> Label | None:
        return self.labels_by_text.get(text) or self.labels_by_text.get(text.casefold())

    def format_label(self, label: Label) -> str:
        return next(text for text, candidate in self.labels_by_text.items() if candidate == label)

    def list_suggestions(self) -> list[str]:
        canonical = [self.format_label(label) for label in dict.fromkeys(self.labels_by_text.values())]
        return canonical + [word for word in ("pass", "fail") if word in self.labels_by_text and word not in canonical]


def get_answer_labels(question: Question) -> dict[str, Label]:
    verdicts = question.get_answer_verdicts()
    return {answer: Label(_KIND_BY_VERDICT[verdict], answer) for answer, verdict in verdicts.items()}


def build_label_parser(question: Question | None, has_verdicts: bool) -> LabelParser:
    """An answer of `question` shadows a keyword with the same spelling, which is then written in parentheses."""
    answers = get_answer_labels(question) if question else {}
    spellings = _add_level_spellings(question, answers) if isinstance(question, Score) else _add_casefolded(answers)
    keywords = {"uncertain": UNCERTAIN, "missing": MISSING, "n/a": NOT_APPLICABLE, "not_applicable": NOT_APPLICABLE}
    if has_verdicts:
        for kind, words in _VERDICT_WORDS.items():
            implied = [label for label in answers.values() if label.kind == kind]
            keywords |= dict.fromkeys(words, implied[0] if len(implied) == 1 else Label(kind))
    keywords = {f"({word})" if word in spellings else word: label for word, label in keywords.items()}
    return LabelParser(spellings | keywords)


def parse_free_text(text: str, parser: LabelParser) -> Label | None:
    """Return the label that `text` starts with, unless the remainder hedges or states another label."""
    if label := parser.parse(text):
        return label
    text = text.casefold().replace("\u2019", "'").replace("*", "").strip()
    text = re.sub(r"^([\"'`])(.+?)\1", r"\2", text)
    labels = {word: label for word, label in parser.labels_by_text.items() if word == word.casefold()}
    for word, synonyms in _SYNONYMS.items():
        if word in labels:
            labels = dict.fromkeys(synonyms, labels[word]) | labels
    for word in sorted(labels, key=len, reverse=True):
        separator = f"{_REASON_SEPARATOR}|{_SENTENCE_START}" if word in _SYNONYMS else _REASON_SEPARATOR
        if re.match(rf"{re.escape(word)}(?:{separator})", text):
            label, remainder = labels[word], text[len(word) :]
            is_range = word[-1:].isdigit() and re.match(r"\W*\d", remainder)
            return None if is_range or _HEDGE.search(remainder) or _has_other_label(remainder, label, labels) else label
    return None


def _add_casefolded(answers: dict[str, Label]) -> dict[str, Label]:
    return answers | {text.strip().casefold(): answers[text] for text in answers if text.casefold() not in answers}


def _add_level_spellings(question: Score, answers: dict[str, Label]) -> dict[str, Label]:
    prefixed = {f"level {level}": label for level, label in answers.items()}
    descriptions = {
        format_content(text).strip().casefold(): answers[str(level)] for level, text in enumerate(question.criteria)
    }
    # If the descriptions are "1" to "5", then 3 is ambiguous: the index of one level and the description of another.
    if any(answers.get(text, label) != label for text, label in descriptions.items()):
        return prefixed
    decimals = {f"{level}{point}0": label for level, label in answers.items() for point in ".,"}
    return answers | prefixed | decimals | descriptions


def _has_other_label(text: str, label: Label, labels: dict[str, Label]) -> bool:
    """A word counts as a label only at the end of a clause: "yes, and no", but not "yes, no tool says so"."""
    other_words = (word for word, other in labels.items() if other != label and word not in ("absent", "present"))
    return any(re.search(rf"(?<![\w']){re.escape(word)}{_CLAUSE_END}", text) for word in other_words)
