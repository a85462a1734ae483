"""Find the labels that answered another wording of their question, and confirm that they still apply."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from kitaru_jev.errors import InputError
from kitaru_jev.labels.csv_file import LabelsFile, save_labels
from kitaru_jev.labels.model import Annotation, read_annotations
from kitaru_jev.labels.parsing import UNLABELLED, Label
from kitaru_jev.labels.wording import LabelReader, Wording
from kitaru_jev.params.questions import Question
from kitaru_jev.text import format_count, truncate_middle
lazy from kitaru_jev.storage.server.investigations import ReviewAnswer

_MAX_WORDING_LENGTH = 2_000


class Rewording(NamedTuple):
    """The `annotations` of question `name` whose wording is not `current`."""

    name: str
    current: Wording
    annotations: Sequence[Annotation]

    def group_by_wording(self) -> dict[str, list[Wording]]:
        """Group the records by the last wording to which they applied, in the order of their first rows."""
        groups: dict[str, list[Wording]] = {}
        for annotation in sorted(self.annotations, key=lambda annotation: annotation.row or 0):
            if annotation.wording and not annotation.wording.is_ambiguous:
                groups.setdefault(annotation.wording.latest_id, []).append(annotation.wording)
        return groups

    def describe(self) -> list[str]:
        lines = [f"{self.name} has labels that answered another wording."]
        for latest_id, wordings in self.group_by_wording().items():
            original = max(wordings, key=lambda wording: (wording.id == latest_id, bool(wording.text)))
            lines.append(f"  {format_count(len(wordings), 'label')} ({latest_id}): {_describe_wording(original)}")
        hint = ["  Only the labels of the wording after --wording are confirmed."] if len(lines) > 2 else []
        is_ambiguous = Counter(a.wording.is_ambiguous for a in self.annotations if a.wording and a.wording.is_inferred)
        if count := is_ambiguous[False]:
            lines.append(f"  That includes {_format_unrecorded(count)}, for which the file records no other wording.")
        if count := is_ambiguous[True]:
            lines.append(f"  {_format_unrecorded(count)}: to confirm, add --unrecorded-wording ID for the wording.")
        return [*lines, f"  Now ({self.current.id}): {_describe_wording(self.current)}", *hint]


@dataclass
class Confirmation:
    """Of a question's `confirmed` labels, `inverted` swapped yes and no, and `verdict_only` lost their answer.

    `dropped` labels have no equivalent under the new wording, and stay unconfirmed. `recorded` counts the labels that
    had no wording record, by the id of the wording that they were given.
    """

    confirmed: int = 0
    inverted: int = 0
    verdict_only: int = 0
    dropped: int = 0
    recorded: Counter[str] = field(default_factory=Counter)

    def count_label(self, text: str, wording: Wording, label: Label | None) -> bool:
        """Count the answer `text`, which is `label` under the new wording, and return whether it can be confirmed."""
        if label is None or label == UNLABELLED:
            self.dropped += 1
            return False
        self.confirmed += 1
        self.inverted += {label.answer, re.split(r"\W", text.casefold())[0]} == {"yes", "no"}
        if label.answer is None and label.kind in ("pass", "fail"):
            is_keyword = text.casefold() in ("pass", "fail", "absent", "present")
            self.verdict_only += text in wording.fields.get("answers", ()) or not is_keyword
        return True


def find_rewording(name: str, reader: LabelReader, annotations: Iterable[Annotation]) -> Rewording | None:
    """Return the annotations of other wordings, unless one was made under or confirmed for the current wording."""
    recorded = [annotation for annotation in annotations if annotation.wording]
    if not (recorded and reader.wording) or any(reader.is_current(annotation.wording) for annotation in recorded):
        return None
    return Rewording(name, reader.wording, recorded)


def format_confirm_command(rewordings: Sequence[Rewording], references: Sequence[str], server: str | None) -> str:
    """`references` are the params file or the results files that have the current wordings."""
    arguments = ["kitaru-jev", "label", *map(_to_argument, references)]
    for annotation in {item.source: item for each in rewordings for item in each.annotations}.values():
        option = "--investigation" if annotation.row is None else "--labels"
        arguments += option, _to_argument(annotation.source)
    if server and "--investigation" in arguments:
        arguments += "--server", "URL" if "@" in server else server  # a login is not repeated
    groups = [list(each.group_by_wording()) for each in rewordings]
    for each in rewordings:
        arguments += "--question", each.name
    if any(len(ids) > 1 for ids in groups):
        arguments += (part for ids in groups if ids for part in ("--wording", ids[-1]))
    return shlex.join([*arguments, "--confirm"])


def select_wording_ids(name: str, wordings: Iterable[Wording], requested: Sequence[str]) -> set[str]:
    """Return the `latest_id`s to confirm. Of several, the caller must choose, since one may have been superseded."""
    ids = Counter(wording.latest_id for wording in wordings if not wording.is_ambiguous)
    if requested:
        return ids.keys() & set(requested)
    if len(ids) > 1:
        choices = ", ".join(f"{id_} ({format_count(count, 'label')})" for id_, count in ids.items())
        raise InputError(f"{name} has labels of several earlier wordings: {choices}. Choose with --wording ID.")
    return set(ids)


def select_unrecorded_wording(
    name: str, file: LabelsFile, current: Wording, requested: Sequence[str], confirmed_ids: Sequence[str]
) -> Wording | None:
    """Return the wording to record for the labels of `file` that have no record, or None to leave them as they are.

    It is the one in `requested`, or else the column's only wording, unless `confirmed_ids` excludes that.
    """
    wordings = [cell.wording for cell in file.iter_cells(name) if cell.wording]
    if not (inferred := [wording for wording in wordings if wording.is_inferred]):
        return None
    candidates = {each.id: replace(each, confirmed=()) for each in (*wordings, current) if not each.is_inferred}
    if not inferred[0].is_ambiguous:
        candidates[inferred[0].id] = replace(inferred[0], is_inferred=False)
    if len(matches := candidates.keys() & set(requested)) == 1:
        return candidates[matches.pop()]
    if not (requested or inferred[0].is_ambiguous):
        is_confirmed = inferred[0].id != current.id and (not confirmed_ids or inferred[0].id in confirmed_ids)
        return candidates[inferred[0].id] if is_confirmed else None
    lines = [
        f"{file.path} has {_format_unrecorded(len(inferred))} under {name}, which may have answered any of these:",
        *(f"  {id_}: {_describe_wording(wording)}" for id_, wording in candidates.items()),
        "Choose one with --unrecorded-wording ID.",
    ]
    raise InputError("\n".join(lines))


def confirm_file(
    path: Path,
    questions: Mapping[str, Question],
    wording_ids: Mapping[str, set[str]],
    unrecorded_wordings: Mapping[str, Wording | None],
    confirmations: Mapping[str, Confirmation],
) -> None:
    """Confirm each question's labels of `wording_ids`, and count them in `confirmations`.

    The labels that have no record first get that of the question's entry in `unrecorded_wordings`.
    """

    def confirm_cells(file: LabelsFile) -> None:
        for name, ids in wording_ids.items():
            reader = LabelReader.from_questions(name, questions)
            assert reader.wording
            if wording := unrecorded_wordings[name]:
                cells = [cell for cell in file.iter_cells(name) if cell.wording and cell.wording.is_inferred]
                file.record_wording(name, cells, wording)
                confirmations[name].recorded[wording.id] += len(cells)
            for cell in list(file.iter_cells(name)):
                if not cell.wording or cell.wording.latest_id not in ids or reader.is_current(cell.wording):
                    continue
                if confirmations[name].count_label(cell.text, cell.wording, reader.read(cell.text, cell.wording)):
                    file.confirm_wording(name, cell, reader.wording)

    save_labels(path, list(questions), confirm_cells)


def confirm_answers(
    answers: Sequence[ReviewAnswer],
    readers: Mapping[str, LabelReader],
    wording_ids: Mapping[str, set[str]],
    confirmations: Mapping[str, Confirmation],
) -> dict[str, dict[str, str]]:
    """Count the `answers` of `wording_ids`, and return the confirmed records by investigation id and question."""
    records: dict[str, dict[str, str]] = {}
    for name, reader in readers.items():
        assert reader.wording
        for item in read_annotations(name, reader, (), answers):
            if item.wording and item.wording.latest_id in wording_ids[name] and not reader.is_current(item.wording):
                confirmations[name].count_label(item.text, item.wording, item.label)
                records.setdefault(item.source, {})[name] = item.wording.confirm(reader.wording).format_record()
    return records


def _format_unrecorded(count: int) -> str:
    return f"{format_count(count, 'label')} without a wording record"


def _describe_wording(wording: Wording) -> str:
    return truncate_middle(wording.describe(), _MAX_WORDING_LENGTH)


def _to_argument(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path
