"""Create Kitaru investigations, which queue sessions for review in the dashboard, and read their answers."""

import re
import uuid
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime
from itertools import takewhile
from typing import Literal, NamedTuple

from kitaru.api_models.v1.annotation import AnnotationListParams, AnnotationResponse, AnnotationSelector, AnnotationSpan
from kitaru.api_models.v1.investigation import (
    InvestigationCreateRequest,
    InvestigationListParams,
    InvestigationResponse,
    InvestigationSessionHighlight,
    InvestigationSessionInput,
    InvestigationSessionQuestion,
    InvestigationSessionsListParams,
    InvestigationUpdateRequest,
)
from kitaru.api_models.v1.session_node import SessionNodeResponse
from kitaru.client.dashboard_urls import get_investigation_review_url
from kitaru.task.evaluator import SessionView

from kitaru_jev.concurrency import map_concurrently
from kitaru_jev.state.locations import Highlight, get_recorded_value
from kitaru_jev.storage.server.client import PAGE_SIZE, KitaruServer, build_equals_filter
from kitaru_jev.storage.sessions.digest import compute_public_digest, is_same_content
from kitaru_jev.storage.sessions.selection import Selection
from kitaru_jev.text import escape_control_characters

type _Selection = Literal["random", "independent", "verdict", "unknown"]

# An investigation's name states how its sessions were selected. Renaming it to another of these prefixes changes that.
# `show` names its queues with the prefix and a timestamp alone.
RANDOM_QUEUE_PREFIX, PICKED_QUEUE_PREFIX = "kitaru-jev-random", "kitaru-jev-picked"
# The labeller of these two may see stored verdicts. The answers count only in the second.
UNBLINDED_QUEUE_PREFIX, COUNTED_UNBLINDED_QUEUE_PREFIX = "kitaru-jev-unblinded", "kitaru-jev-random-unblinded"
_SELECTION_BY_NAME: dict[str, _Selection] = {
    RANDOM_QUEUE_PREFIX: "random",
    "kitaru-jev-independent": "independent",
    rf"{PICKED_QUEUE_PREFIX}|{UNBLINDED_QUEUE_PREFIX}|kitaru-jev-\d{{8}}-\d{{6}}": "verdict",
}
# Only an investigation's questions are immutable, and its metadata cannot be set, so each question has a record.
_RECORD_MARKER = "\n\nFor kitaru-jev: "
# Confirmations come later, so they are in the description. If an edit removes one, `report` asks for it again.
_CONFIRMATION = re.compile(r" ?Confirmed wording of (\S+): (w\w+(?: pass=\S+)? confirmed=[\w+]+)\.")
_LABELLER_MARKER = " Labeller: "
_FETCH_CONCURRENCY = 8
_MAX_RENDERED_ITEMS = 100


class ReviewQuestion(NamedTuple):
    """`key` is the question's id. `text` and `description` must already be masked."""

    key: str
    text: str
    selector: AnnotationSelector | None = None
    description: str = ""
    wording_record: str = ""
    digest: str = ""


class _QuestionRecord(NamedTuple):
    """`title` is the investigation's original name, without the timestamp."""

    title: str = ""
    wording: str = ""
    digest: str = ""
    labeller: str = ""


class ReviewAnswer(NamedTuple):
    """`labeller` is the investigation's labeller, or else the id of the account that answered."""

    session_id: str
    question: str
    text: str
    labeller: str
    selection: _Selection = "unknown"
    investigation_id: str = ""
    # These two are empty unless this package created the investigation. `question_text` is what it displayed.
    wording_record: str = ""
    question_text: str = ""
    # Whether the session's content changed after the answer.
    is_outdated: bool = False
    # The digest of the content that the labeller saw, if known.
    digest: str | None = None
    # Whether a random queue's answer was written after its verdict was stored. Its `selection` is then "verdict".
    is_after_verdict: bool = False


