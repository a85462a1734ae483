"""`Row`, and the results file: one JSON line per row, and one per session that could not be judged."""

import json
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    PlainValidator,
    StrictBool,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json
lazy from kitaru.api_models.v1.evaluation import EvaluationResponse

from kitaru_jev.errors import InputError
from kitaru_jev.params.model_names import STAND_IN_MODEL, normalize_model_name
from kitaru_jev.params.questions import Noul
from kitaru_jev.storage.files.atomic import read_lines, resolve_symlink
from kitaru_jev.storage.files.params import create_rubric
from kitaru_jev.storage.files.stored_params import Fragment, FragmentIndex, get_fragment_fields, parse_stored_rubric
from kitaru_jev.storage.sessions.digest import shorten_digest
from kitaru_jev.storage.sessions.metadata import SessionMetadata
from kitaru_jev.verdicts.details import RowDetails
from kitaru_jev.verdicts.rows import NOT_APPLICABLE, UNAVAILABLE
from kitaru_jev.verdicts.rubric import Rubric

type Status = Literal["passed", "failed", "held", "measured", "not_applicable", "unavailable", "errors"]
STATUSES: tuple[Status, ...] = ("passed", "failed", "held", "measured", "not_applicable", "unavailable", "errors")
MAX_LOOKAHEAD_LINES = 2000
CHANGED_SESSION_ERROR = "The session changed after it was judged. Judge it again with `kitaru-jev run`."
CHANGED_EXPERIMENT_SESSION_ERROR = (
    "The session changed after it was judged. Run the experiment again with the baseline evaluation mode `force`."
)
_KITARU_FIELDS = {"name", "score", "value", "passed", "explanation", "min_score", "max_score", "target_score"}
# The line number, and the fields of the line.
type Record = tuple[int, dict[str, Any]]


def _parse_params(params: Any) -> Rubric | None:
    if not params or isinstance(params, Rubric):
        return params or None
    return parse_stored_rubric(params) or create_rubric(params)  # which raises the error that the first suppresses


type _StoredDetails = Annotated[
    RowDetails, PlainValidator(lambda stored, info: RowDetails.from_stored(stored, info.data.get("explanation")))
]


