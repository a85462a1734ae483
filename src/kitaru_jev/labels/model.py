"""Annotations, and how several annotations of one case resolve to a label or a conflict."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from kitaru_jev.labels.csv_file import LOGIN_SUFFIX, LabelsFile, Selection
from kitaru_jev.labels.parsing import UNCERTAIN, UNLABELLED, Label
from kitaru_jev.labels.splits import make_case_key
from kitaru_jev.labels.wording import LabelReader, Wording, parse_wording_record
from kitaru_jev.params.questions import Question
from kitaru_jev.storage.sessions.digest import is_same_content
lazy from kitaru_jev.storage.server.investigations import ReviewAnswer

# Maps session ids to the digests of their current content, omitting the sessions that cannot be read.
type DigestReader = Callable[[Collection[str]], Mapping[str, str]]
# A case that was selected in several ways counts as selected in the first of these.
SELECTION_PRIORITY: tuple[Selection, ...] = ("random", "independent", "unknown", "verdict")


class Annotation(NamedTuple):
    """One labeller's answer about a case. `label` is None if `text` cannot be parsed.

    `source` is the path of a labels file or, if `row` is None, the id of an investigation in Kitaru.
    """

    session_id: str
    label: Label | None
    text: str
    row: int | None
    source: str = ""
    name: str = ""
    settles: bool = False
    selection: Selection = "unknown"
    is_in_key_order: bool = False
    finding: str = ""
    draw: str = ""
    digest: str | None = None
    wording: Wording | None = None
    # For an answer in Kitaru: whether the server's session changed after it, and whether it followed a stored verdict.
    is_outdated: bool = False
    is_after_verdict: bool = False

    @property
    def key(self) -> str:
        return make_case_key(self.session_id, self.finding)

    @property
    def labeller(self) -> str:
        """A name identifies one labeller across files. Without one, each file and each Kitaru account is a labeller."""
        return self.name if self.name and not self.name.endswith(LOGIN_SUFFIX) else f"{self.source}:{self.name}"

    def has_content(self, digest: str | None) -> bool:
        return is_same_content(self.digest, digest) if self.digest and digest else not self.is_outdated


class LabelKey(NamedTuple):
    """One question about a session or one of its findings. `finding` is case-insensitive."""

    session_id: str
    finding: str
    question: str

    def casefold(self) -> LabelKey:
        return self._replace(finding=self.finding.casefold())


def resolve_label(annotations: Sequence[Annotation]) -> Label | None:
    """Return the label on which the deciding `annotations` agree, or None if they conflict."""
    if len(annotations) == 1:
        return annotations[0].label or UNCERTAIN
    labels = list(dict.fromkeys(annotation.label or UNCERTAIN for annotation in _select_deciding(annotations)))
    # A bare `pass` agrees with a passing answer, but two different answers conflict.
    answers = [label for label in labels if label.answer is not None]
    if len(answers) > 1 or any(label.kind != labels[0].kind for label in labels):
        return None
    return (answers or labels)[0]


def read_annotations(
    name: str, reader: LabelReader, files: Sequence[LabelsFile], answers: Iterable[ReviewAnswer]
) -> Iterator[Annotation]:
    """Yield every annotation of question `name`, of any content and wording, with its label under `reader`."""
    for file in files:
        source = str(file.path)
        for cell in file.iter_cells(name):
            yield Annotation(
                *(cell.session_id, reader.read(cell.text, cell.wording), cell.text, cell.row, source, *cell.author),
                *(cell.selection, cell.drawn_by == "label", cell.finding, cell.draw, cell.digest, cell.wording),
            )
    for answer in answers:
        if answer.question == name:
            wording = parse_wording_record(answer.wording_record)
            wording = wording and replace(wording, text=answer.question_text)
            label = reader.read(answer.text, wording, is_free_text=True)
            yield Annotation(
                *(answer.session_id, label, answer.text, None, answer.investigation_id, answer.labeller),
                selection=answer.selection,
                is_in_key_order=answer.selection == "random",
                wording=wording,
                digest=answer.digest,
                is_outdated=answer.is_outdated,
                is_after_verdict=answer.is_after_verdict,
            )


def select_current_wording(annotations: Iterable[Annotation], reader: LabelReader) -> list[Annotation]:
    """Select, of one case's `annotations`, those that apply to the wording of `reader`.

    A labeller's answer to that wording replaces their confirmed answer to an earlier one. It inherits that answer's
    selection, or else relabelling jev's failures by id would remove them from the random sample.
    """
    current = [item for item in annotations if reader.is_current(item.wording) and item.label != UNLABELLED]
    if len(current) < 2:
        return current
    direct = {item.labeller for item in current if item.wording and not reader.is_translated(item.wording)}
    replaced = [item for item in current if item.labeller in direct and reader.is_translated(item.wording)]
    return [_inherit_selection(item, replaced) for item in current if item not in replaced]


def find_conflicts(
    questions: Mapping[str, Question],
    files: Sequence[LabelsFile],
    answers: Sequence[ReviewAnswer],
    read_digests: DigestReader,
) -> dict[LabelKey, list[Annotation]]:
    """Return the annotations that conflict or cannot be parsed, unless they are settled or not applicable."""
    readers = {name: LabelReader.from_questions(name, questions) for name in questions}
    by_key: defaultdict[LabelKey, list[Annotation]] = defaultdict(list)
    for name, reader in readers.items():
        for annotation in read_annotations(name, reader, files, answers):
            by_key[LabelKey(annotation.session_id, annotation.finding, name).casefold()].append(annotation)
    candidate_ids = {key.session_id for key, items in by_key.items() if len(items) > 1 or items[0].label is None}
    digests, annotations = read_digests(candidate_ids), {}
    for key, items in by_key.items():
        same_content = (item for item in items if item.has_content(digests.get(key.session_id)))
        if current := select_current_wording(same_content, readers[key.question]):
            annotations[key] = current

    def is_unresolved(key: LabelKey) -> bool:
        condition = annotations.get(key._replace(question=questions[key.question].applies_when or ""))
        if condition and (label := resolve_label(condition)) and label.answer == "no":
            return False
        deciding = _select_deciding(annotations[key])
        return resolve_label(deciding) is None or any(annotation.label is None for annotation in deciding)

    return {key: annotations[key] for key in annotations if is_unresolved(key)}


def _inherit_selection(annotation: Annotation, replaced: Iterable[Annotation]) -> Annotation:
    candidates = annotation, *(item for item in replaced if item.labeller == annotation.labeller)
    source = min(candidates, key=lambda item: SELECTION_PRIORITY.index(item.selection))
    return annotation._replace(selection=source.selection, is_in_key_order=source.is_in_key_order, draw=source.draw)


def _select_deciding(annotations: Sequence[Annotation]) -> Sequence[Annotation]:
    return [annotation for annotation in annotations if annotation.settles] or annotations
