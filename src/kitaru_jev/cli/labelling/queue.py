"""Queue the sessions to label, for the terminal or for Kitaru's dashboard, and find conflicting labels."""

import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Literal, NamedTuple

from kitaru.task.evaluator import SessionView

from kitaru_jev.api.selection import parse_session_id
from kitaru_jev.api.sessions import SessionSource
from kitaru_jev.cli.output import print_warning
from kitaru_jev.errors import InputError
from kitaru_jev.importers.chat_log import derive_session_id
from kitaru_jev.labels.csv_file import Author, LabelsFile, create_id_resolver
from kitaru_jev.labels.model import Annotation, LabelKey, find_conflicts, read_annotations
from kitaru_jev.labels.parsing import NOT_APPLICABLE, UNCERTAIN, build_label_parser, get_answer_labels
from kitaru_jev.labels.splits import get_sampling_key
from kitaru_jev.labels.wording import LabelReader, get_wording
from kitaru_jev.params.questions import Question
from kitaru_jev.params.validation import format_content
from kitaru_jev.storage.sessions.digest import compute_session_digest
from kitaru_jev.storage.sessions.index import ImportedIndex, open_session_index
from kitaru_jev.storage.sessions.readers import UnreadableSession, read_server_sessions
from kitaru_jev.text import format_count, to_single_line, truncate_middle
lazy from kitaru_jev.storage.server import investigations
lazy from kitaru_jev.storage.server.client import KitaruServer

_MAX_ANNOTATION_LENGTH = 300
_DESCRIPTION = "Go in order, and stop anywhere. Start each answer with one of the words offered."


class SessionQueue(NamedTuple):
    ids: list[uuid.UUID]
    read_sessions: Callable[[Sequence[uuid.UUID]], Iterable[SessionView | UnreadableSession]]

    def read_session(self, session_id: uuid.UUID) -> SessionView | UnreadableSession:
        return next(iter(self.read_sessions([session_id])))

    def read_digests(self, session_ids: Collection[str]) -> dict[str, str]:
        """Return the digests of those of `session_ids` that are queued and readable."""
        views = self.read_sessions([session_id for session_id in self.ids if str(session_id) in session_ids])
        return {str(view.session.id): compute_session_digest(view) for view in views if isinstance(view, SessionView)}


@contextmanager
def open_queue(source: SessionSource, ids: Sequence[str]) -> Iterator[SessionQueue]:
    """Queue `ids` in their order, or without any, the sessions of `source` in sampling order."""
    source.check()
    selection, reader = source.selection, source.export_reader
    if not source.is_local:
        with KitaruServer(selection.server) as server:
            listed = {session.id: session for session in server.run(selection.list_sessions(server))}
            queued_ids = list(dict.fromkeys(map(parse_session_id, ids))) or _sort_for_sampling(listed)
            yield SessionQueue(queued_ids, lambda batch: read_server_sessions(server, [listed[id_] for id_ in batch]))
        return
    is_filtered = selection.has_file_conditions
    imported = nullcontext(ImportedIndex(reader.read(source.paths))) if reader else None
    with imported or open_session_index(source.paths, is_filtered) as index:
        for line in index.unreadable:
            print_warning(f"{line.source}: {line.reason}")
        available = selection.filter_file_sessions(index.metadata) if is_filtered else index.ids
        requested = [
            derive_session_id(text) if derive_session_id(text) in available else parse_session_id(text) for text in ids
        ]
        if missing := [session_id for session_id in requested if session_id not in available]:
            raise InputError(f"Session {missing[0]} is not in the file, or not in the rest of the selection.")
        queued_ids = list(dict.fromkeys(requested)) or _sort_for_sampling(available)
        yield SessionQueue(queued_ids, lambda batch: map(index.read, batch))


def find_open_conflicts(
    paths: Sequence[Path],
    questions: Mapping[str, Question],
    names: Sequence[str],
    queue: SessionQueue,
    kitaru: KitaruServer | None,
) -> dict[LabelKey, list[str]]:
    """Map each unsettled conflict on the questions `names` in `queue` to one line per annotation."""
    output_path, *other_paths = {path.resolve(): path for path in paths}.values()
    # The output file may be new, if the labels to settle are elsewhere.
    read_output = LabelsFile.read_or_create if other_paths or kitaru else LabelsFile.read
    files = [read_output(output_path, list(questions))]
    files += (LabelsFile.read(path, list(questions)) for path in other_paths)
    conflicts, queued_ids, excluded_count = {}, set(map(str, queue.ids)), 0
    for file in files:
        file.resolve_id = create_id_resolver(queued_ids)
    with kitaru or nullcontext():
        answers = kitaru.run(investigations.read_review_answers(kitaru, queue.ids, questions)) if kitaru else []
    for key, annotations in find_conflicts(questions, files, answers, queue.read_digests).items():
        if key.question not in names:
            continue
        if key.session_id not in queued_ids:
            excluded_count += 1
        elif settlers := "; ".join(_format_origin(annotation) for annotation in annotations if annotation.settles):
            print_warning(f"{key.session_id} has no clear settlement of {key.question}. Correct: {settlers}.")
        else:
            lines = (f"{truncate_middle(a.text, _MAX_ANNOTATION_LENGTH)} ({_format_origin(a)})" for a in annotations)
            conflicts[key] = [f"  {to_single_line(line)}" for line in lines]
    if excluded_count:
        print_warning(f"Left out {format_count(excluded_count, 'disagreement')} about sessions outside this selection.")
    return conflicts