class Row(BaseModel):
    """A Kitaru row or, with `error`, a session that has none. An unreadable input line has no `session_id`."""

    model_config = ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)

    session_id: str | None = None
    name: str = ""
    score: FiniteFloat | None = None
    value: str | None = None
    passed: StrictBool | None = None
    explanation: str | None = None
    min_score: float | None = None
    max_score: float | None = None
    target_score: float | None = None
    details: _StoredDetails = Field(default_factory=lambda data: RowDetails.from_stored(None, data.get("explanation")))
    error: str | None = None
    source: str | None = None
    baseline_session_id: str | None = None
    fingerprint: str | None = None
    package_version: str | None = None
    evaluator_name: str | None = None
    evaluator_version: int | None = None
    # The run id, on every line until that run ends, so that no copy of those lines is accepted as a complete run.
    unfinished: str | None = None
    session: SessionMetadata | None = None
    rubric: Annotated[Rubric | None, PlainValidator(_parse_params)] = Field(None, alias="evaluator_params")

    @classmethod
    def from_evaluation(cls, evaluation: EvaluationResponse, **fields: Any) -> Self:
        return cls.model_validate(dict(evaluation) | {"session_id": str(evaluation.session_id)} | fields)

    @property
    def can_pass(self) -> bool:
        """Whether any threshold can pass this row."""
        if self.score is None or self.details.hold_reason not in (None, "undecided"):
            return False
        if self.passed or not self.details.is_decoded:
            return bool(self.passed)
        # If a held row's score passes under its own params, it has lost its hold reason.
        question = self.rubric.get_question(self.name) if self.rubric and self.passed is None else None
        return not (isinstance(question, Noul) and question.pass_when and question.decide(self.score))

    @property
    def can_fail(self) -> bool:
        """Whether any threshold can fail this row or, if its question has no verdicts, whether it is a measurement."""
        if self.score is None or self.details.hold_reason == "may_not_apply":
            return False
        if self.details.is_decoded or self.passed is not None:
            return True
        if self.rubric is None or self.rubric.has_verdicts(self.name):
            return False
        question = self.rubric.get_question(self.name)
        return not (question and question.applies_when)

    def get_status(self, has_verdicts: bool) -> Status:
        if self.error is not None:
            return "errors"
        if self.passed is not None:
            return "passed" if self.passed else "failed"
        if self.score is not None:
            return "held" if has_verdicts else "measured"
        if self.value == UNAVAILABLE:
            return "unavailable"
        return "not_applicable" if self.value == NOT_APPLICABLE else "held"

    def to_dict(self) -> dict[str, Any]:
        """Return the fields of this row's line in a results file."""
        required = {"session_id", "error"} if self.error is not None else {"session_id", *_KITARU_FIELDS}
        session, counts = self.session.to_dict() if self.session else None, self.details.counts
        # A row without an answer does not record whether anything was masked.
        may_be_masked = counts.masked_credentials or counts.masked_personal_data or not self.details.model
        if session and "digest" in session and may_be_masked:
            session["digest"] = shorten_digest(session["digest"])
        encoded = {"details": self.details.to_dict() or None, "session": session}
        values = vars(self) | encoded | {"rubric": None}
        fields = {key: value for key, value in values.items() if key in required or value not in (None, "")}
        return fields | get_fragment_fields(self.rubric, self.name) if self.rubric else fields

    @model_validator(mode="after")
    def _validate_row(self) -> Self:
        if not (self.session_id and self.name and (self.score, self.value) != (None, None)) and self.error is None:
            raise ValueError("it needs a session_id, a name and a score or value, or else an error")
        if self.details.findings:
            self.details = self._verify_findings()
        return self

    def _verify_findings(self) -> RowDetails:
        """Drop findings that contradict `score`. In an undecodable row, a rejected finding stays rejected."""
        details, rubric = self.details, self.rubric
        question = rubric and rubric.get_question(rubric.finding_questions.get(self.name, ""))
        if not (rubric and isinstance(question, Noul)):
            return details if details.is_decoded else replace(details, findings=())
        rate = None if self.score is None else rubric.recompute_rate(self.name, self.score, details)
        if rate and rate.score != self.score:
            return replace(details, findings=(), is_decoded=False)
        if details.is_decoded:
            return details
        findings = (
            answer if answer.p_yes is None or question.decide(answer.p_yes) else answer._replace(can_pass=False)
            for answer in details.findings
        )
        return replace(details, findings=tuple(findings))


def get_row_model(row: Row) -> str | None:
    """Return the normalized name of the model behind `row`. Only the stand-in is identifiable from a refusal."""
    if model := row.details.model:
        return sys.intern(normalize_model_name(model))
    return STAND_IN_MODEL if row.details.is_stand_in_refusal else None


def get_unfinished_paths(path: Path) -> tuple[Path, Path]:
    """Return the file that a run writes until it ends, beside a symlink's target, and where release 0.1.0 put it."""
    return Path(f"{resolve_symlink(path)}.unfinished"), Path(f"{path}.unfinished")


def read_rows(path: Path) -> Iterator[tuple[int, Row]]:
    """Yield each row of a finished run with its line number."""
    for unfinished_path in filter(Path.exists, get_unfinished_paths(path)):
        raise InputError(
            f"The run that writes {path} has not finished ({unfinished_path} exists), so sessions may be absent. "
            "Run it again to resume."
        )
    for (line_number, _), row in parse_rows(path):
        if row.unfinished is not None:
            raise InputError(
                f"{path}, line {line_number} comes from a run that has not finished, so sessions may be absent. "
                "Run it again to resume, and read the file that its --out names."
            )
        yield line_number, row