class Investigation(NamedTuple):
    """`url` is None if the server has no dashboard."""

    id: uuid.UUID
    sessions: int
    url: str | None

    @property
    def address(self) -> str:
        return self.url or f"kitaru investigation get {self.id}  (the server has no dashboard)"


async def create_investigations(
    server: KitaruServer,
    title: str,
    description: str,
    queue: Mapping[uuid.UUID, Sequence[ReviewQuestion]],
    labeller: str = "",
) -> list[Investigation]:
    """Create one investigation per agent, with the sessions in `queue` order, named `title` plus a timestamp."""
    server_info, investigations = await server.client.info.get(), []
    for agent_id, ids in (await server.group_by_agent(list(queue))).items():
        sessions = [
            InvestigationSessionInput(session_id=i, questions=[_to_request(each, title, labeller) for each in queue[i]])
            for i in ids
        ]
        request = InvestigationCreateRequest(
            agent_id=agent_id,
            name=f"{title}-{datetime.now(UTC):%Y%m%d-%H%M%S}",
            description=escape_control_characters(description + (labeller and _LABELLER_MARKER + labeller)),
            sessions=sessions,
        )
        response = await server.client.investigations.create(request)
        url = get_investigation_review_url(server_info, server.address, agent_id=agent_id, investigation_id=response.id)
        investigations.append(Investigation(response.id, len(ids), url))
    return investigations


async def read_review_answers(
    server: KitaruServer, ids: Sequence[uuid.UUID], questions: Collection[str]
) -> list[ReviewAnswer]:
    """Return the answers to `questions` for the sessions in `ids`."""
    annotations = [each for each in await server.list_annotations(ids) if each.question_key in questions]
    if not annotations:
        return []
    sessions = await server.select_sessions(Selection(ids=list({a.session_id for a in annotations}), replays=True))
    # Kitaru updates a finished session only when nodes are written, even if they are identical to those that it has.
    updated_at = {session.id: session.updated for session in sessions}
    agent_ids = {session.agent_id for session in sessions}
    answers, unread = {each.id: _to_answer(each) for each in annotations}, {each.id for each in annotations}
    blind, queued_at = list[AnnotationResponse](), dict[uuid.UUID, datetime]()
    async for queue in server.client.investigations.iter(InvestigationListParams(size=PAGE_SIZE)):
        if queue.agent_id not in agent_ids:
            continue
        members = [each for each in await _list_queue_annotations(server, queue) if each.id in unread]
        queue_answers, name = await _read_queue_answers(server, queue, members)
        answers |= queue_answers
        queued_at |= dict.fromkeys(queue_answers, queue.created)
        if not name.startswith(COUNTED_UNBLINDED_QUEUE_PREFIX):
            # A queue of an earlier release has no wording record, and counts as it did.
            blind += (a for a in members if answers[a.id].selection == "random" and answers[a.id].wording_record)
        if not (unread := unread - queue_answers.keys()):
            break
    for annotation_id in await _find_unblinded_ids(server, blind):
        answers[annotation_id] = answers[annotation_id]._replace(selection="verdict", is_after_verdict=True)
    rewritten_ids = {
        each.session_id
        for each in annotations
        if answers[each.id].digest and queued_at[each.id] < updated_at.get(each.session_id, queued_at[each.id])
    }
    digests = await fetch_session_digests(server, rewritten_ids)
    for each in annotations:
        answer, is_stale = answers[each.id], each.updated < updated_at.get(each.session_id, each.updated)
        if not (answer.digest and is_same_content(answer.digest, digests.get(each.session_id))):
            # If the session changed between queueing and answering, the labeller saw the new content.
            answers[each.id] = answer._replace(is_outdated=True) if is_stale else answer._replace(digest=None)
    return list(answers.values())


