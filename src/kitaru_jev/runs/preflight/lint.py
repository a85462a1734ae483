"""Warn about question wording that TypeSafe documents as unreliable, and about likely mistakes in params."""

import re
from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches
from typing import NamedTuple

from kitaru_jev.params.model import REFERENCE_FIELD, VIEWS
from kitaru_jev.params.questions import Choice, Noul, Question, Score
from kitaru_jev.params.redact import REDACT_PRESETS, is_unsupported_preset, parse_redact
from kitaru_jev.text import iter_strings
from kitaru_jev.verdicts.calibration import list_calibration_warnings
from kitaru_jev.verdicts.rubric import Rubric

_NEGATION = r"(?:not|never|no|\w+n['\u2019]t|cannot|without|fail(?:s|ed)? to|neither)"
_AUXILIARY_VERB = r"(?:does|do|did|is|are|was|were|has|have|can|will|should)"
_QUANTITY = r"(?:amount|price|total|number|sum|cost|fee|figure|quantity|balance|date|deadline|duration|time)s?"
_WORDING_RULES = {
    "counting": (
        r"\bhow many\b|\bcount (?:the|how|of|all)\b|\bthe number of (?!days|weeks|hours)|\b(?:twice|more than once)\b"
        r"|\b(?:(?:more|fewer|less) than|at (?:least|most)|exactly) (?:\d+|two|three|four|five|six"
        r"|ten) (?!days|hours|weeks)[a-z`]",
        "jev is unreliable at counting. Count in code.",
    ),
    "arithmetic": (
        r"\b(?:minus|plus|sum of|add(?:s|ed)? up|multipl(?:y|ied)|divided by|subtract\w*|percent(?:age)? of|average of"
        r"|correctly (?:calculated|computed))\b|\d\s*[+*/]\s+\d|% of",
        "jev does not do arithmetic. Compute it in code.",
    ),
    "comparison": (
        rf"\b{_QUANTITY}\b[^.?]{{0,60}}\b(?:match(?:es)?|equals?|exceeds?|before|after|within|inside|above|below"
        r"|over|under)\b"
        r"|\b(?:greater|less|higher|lower|larger|smaller|earlier|later|longer|shorter) than\b|\bwithin \d"
        r"|\bmore than [$€£]\d",
        "jev is unreliable at comparing numbers and dates. Compare them in code.",
    ),
    "double-negative": (
        rf"\b{_NEGATION}\b(?: [\w`]+){{0,3}} (?:{_NEGATION}|lack\w*|omit\w*|un(?:true|clear|helpful|supported|able)"
        r"|in(?:correct|accurate))\b",
        "jev misreads double negatives. Phrase the question positively, and set `pass_when`.",
    ),
    "explanation": (
        r"(?:^|[.?!,:] *|\band |\bplease )(?:explain|justify|describe|why|give (?:a"
        r"|your) reason\w*)\b|\byour reasoning\b",
        "jev returns probabilities, not explanations. Ask only for the decision.",
    ),
}
_TWO_CONDITIONS = (
    rf"\b(?:and|or|but),? (?:also\b|{_AUXILIARY_VERB}\b)|\bboth\b|\?.+\?|\b(?:is|was|are) (?:the )?[\w`]+ \w+ and \w+\?"
    rf"|\b(?:does|did) (?:the )?[\w`]+ \w+(?: [\w`]+){{0,3}} and (?!`)\w+"
)
_FALLBACK_CHOICE = r"other|none|unknown|unclear|unsure|neither|else|no[ _-]|not[ _-]|n/?a\b|cannot"
_RELATIVE_LEVEL = (
    r"\b(?:previous|next|above|below|last|former) (?:level|one|option)|\blevel \d|\b(?:better|worse) than\b"
    r"|\b(?:same as|as) (?:above|before)"
)


class LintWarning(NamedTuple):
    question: str | None
    rule: str
    message: str


