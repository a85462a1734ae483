"""Read and edit the labels file, a CSV that may have been saved by a spreadsheet."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import dropwhile
from pathlib import Path
from typing import Literal, NamedTuple, Self

from kitaru_jev.errors import InputError
from kitaru_jev.labels.wording import Wording, infer_wording, parse_wording_record
from kitaru_jev.storage.files.atomic import lock_file, replace_atomically, resolve_symlink
from kitaru_jev.text import parse_uuid
lazy from kitaru_jev.importers.chat_log import derive_session_id

type Split = Literal["train", "dev", "test"]
# How a labelled session was selected. "verdict" means that the selection may have depended on jev's verdict.
type Selection = Literal["random", "independent", "verdict", "unknown"]

SESSION_ID = "session_id"
FINDINGS_MARKER_QUESTION = "genuine"
# Suffix of a labeller name taken from the login. Logins such as "root" are shared, so it is unique only within a file.
LOGIN_SUFFIX = " (login)"
_METADATA_COLUMNS = "finding", "labeller", "settles", "drawn", "drawn_by", "draw", "session_digest"
_WORDING_PREFIX = "wording:"
_DELIMITERS = ",;\t|"
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_MAX_SNIFF_LENGTH = 100_000  # under the csv module's field size limit


class Author(NamedTuple):
    """The labeller of a row. A row with `settles` overrides the other labels of its case."""

    labeller: str = ""
    settles: bool = False

    def casefold(self) -> Author:
        return self._replace(labeller=" ".join(self.labeller.casefold().split()))


class Cell(NamedTuple):
    """A non-empty cell with its row's metadata.

    `drawn_by` is "label" if that command sampled the session, and "id" if it was given the session's id.
    `digest` and `wording` are what the labeller saw. Hand-written rows and those of earlier releases record neither,
    so their `wording` is inferred from the column's other records, if it has any.
    """

    session_id: str
    text: str
    row: int
    finding: str = ""
    author: Author = Author()
    drawn: str = ""
    drawn_by: str = ""
    draw: str = ""
    digest: str | None = None
    wording: Wording | None = None

    @property
    def selection(self) -> Selection:
        if self.drawn:
            return "random" if self.drawn == "random" else "independent"
        return "verdict" if self.drawn_by == "id" else "unknown"

    @property
    def has_draw(self) -> bool:
        """Whether the row is part of a user's own random sample, or of one that `label` recorded."""
        return self.drawn == "random" and (bool(self.draw) or self.drawn_by != "label")


class RowChange(NamedTuple):
    """`before` is None for a new row."""

    session_id: str
    before: list[str] | None
    after: list[str]


class Edit(NamedTuple):
    """The undo record of one save, with the file's `column_count` and text from before it.

    `reformatted` is `(serialized text, original text)`, and is set only if saving changed quoting or line endings.
    """

    changes: list[RowChange]
    column_count: int
    reformatted: tuple[str, str | None] | None