async def fetch_session_digests(
    server: KitaruServer, ids: Collection[uuid.UUID], redact: bool | Sequence[str] = True
) -> dict[uuid.UUID, str]:
    """Return the digest of each session in `ids`, shortened if `redact` masks anything in it."""
    digests = {}

    async def fetch_digest(session_id: uuid.UUID) -> None:
        response = await server.client.sessions.get_with_nodes(session_id)
        digests[session_id] = compute_public_digest(SessionView(session=response.session, nodes=response.nodes), redact)

    await map_concurrently(fetch_digest, ids, _FETCH_CONCURRENCY)
    return digests


async def read_investigation_answers(
    server: KitaruServer, investigation_ids: Sequence[str], questions: Collection[str]
) -> list[ReviewAnswer]:
    answers: list[ReviewAnswer] = []
    for investigation_id in dict.fromkeys(investigation_ids):
        queue = await server.client.investigations.get(uuid.UUID(investigation_id))
        annotations = [each for each in await _list_queue_annotations(server, queue) if each.question_key in questions]
        answers += (await _read_queue_answers(server, queue, annotations))[0].values()
    return answers


async def update_wording_records(server: KitaruServer, records: Mapping[str, Mapping[str, str]]) -> None:
    """Store confirmed wording records, which `records` has by investigation id and question."""
    for investigation_id, new_records in records.items():
        queue = await server.client.investigations.get(uuid.UUID(investigation_id))
        description = queue.description or ""
        confirmed = dict(_CONFIRMATION.findall(description)) | dict(new_records)
        sentences = "".join(f" Confirmed wording of {name}: {record}." for name, record in confirmed.items())
        text, marker, labeller = _CONFIRMATION.sub("", description).partition(_LABELLER_MARKER)
        request = InvestigationUpdateRequest(description=text + sentences + marker + labeller)
        await server.client.investigations.update(queue.id, request)