def lint_params(rubric: Rubric) -> list[LintWarning]:
    params, fields = rubric.params, rubric.state_fields
    warnings = [
        LintWarning(name, rule, message)
        for name, question in rubric.questions.items()
        for rule, message in (*_lint_wording(question), *_lint_structure(question), *_lint_fields(question, fields))
    ]
    warnings += (LintWarning(name, "stale-calibration", message) for name, message in list_calibration_warnings(rubric))
    if rubric.view_params and (unused := _find_unused_fields(rubric.questions.values(), fields)):
        message = f"No question names {', '.join(unused)}, and unused fields reduce jev's accuracy. Set `include`."
        warnings.append(LintWarning(None, "unused-field", message))
    if not params.model or params.model.endswith("latest"):
        message = '`model` is not pinned, so a new release of jev can change verdicts. Set "model": "jev-1.13.0".'
        warnings.append(LintWarning(None, "unpinned-model", message))
    for entry in filter(is_unsupported_preset, parse_redact(params.redact)[1]):
        message = (
            f"redact has no preset {entry!r}, so it masks that literal text, and the data itself is sent. "
            f"The presets are {', '.join(REDACT_PRESETS)} and personal. For other data, write a regular expression."
        )
        warnings.append(LintWarning(None, "no-such-preset", message))
    return warnings


def _find_unused_fields(questions: Collection[Question], fields: Sequence[str]) -> list[str]:
    """A question that references none of `fields` may depend on any of them."""
    references = [set(question.get_referenced_fields()) for question in questions]
    if any(names.isdisjoint(fields) for names in references):
        return []
    # The request and the answer are the context of every question.
    used = {"request", "final_answer"}.union(*references)
    # Without backticks, a question can use the system prompt and not be held for a session that has none.
    if _search_strings("system prompt", [[each.instructions, each.get_criteria_descriptions()] for each in questions]):
        used.add("system_prompt")
    return [field for field in fields if field not in used]


def _search_strings(pattern: str, content: object) -> re.Match[str] | None:
    return next(filter(None, (re.search(pattern, text, re.I) for text in iter_strings(content))), None)


def _lint_wording(question: Question) -> Iterator[tuple[str, str]]:
    for rule, (pattern, message) in _WORDING_RULES.items():
        if match := _search_strings(pattern, question.instructions):
            yield rule, f"{match[0].strip()!r}: {message}"


def _lint_structure(question: Question) -> Iterator[tuple[str, str]]:
    match question:
        case Noul() if _search_strings(f"(?s){_TWO_CONDITIONS}", question.instructions):
            yield "two-conditions", "This looks like two conditions with one probability. Split it into two questions."
        case Choice() if not any(re.match(_FALLBACK_CHOICE, label, re.I) for label in question.get_answer_verdicts()):
            if {label.lower() for label in question.get_answer_verdicts()} != {"yes", "no"}:
                yield "no-way-out", "jev must choose a label even if none applies. Add `other` or `none` to `criteria`."
        case Score() if any(not _search_strings(r"[^\W\d]", level) for level in question.criteria):
            yield "bare-levels", "jev cannot interpret a level that is only a number. Describe each level."
        case Score() if _search_strings(_RELATIVE_LEVEL, question.criteria):
            yield "relative-levels", "A level refers to another level. Describe each level independently."


def _lint_fields(question: Question, fields: Sequence[str]) -> Iterator[tuple[str, str]]:
    all_fields = list({*fields, *VIEWS["full"], *VIEWS["conversation"]})
    for name in question.get_referenced_fields():
        if name == REFERENCE_FIELD:
            yield "near-miss", f"`{name}` is sent only by create_jev_evaluator. A recorded session has none."
        for closest in get_close_matches(name.lower(), all_fields, n=1, cutoff=0.8) if name not in fields else ():
            hint = f"Did you mean `{closest}`?" if closest != name else "Set `state` to a view that has it."
            yield "near-miss", f"`{name}` is not a field that is sent. {hint}"