@dataclass
class LabelsFile:
    """`rows` includes title rows and unknown columns, so that saving preserves them."""

    path: Path
    questions: Sequence[str]
    rows: list[list[str]] = field(default_factory=lambda: [[SESSION_ID]])
    header_index: int = 0
    delimiter: str = ","
    byte_order_mark: str = ""
    original_text: str | None = None
    changes: list[RowChange] = field(default_factory=list)
    # Maps a `session_id` cell to the id of its session.
    resolve_id: Callable[[str], str] = str.lower

    @classmethod
    def read(cls, path: Path, questions: Sequence[str]) -> Self:
        # surrogateescape preserves bytes that are not UTF-8, as in a note saved by Excel.
        original_text = path.read_bytes().decode("utf-8", "surrogateescape")
        text = original_text.removeprefix("\ufeff")
        for delimiter in _DELIMITERS:
            for index, row in enumerate(_iter_rows(text[:_MAX_SNIFF_LENGTH], delimiter, strict=False)):
                if SESSION_ID in map(_normalize_heading, row):
                    rows = _parse_rows(path, text, delimiter)
                    return cls(path, questions, rows, index, delimiter, original_text[: -len(text)], original_text)
        raise InputError(f"{path} is not UTF-8, or has no {SESSION_ID} column. Add one, and save it as CSV UTF-8.")

    @classmethod
    def read_or_create(cls, path: Path, questions: Sequence[str]) -> Self:
        if not path.exists():
            return cls(path, questions)
        return cls.read(path, questions) if path.stat().st_size else cls(path, questions, original_text="")

    @property
    def header(self) -> list[str]:
        return self.rows[self.header_index]

    def require_question_column(self) -> None:
        if self.questions and not any(map(self._find_columns, [*self.questions, "group"])):
            raise InputError(f"{self.path} has no column for any question. Add one of {self.questions}.")

    def list_draw_ids(self) -> set[str]:
        columns = self._find_columns(self._get_metadata_heading("draw"))
        return {_get_text(row, column).casefold() for column in columns for row in self.rows} - {"", "draw"}

    def iter_cells(self, name: str) -> Iterator[Cell]:
        columns, id_column, header = self._find_columns(name), self._find_columns(SESSION_ID)[0], self.header
        metadata_columns, wordings = self._find_metadata_columns(), self._read_wordings(name)
        inferred = infer_wording(set(wordings.values()))
        for number, row in enumerate(self.rows[self.header_index + 1 :] if columns else (), self.header_index + 2):
            if len(row) == 1 and re.search(f"[{_DELIMITERS}]", row[0]) and not row[0].startswith("#"):
                raise InputError(f"{self.path}, row {number} is not separated by {self.delimiter!r} as the header is.")
            for column in columns:
                if (text := _get_text(row, column)) and row != header:
                    if not (session_id := self.resolve_id(_get_text(row, id_column))):
                        raise InputError(f"{self.path}, row {number} has a value under {name} and no {SESSION_ID}.")
                    wording = wordings.get(number, inferred)
                    cell = Cell(session_id, text, number, *_parse_metadata(row, metadata_columns), wording)
                    if cell.drawn not in ("", "random", "independent"):
                        raise InputError(
                            f"{self.path}, row {number}, column drawn: {cell.drawn!r} is not a way to select sessions. "
                            "Use random, independent (chosen without regard to jev's verdict), or an empty cell."
                        )
                    yield cell

    def add_label(self, name: str, cell: Cell, split: Split | None = None) -> None:
        """Write `cell` to a row that has the same metadata and no label under `name`, or else to a new row."""
        author_rows, metadata_columns = self._find_author_rows(cell), self._find_metadata_columns()
        wording_heading, record = _WORDING_PREFIX + name, cell.wording.format_record() if cell.wording else ""
        for row in author_rows:
            if self._read_cell(row, name) == cell.text and self._read_cell(row, wording_heading).startswith(record):
                return
        session_rows, values = self._rows_by_session[cell.session_id], {}
        for row in author_rows:
            is_same_draw = _parse_metadata(row, metadata_columns)[2:5] == (cell.drawn, cell.drawn_by, cell.draw)
            if is_same_draw and not self._read_cell(row, name):
                before = list(row)
                break
        else:
            before, row = None, [""] * self._find_columns(SESSION_ID)[0] + [cell.session_id]
            session_rows.append(row)
            self.rows.append(row)
            labeller, settles = cell.author
            values = self._build_metadata(finding=cell.finding, labeller=labeller, settles="yes" if settles else "")
            values |= self._build_metadata(drawn=cell.drawn, drawn_by=cell.drawn_by)
        values |= self._inherit_group_and_split(row, session_rows, split)
        values |= {name: cell.text} | self._build_metadata(draw=cell.draw, session_digest=cell.digest or "")
        if wording := cell.wording:
            has_text = any(other.id == wording.id and other.text for other in self._read_wordings(name).values())
            values[wording_heading] = wording.format_record(with_text=not has_text)
        self._write_cells(row, values)
        self.changes.append(RowChange(cell.session_id, before, list(row)))

    def mark_drawn(self, cells: Iterable[tuple[str, Cell]], draw: str) -> None:
        """Mark `cells`, each with its question, as part of the random sample `draw`, unless they are part of another.

        `drawn` applies to a whole row, so the cells move to a new row if theirs has labels that were not sampled.
        """
        columns, matches = self._find_metadata_columns(), dict[int, tuple[list[str], Cell, list[str]]]()
        for name, cell in cells:
            for row in self._find_author_rows(cell):
                stored = Cell(cell.session_id, self._read_cell(row, name), 0, *_parse_metadata(row, columns))
                record = self._read_cell(row, _WORDING_PREFIX + name).lower()
                wording_id = cell.wording.id if cell.wording and not cell.wording.is_inferred else ""
                if stored.text and not stored.has_draw and record.startswith(wording_id):
                    matches.setdefault(id(row), (row, stored, []))[2].append(name)
        # The file may also have the questions of other params.
        recorded = [text.removeprefix(_WORDING_PREFIX) for text in self.header if text.startswith(_WORDING_PREFIX)]
        label_columns = self._find_label_columns([*self.questions, *recorded])
        for row, cell, names in matches.values():
            before: list[str] | None = list(row)
            other_columns = label_columns - (sampled_columns := self._find_label_columns(names))
            if cell.selection != "random" and any(_get_text(row, column) for column in other_columns):
                new_row = ["" if index in other_columns else text for index, text in enumerate(row)]
                row[:] = ["" if index in sampled_columns else text for index, text in enumerate(row)]
                self.changes.append(RowChange(cell.session_id, before, list(row)))
                before, row = None, new_row
                self._write_cells(row, self._inherit_group_and_split(row, self._rows_by_session[cell.session_id]))
                self._rows_by_session[cell.session_id].append(row)
                self.rows.append(row)
            self._write_cells(row, self._build_metadata(drawn="random", drawn_by="label", draw=draw))
            self.changes.append(RowChange(cell.session_id, before, list(row)))

    def record_wording(self, name: str, cells: Iterable[Cell], wording: Wording) -> None:
        """Record that `cells`, which were read from this instance, answered `wording`."""
        with_text = not any(other.id == wording.id and other.text for other in self._read_wordings(name).values())
        for cell in cells:
            before = list(row := self.rows[cell.row - 1])
            self._write_cells(row, {_WORDING_PREFIX + name: wording.format_record(with_text)})
            self.changes.append(RowChange(cell.session_id, before, list(row)))
            with_text = False

    def confirm_wording(self, name: str, cell: Cell, current: Wording) -> None:
        """Record that `cell`, which was read from this instance, also applies to the wording `current`."""
        row, heading = self.rows[cell.row - 1], _WORDING_PREFIX + name
        before, stored = list(row), parse_wording_record(self._read_cell(row, heading))
        if stored and not stored.applies_to(current):
            self._write_cells(row, {heading: stored.confirm(current).format_record(with_text=True)})
            self.changes.append(RowChange(cell.session_id, before, list(row)))

    def revert_edit(self, edit: Edit) -> None:
        """Restore the rows of `edit`, and remove the columns that it added if they are empty."""
        for session_id, before, after in reversed(edit.changes):
            row = next((row for row in self._rows_by_session[session_id] if _trim_row(row) == _trim_row(after)), None)
            if row is None:
                raise InputError(f"Cannot undo: the row of {session_id} has changed. Correct it in {self.path}.")
            if before is None:
                self.rows = [other for other in self.rows if other is not row]
            else:
                row[:] = before
        column_count = max([edit.column_count, *(len(_trim_row(row)) for row in self.rows[self.header_index + 1 :])])
        del self.header[column_count:]

    def to_text(self) -> str:
        csv.writer(buffer := io.StringIO(), delimiter=self.delimiter).writerows(self.rows)
        return self.byte_order_mark + buffer.getvalue()

    @cached_property
    def _rows_by_session(self) -> defaultdict[str, list[list[str]]]:
        rows, id_column = defaultdict[str, list[list[str]]](list), self._find_columns(SESSION_ID)[0]
        for row in self.rows[self.header_index + 1 :]:
            text = _get_text(row, id_column)
            for session_id in {text.lower(), text.lower() if parse_uuid(text) else str(derive_session_id(text))}:
                rows[session_id].append(row)
        return rows

    def _find_columns(self, name: str) -> list[int]:
        """Match `name` ignoring case and spacing, except in a heading that is exactly another question's id."""
        return [
            index
            for index, heading in enumerate(map(str.strip, self.header))
            if heading == name
            or (
                _normalize_heading(heading) == _normalize_heading(name)
                and heading.removeprefix(_WORDING_PREFIX) not in self.questions
            )
        ]

    def _find_label_columns(self, names: Iterable[str]) -> set[int]:
        """Return the columns with the answers and the wording records of the questions `names`."""
        headings = (prefix + name for name in names for prefix in ("", _WORDING_PREFIX))
        return {column for heading in headings for column in self._find_columns(heading)}

    def _get_metadata_heading(self, name: str) -> str:
        """A question whose id is `name` takes that heading, and the metadata column is prefixed."""
        is_taken = name in map(_normalize_heading, self.questions) or self._find_columns(f"label:{name}")
        return f"label:{name}" if is_taken else name

    def _find_metadata_columns(self) -> list[int | None]:
        headings = map(self._get_metadata_heading, _METADATA_COLUMNS)
        finding, *others = (min(self._find_columns(heading), default=None) for heading in headings)
        # In a file of session-level labels, a "finding" column holds notes.
        return [finding if FINDINGS_MARKER_QUESTION in self.questions else None, *others]

    def _build_metadata(self, **values: str) -> dict[str, str]:
        return {self._get_metadata_heading(name): text for name, text in values.items() if text}

    def _inherit_group_and_split(
        self, row: Sequence[str], session_rows: Sequence[Sequence[str]], split: Split | None = None
    ) -> dict[str, str]:
        """Return the cells that `row` lacks, so that deleting the other `session_rows` cannot expose a test session."""
        values = {}
        for name, default in ("group", None), ("split", split):
            text = next(filter(None, (self._read_cell(other, name) for other in session_rows)), default)
            if text and not self._read_cell(row, name):
                values[name] = text
        return values

    def _find_author_rows(self, cell: Cell) -> list[list[str]]:
        """Return the rows with the session, content, finding and author of `cell`."""
        columns, rows = self._find_metadata_columns(), []
        for row in self._rows_by_session[cell.session_id]:
            finding, author, *_, digest = _parse_metadata(row, columns)
            if (finding, author, digest) == (cell.finding, cell.author.casefold(), cell.digest):
                rows.append(row)
        return rows

    def _read_wordings(self, name: str) -> dict[int, Wording]:
        """Map row numbers to the wording records of question `name`, each with the text that any row has for it."""
        if (column := min(self._find_columns(_WORDING_PREFIX + name), default=None)) is None:
            return {}
        wordings = {}
        for number, row in enumerate(self.rows[self.header_index + 1 :], self.header_index + 2):
            if (text := _get_text(row, column)) and row != self.header:
                if (wording := parse_wording_record(text)) is None:
                    raise InputError(
                        f"{self.path}, row {number}, column {self.header[column]}: {text[:80]!r} is not a wording "
                        "record. Restore the cell, or copy it from a label of the same wording."
                    )
                wordings[number] = wording
        texts = {wording.id: wording.text for wording in wordings.values() if wording.text}
        complete = {wording: replace(wording, text=texts.get(wording.id, "")) for wording in set(wordings.values())}
        return {number: complete[wording] for number, wording in wordings.items()}

    def _read_cell(self, row: Sequence[str], name: str) -> str:
        return next(filter(None, (_get_text(row, column) for column in self._find_columns(name))), "")

    def _write_cells(self, row: list[str], values: Mapping[str, str]) -> None:
        for name, text in values.items():
            if not self._find_columns(name):
                column_count = max(map(len, self.rows[self.header_index :]))
                self.header.extend([""] * (column_count - len(self.header)) + [name])
            row += [""] * (len(self.header) - len(row))
            row[self._find_columns(name)[0]] = f"'{text}" if text.startswith(_FORMULA_PREFIXES) else text