def parse_rows(path: Path, skip_truncated_last_line: bool = False) -> Iterator[tuple[Record, Row]]:
    """Yield each record with its row, whose rubric has the full params if the file contains all their questions."""
    previous_key: object = None
    session, validate_row = None, Row.__pydantic_validator__.validate_python  # faster than `model_validate`
    for record, fragment in _read_fragments(path, skip_truncated_last_line):
        fields = record[1].copy()
        if fragment:
            fields["evaluator_params"] = fragment.full_rubric or fragment.rubric
        # The rows of a session are adjacent, and share its metadata.
        if (key := (fields.get("session_id"), fields.get("session"))) == previous_key:
            fields["session"] = session
        try:
            row = validate_row(fields)
        except ValidationError as error:
            if "session_id" not in fields and fields.keys() & {"nodes", "messages", "inputs"}:
                raise InputError(
                    f"{path} is a sessions file, not a results file. "
                    "Judge it with `kitaru-jev run PARAMS --sessions FILE --out RESULTS`, and pass RESULTS."
                ) from None
            first = error.errors()[0]
            reason = " ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
            raise _build_line_error(path, record[0], reason) from None
        previous_key, session = key, row.session
        yield record, row


def read_records(path: Path, skip_truncated_last_line: bool = False) -> Iterator[Record]:
    for line_number, line in read_lines(path):
        try:
            fields = _parse_json(line)
        except (ValueError, RecursionError) as error:
            if skip_truncated_last_line and _is_truncated_row(line):
                return
            raise _build_line_error(path, line_number, f"Invalid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise _build_line_error(path, line_number, "Input should be an object")
        yield line_number, fields


def _read_fragments(path: Path, skip_truncated_last_line: bool) -> Iterator[tuple[Record, Fragment | None]]:
    """Yield each record once the other fragments of its params have been read, or are known to be absent."""
    index, pending, is_scanned = FragmentIndex(), deque[tuple[Record, Fragment | None]](), False
    for record in read_records(path, skip_truncated_last_line):
        fragment = index.add_line(record[1])
        if not pending and (is_scanned or fragment is None or fragment.full_rubric):
            yield record, fragment
            continue
        pending.append((record, fragment))
        # The file was filtered or sorted by question. A second pass bounds memory, but a pipe allows only one.
        if len(pending) == MAX_LOOKAHEAD_LINES and path.is_file():
            _scan_fragments(path, index)
            is_scanned = True
        while pending and (is_scanned or (fragment := pending[0][1]) is None or fragment.full_rubric):
            yield pending.popleft()
    index.join_fragments()
    yield from pending


def _scan_fragments(path: Path, index: FragmentIndex) -> None:
    """Index the fragments of the entire file. Only a line that may store a new one is parsed."""
    for _, line in read_lines(path):
        if not line.endswith(index.line_suffixes) and '"params_id"' in line:
            with suppress(ValueError, RecursionError):  # `read_records` reports it
                index.add_line(fields if isinstance(fields := _parse_json(line), dict) else {})
    index.join_fragments()


def _parse_json(line: str) -> Any:
    try:
        return from_json(line, cache_strings="keys")
    except ValueError, TypeError:  # `json` is slower, but accepts the escaped lone surrogates of session metadata
        return json.loads(line.encode())  # `encode` rejects bytes that are not UTF-8


def _is_truncated_row(line: str) -> bool:
    prefixes = '{"session_id": ', '{"unfinished": '
    return not line.endswith("\n") and any(line.startswith(prefix) or prefix.startswith(line) for prefix in prefixes)


def _build_line_error(path: Path, line_number: int, reason: str) -> InputError:
    return InputError(f"{path}, line {line_number} is not a result of `kitaru-jev run --out`: {reason.rstrip('.')}.")