def build_selector(highlight: Highlight, session: SessionView) -> AnnotationSelector:
    """The dashboard slices text in JavaScript, so the span is in UTF-16 code units."""
    node_id, pointer, span = _find_visible_highlight(highlight, session)
    if span is None:
        return AnnotationSelector(node_id=node_id, path=pointer or None)
    text = get_recorded_value(node_id, pointer, session)
    start, end = (len(text[:offset].encode("utf-16-le", "surrogatepass")) // 2 for offset in span)
    return AnnotationSelector(node_id=node_id, path=pointer, span=AnnotationSpan(start=start, end=end))


def _to_request(question: ReviewQuestion, title: str, labeller: str) -> InvestigationSessionQuestion:
    record = _QuestionRecord(title, question.wording_record, question.digest, labeller)
    text = escape_control_characters(question.text + _RECORD_MARKER + "; ".join(record).removesuffix("; "))
    description = escape_control_characters(question.description)
    selector = question.selector
    highlights = [InvestigationSessionHighlight(selector=selector, description=description)] if selector else []
    return InvestigationSessionQuestion(key=question.key, question=text, highlights=highlights)


def _parse_question(text: str) -> tuple[str, _QuestionRecord]:
    """Split `text` into the question and its record, which is empty unless `_to_request` wrote one."""
    question, marker, record = text.rpartition(_RECORD_MARKER)
    return (question, _QuestionRecord(*record.split("; ", 3))) if marker else ("", _QuestionRecord())


def _get_selection(name: str) -> _Selection:
    return next((value for pattern, value in _SELECTION_BY_NAME.items() if re.match(pattern, name)), "unknown")


async def _list_queue_annotations(server: KitaruServer, queue: InvestigationResponse) -> list[AnnotationResponse]:
    params = AnnotationListParams(filter=build_equals_filter("investigation_id", queue.id), size=PAGE_SIZE)
    return [each async for each in server.client.annotations.iter(params)]


async def _read_queue_answers(
    server: KitaruServer, queue: InvestigationResponse, annotations: Sequence[AnnotationResponse]
) -> tuple[dict[uuid.UUID, ReviewAnswer], str]:
    """Map the id of each of `annotations`, which belong to `queue`, to its answer.

    Also return the name that states the selection: the current name if it has a known prefix, or else the original.
    """
    answers, name = dict[uuid.UUID, ReviewAnswer](), queue.name
    if not annotations:
        return answers, name
    entries = server.client.investigations.iter_sessions(queue.id, InvestigationSessionsListParams(size=PAGE_SIZE))
    texts = {(entry.session_id, each.key): each.question async for entry in entries for each in entry.questions}
    description = queue.description or ""
    confirmed = dict(_CONFIRMATION.findall(description))
    for annotation in annotations:
        answer = _to_answer(annotation)
        text, record = _parse_question(texts.get((annotation.session_id, answer.question), ""))
        if record.title and _get_selection(name) == "unknown":
            name = f"{record.title}-{queue.created:%Y%m%d-%H%M%S}"
        # Queues of release 0.2 have the labeller only in the description.
        is_legacy = not record.title and _get_selection(name) != "unknown"
        labeller = description.partition(_LABELLER_MARKER)[2] if is_legacy else record.labeller
        confirmation = confirmed.get(answer.question, "")
        is_confirmed = record.wording and confirmation.startswith(f"{record.wording} confirmed=")
        answers[annotation.id] = answer._replace(
            labeller=labeller or answer.labeller,
            selection=_get_selection(name),
            investigation_id=str(queue.id) if record.title or is_legacy else "",
            wording_record=confirmation if is_confirmed else record.wording,
            question_text=text,
            digest=record.digest or None,
        )
    return answers, name


async def _find_unblinded_ids(server: KitaruServer, annotations: Sequence[AnnotationResponse]) -> list[uuid.UUID]:
    """Return the `annotations` that were written after their question's verdict was stored, and so displayed."""
    rows = await server.list_evaluations([each.session_id for each in annotations])
    judged_at = {(row.session_id, row.name): row.created for row in reversed(rows)}
    return [a.id for a in annotations if judged_at.get((a.session_id, a.question_key or ""), a.updated) < a.updated]


def _to_answer(annotation: AnnotationResponse) -> ReviewAnswer:
    value = annotation.value
    text = ("yes" if value else "no") if isinstance(value, bool) else str(value).strip()
    return ReviewAnswer(str(annotation.session_id), annotation.question_key or "", text, str(annotation.owner_id))


def _find_visible_highlight(highlight: Highlight, session: SessionView) -> Highlight:
    """Move `highlight` to the nearest element that the dashboard renders, because it does not expand collapsed ones.

    It renders a node's selected text instead of the payload, and otherwise a list's items or two levels of an object.
    """
    field, *path = highlight.pointer.split("/")[1:] or [""]
    node = next((node for node in session.nodes if node.id == highlight.node_id), None)
    if node and field not in ("inputs", "outputs"):
        return Highlight(node.id, "")
    if node and (pointer := _get_text_pointer(node, field, session)):
        return highlight if pointer == highlight.pointer else Highlight(node.id, "")
    depth = 1 if isinstance(get_recorded_value(highlight.node_id, f"/{field}", session), list) else 2
    visible_path = list(takewhile(lambda key: not key.isdecimal() or int(key) < _MAX_RENDERED_ITEMS, path[:depth]))
    if visible_path == path:
        return highlight
    text = get_recorded_value(highlight.node_id, highlight.pointer, session)
    for other in reversed(session.nodes) if node is None and field == "outputs" else ():
        pointer = _get_text_pointer(other, field, session)
        if pointer and get_recorded_value(other.id, pointer, session) == text:
            return Highlight(other.id, pointer, highlight.span)
    return Highlight(highlight.node_id, "/".join(["", field, *visible_path]))


def _get_text_pointer(node: SessionNodeResponse, field: str, session: SessionView) -> str | None:
    selector = node.input_text_selector if field == "inputs" else node.output_text_selector
    pointer = f"/{field}{selector}"
    return pointer if selector is not None and isinstance(get_recorded_value(node.id, pointer, session), str) else None