def create_id_resolver(
    session_ids: Container[str], external_ids: Iterable[tuple[str | None, str]] = ()
) -> Callable[[str], str]:
    """Return a `LabelsFile.resolve_id` that also accepts a chat's own id, or an external id of exactly one session."""
    ids_by_external_id: dict[str | None, str | None] = {}
    for external_id, session_id in external_ids:
        ids_by_external_id[external_id] = None if external_id in ids_by_external_id else session_id

    def resolve_id(text: str) -> str:
        if not text or text.lower() in session_ids:
            return text.lower()
        derived_id = str(derive_session_id(text))
        return derived_id if derived_id in session_ids else ids_by_external_id.get(text) or text.lower()

    return resolve_id


def save_labels(path: Path, questions: Sequence[str], apply_changes: Callable[[LabelsFile], None]) -> Edit:
    """Reread the file under a lock before `apply_changes`, because another process may have saved it."""
    with lock_file(path):
        labels = LabelsFile.read_or_create(path, questions)
        text, column_count = labels.to_text(), len(labels.header)
        apply_changes(labels)
        if labels.changes:
            with replace_atomically(path) as file:
                file.write(labels.to_text())
    return Edit(labels.changes, column_count, None if labels.original_text == text else (text, labels.original_text))


def undo_edit(path: Path, questions: Sequence[str], edit: Edit) -> None:
    """Revert `edit`, and preserve the changes that other processes have saved since."""
    with lock_file(path):
        labels = LabelsFile.read_or_create(path, questions)
        labels.revert_edit(edit)
        text: str | None = labels.to_text()
        if edit.reformatted and edit.reformatted[0] == text:
            text = edit.reformatted[1]
        if text is None:
            resolve_symlink(path).unlink(missing_ok=True)
        else:
            with replace_atomically(path) as file:
                file.write(text)


