"""Look up, save and undo one labeller's labels in a labels file."""

import getpass
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from kitaru_jev.labels.csv_file import LOGIN_SUFFIX, Author, Cell, Edit, LabelsFile, save_labels, undo_edit
from kitaru_jev.labels.draws import Draw, save_draw
from kitaru_jev.labels.model import DigestReader, LabelKey
from kitaru_jev.labels.parsing import Label, build_label_parser
from kitaru_jev.labels.splits import Splits
from kitaru_jev.labels.wording import LabelReader
from kitaru_jev.params.questions import Question
from kitaru_jev.storage.sessions.digest import is_same_content


class LabelStore:
    """Without `labeller`, labels are saved under the login name, and rows with no labeller count as this user's.

    Without `draw` and `settles`, the user chose the sessions. Labels of other content or wordings are ignored.
    """

    def __init__(
        self,
        path: Path,
        questions: Mapping[str, Question],
        labeller: str | None,
        resolve_id: Callable[[str], str],
        read_digests: DigestReader,
        *,
        settles: bool,
        draw: Draw | None,
        fill_split: bool,
    ) -> None:
        self.path, self.questions, self.author = path, questions, Author(labeller or _get_login_name(), settles)
        self._draw, self._is_draw_saved, self._fill_split = draw, False, fill_split
        self._readers = {name: LabelReader.from_questions(name, questions) for name in questions}
        self.initial_file = file = LabelsFile.read_or_create(path, list(questions))
        file.resolve_id = resolve_id
        cells = [(name, cell) for name in questions for cell in file.iter_cells(name)]
        alias = Author(labeller + LOGIN_SUFFIX if labeller else "")
        authors = () if settles else (self.author.casefold(), alias.casefold())
        own = [(name, c) for name, c in cells if c.author in authors and self._readers[name].is_current(c.wording)]
        digests = read_digests({cell.session_id for _, cell in own if cell.digest})
        self._cells = {
            LabelKey(cell.session_id, cell.finding, name).casefold(): cell
            for name, cell in own
            if is_same_content(cell.digest, digests.get(cell.session_id))
        }
        # The sessions that this labeller labelled only when they had other content.
        self.changed_ids = {cell.session_id for _, cell in own} - {key.session_id for key in self._cells}
        self._splits = Splits.from_files(file)
        # A report may have shown a group that was labelled without a split, so it cannot join the test split.
        self._labelled_groups = {self._splits.get_group(cell.session_id) for _, cell in cells}
        self._drawn_cells: dict[LabelKey, Cell] = {}

    def has_label(self, key: LabelKey) -> bool:
        return key.casefold() in self._cells

    def is_ruled_out(self, key: LabelKey) -> bool:
        """Whether this labeller answered no to the `applies_when` question of `key`."""
        condition = self.questions[key.question].applies_when or ""
        if not (cell := self._cells.get(key._replace(question=condition))):
            return False
        label = self._readers[condition].read(cell.text, cell.wording)
        return label is not None and label.answer == "no"

    def record_drawn(self, key: LabelKey) -> None:
        """Record that the random sample includes the existing label of `key`. `flush_drawn` saves it."""
        if self._draw and not (cell := self._cells[key.casefold()]).has_draw:
            self._drawn_cells[key] = cell

    def flush_drawn(self) -> list[Edit]:
        """Mark the recorded labels as drawn in a single save, because there may be thousands."""
        cells, self._drawn_cells = [(key.question, cell) for key, cell in self._drawn_cells.items()], {}
        if not cells:
            return []
        draw_id = self._save_draw()
        return [save_labels(self.path, list(self.questions), lambda file: file.mark_drawn(cells, draw_id))]

    def save(self, key: LabelKey, label: Label, digest: str | None) -> tuple[str, Edit]:
        """Return the text that was written for `label`, and the undo record."""
        session_id, finding, name = key
        text = build_label_parser(self.questions[name], has_verdicts=False).format_label(label)
        drawn, drawn_by = ("random", "label") if self._draw else ("", "" if self.author.settles else "id")
        wording = self._readers[name].wording
        cell = Cell(session_id, text, 0, finding, self.author, drawn, drawn_by, self._save_draw(), digest, wording)
        is_labelled = (group := self._splits.get_group(session_id)) in self._labelled_groups
        split = self._splits.get_split(session_id) if is_labelled else self._splits.assign_split(session_id)
        new_split = split if self._fill_split else self._splits.split_by_group.get(group)
        edit = save_labels(self.path, list(self.questions), lambda file: file.add_label(name, cell, new_split))
        self._cells[key.casefold()] = cell
        return text, edit

    def undo(self, keys: Sequence[LabelKey], edits: Sequence[Edit]) -> None:
        for edit in reversed(edits):
            undo_edit(self.path, list(self.questions), edit)
        for key in keys:
            del self._cells[key.casefold()]

    def _save_draw(self) -> str:
        """Save the draw before the first row that refers to it, and return its id, or "" if there is no draw."""
        if self._draw and not self._is_draw_saved:
            save_draw(self.path, self._draw)
            self._is_draw_saved = True
        return self._draw.id if self._draw else ""


def _get_login_name() -> str:
    try:
        return getpass.getuser() + LOGIN_SUFFIX
    except OSError:  # a container's user may have no name
        return ""