async def queue_in_dashboard(
    server: KitaruServer,
    ids: Sequence[uuid.UUID],
    questions: Mapping[str, Question],
    names: Sequence[str],
    labeller: str | None,
    is_random: bool,
    stored_verdicts: Literal["refuse", "allow", "count"],
    redact: bool | Sequence[str],
) -> list[str]:
    """Queue, with no verdicts, what `labeller` (anyone, if None) has not answered at random. Return lines to print."""
    labeller = Author(labeller or "").casefold().labeller
    answers = await investigations.read_review_answers(server, ids, names) if is_random else []
    readers = {name: LabelReader.from_questions(name, questions) for name in names}
    answered = {
        (item.session_id, name)
        for name, reader in readers.items()
        for item in read_annotations(name, reader, (), answers)
        if item.is_in_key_order
        and labeller in ("", item.name)
        and reader.is_current(item.wording)
        and not item.is_outdated
    }
    records = {name: get_wording(name, questions).format_record() for name in names}
    prompts = [
        investigations.ReviewQuestion(name, _format_question(name, questions), wording_record=records[name])
        for name in names
    ]
    queue = {
        session_id: unanswered
        for session_id in ids
        if (unanswered := [prompt for prompt in prompts if (str(session_id), prompt.key) not in answered])
    }
    if not queue:
        return ["All of these sessions are answered. Raise --sample, or name another --labeller."]
    prefix = investigations.RANDOM_QUEUE_PREFIX if is_random else investigations.PICKED_QUEUE_PREFIX
    if is_counted := stored_verdicts == "count":
        prefix = investigations.COUNTED_UNBLINDED_QUEUE_PREFIX
    if judged_ids := {row.session_id for row in await server.list_evaluations(list(queue)) if row.name in names}:
        cause = f"Kitaru's review screen shows stored verdicts, which {len(judged_ids):,} of these sessions have"
        if stored_verdicts == "refuse":
            raise InputError(
                f"{cause}, so the labels would not be blind. Label in the terminal with --labels FILE. Or add "
                "--allow-verdicts, whose labels enter no rate, or --count-unblinded, whose labels enter every rate."
            )
        if is_random and not is_counted:
            prefix = investigations.UNBLINDED_QUEUE_PREFIX
        print_warning(f"{cause}. The labels {'may understate errors' if is_counted else 'will enter no rate'}.")
    skipped_count = len(ids) - len(queue)
    lines = [f"Left out {format_count(skipped_count, 'session')} already answered."] if skipped_count else []
    digests = await investigations.fetch_session_digests(server, queue, redact)
    queue = {id_: [prompt._replace(digest=digests[id_]) for prompt in unanswered] for id_, unanswered in queue.items()}
    for investigation in await investigations.create_investigations(server, prefix, _DESCRIPTION, queue, labeller):
        lines += f"Label {format_count(investigation.sessions, 'session')} in Kitaru:", investigation.address
    return lines


def _format_origin(annotation: Annotation) -> str:
    location = "in Kitaru" if annotation.row is None else f"row {annotation.row} of {annotation.source}"
    return f"{annotation.name or 'no name'}, {location}"


def _sort_for_sampling(session_ids: Iterable[uuid.UUID]) -> list[uuid.UUID]:
    return sorted(session_ids, key=lambda session_id: get_sampling_key(str(session_id)))


def _format_question(name: str, questions: Mapping[str, Question]) -> str:
    """The dashboard takes free text, so the question lists the words that count as labels."""
    question = questions[name]
    format_label = build_label_parser(question, has_verdicts=False).format_label
    descriptions = {answer: format_content(text) for answer, text in question.get_criteria_descriptions().items()}
    options = ", ".join(
        format_label(label) + (f" ({descriptions[answer]})" if descriptions[answer] else "")
        for answer, label in get_answer_labels(question).items()
    )
    text = f"{format_content(question.instructions)}\nAnswer {options} or {format_label(UNCERTAIN)}."
    if question.applies_when:
        condition = format_content(questions[question.applies_when].instructions)
        text += f"\nAnswer {format_label(NOT_APPLICABLE)} unless this holds: {condition}"
    return text