@lru_cache(maxsize=1024)
def _normalize_heading(text: str) -> str:
    return re.sub(r"[\s_-]+", "_", text.strip().casefold())


def _get_text(row: Sequence[str], column: int | None) -> str:
    text = row[column].strip() if column is not None and column < len(row) else ""
    return text[1:] if text.startswith("'") and text[1:].startswith(_FORMULA_PREFIXES) else text


def _parse_metadata(row: Sequence[str], columns: Sequence[int | None]) -> tuple[str, Author, str, str, str, str | None]:
    """Return the fields of `Cell` from `finding` to `digest`."""
    texts = ["" if column is None else _get_text(row, column) for column in columns]
    finding, labeller, settles, drawn, drawn_by, draw, digest = texts
    author = _parse_author(labeller, settles)
    return finding, author, drawn.casefold(), drawn_by.casefold(), draw.casefold(), digest.casefold() or None


@lru_cache(maxsize=256)
def _parse_author(labeller: str, settles: str) -> Author:
    return Author(labeller, settles.casefold() in ("yes", "true")).casefold()


def _trim_row(row: Sequence[str]) -> list[str]:
    return list(dropwhile(lambda text: not text, reversed(row)))[::-1]


def _iter_rows(text: str, delimiter: str, strict: bool) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict)


def _parse_rows(path: Path, text: str, delimiter: str) -> list[list[str]]:
    rows: list[list[str]] = []
    try:
        rows.extend(_iter_rows(text, delimiter, strict=True))
    except csv.Error as error:
        # Accept text after a closing quote, but not an unclosed quote, which would absorb the following rows.
        lines = io.StringIO(text, newline="")
        lenient_rows = [next(_iter_rows(line[:_MAX_SNIFF_LENGTH], delimiter, strict=False), []) for line in lines]
        if "field limit" in str(error) or any(row and row[-1].endswith(("\n", "\r")) for row in lenient_rows):
            raise InputError(f"{path}, row {len(rows) + 1} is not valid CSV: {error}. Check its quotes.") from None
        return lenient_rows
    return rows
