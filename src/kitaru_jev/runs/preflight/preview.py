"""Build the requests for a session without sending them, and estimate their size."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kitaru.task.evaluator import SessionView
from pydantic_core import to_json, to_jsonable_python

from kitaru_jev.errors import MAX_REQUEST_BYTES, InputError, TooLargeError
from kitaru_jev.jev.limits import RequestSize
from kitaru_jev.masking import mask
from kitaru_jev.params.questions import Question
from kitaru_jev.runs.preflight.size_advice import TokenBreakdown
from kitaru_jev.storage.sessions.readers import UnreadableSession
from kitaru_jev.transcript import Recording, Source, TranscriptNote
from kitaru_jev.verdicts.requests import to_sdk_questions
from kitaru_jev.verdicts.rubric import Rubric


@dataclass
class Diagnostic:
    """`what` is a rule name or a note about the value at `pointer` in the recording."""

    what: str
    node_id: str | None
    pointer: str


@dataclass
class Preview:
    """`read_by` has the rules that selected `request` and `final_answer`."""

    session_id: str
    state: Any
    missing: list[str]
    masked: list[str]
    personal_data: list[str]
    blobs: int
    bytes: int
    estimated_tokens: int
    likely_too_large: bool
    tokens: TokenBreakdown | None
    read_by: dict[str, Diagnostic]
    dropped_by_recorder: list[Diagnostic]
    left_out: list[Diagnostic]
    unrecognised: list[Diagnostic]


def build_preview(session: SessionView, rubric: Rubric) -> Preview | UnreadableSession:
    session_id = str(session.session.id)
    try:
        state = rubric.build_state(session)
    except (InputError, TooLargeError) as error:
        return UnreadableSession(session_id, str(error), session_id)
    requests, transcript = rubric.build_requests(state), state.transcript
    bodies = [{"state": fields, "questions": _dump_questions(questions)} for fields, questions in requests]
    byte_counts = [len(to_json(body)) for body in bodies]
    min_sizes = sizes = [RequestSize.from_request(body["state"], body["questions"]) for body in bodies]
    # An oversized request is retried without the `locate` questions, so they never make a session too large.
    if any(question.locate for question in rubric.questions.values()):
        min_sizes = [RequestSize.from_request(state.fields, _dump_questions(rubric.questions))]
    long_context = bool(rubric.params.long_context)
    exceeds_limits = any(size.has_too_many_tokens(long_context) or size.is_too_deep for size in min_sizes)

    extracted = {"request": transcript.request, "final_answer": transcript.answer} if transcript else {}
    rules = {name: TranscriptNote(value.rule, value.source) for name, value in extracted.items()}
    unrecognised = transcript.unrecognised if transcript else ()
    # A note can contain a recorded key, which may be a credential that only the rest of the session identifies.
    notes = *state.gaps, *state.left_out, *unrecognised, *rules.values()
    texts = [text for note, source in notes for text in (note, source.pointer)]
    payloads = Recording.from_view(session).list_payloads()
    masked = dict(zip(texts, mask(texts, rubric.params.redact, payloads).value, strict=True))

    def build_diagnostic(text: str, source: Source) -> Diagnostic:
        return Diagnostic(masked[text], str(source.node_id) if source.node_id else None, masked[source.pointer])

    return Preview(
        session_id=session_id,
        state=requests[0][0] if len(requests) == 1 else [fields for fields, _ in requests],
        missing=rubric.find_missing_evidence(state),
        masked=list(state.masked_credentials),
        personal_data=list(state.masked_personal_data),
        blobs=state.blob_count,
        bytes=sum(byte_counts),
        estimated_tokens=sum(size.tokens for size in sizes),
        likely_too_large=exceeds_limits or max(byte_counts, default=0) > MAX_REQUEST_BYTES,
        tokens=TokenBreakdown.from_state(state.fields, min_sizes[0]) if transcript else None,
        read_by={name: build_diagnostic(*note) for name, note in rules.items() if name in state.fields},
        dropped_by_recorder=[build_diagnostic(*note) for note in state.gaps],
        left_out=[build_diagnostic(*note) for note in state.left_out],
        unrecognised=[build_diagnostic(*note) for note in unrecognised],
    )


def _dump_questions(questions: Mapping[str, Question]) -> Any:
    return to_jsonable_python(to_sdk_questions(questions))
