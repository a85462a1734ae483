"""Assign groups of sessions to the train, dev or test split, and define the order of the random sample."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from kitaru_jev.errors import InputError
from kitaru_jev.labels.csv_file import LabelsFile, Split

TEST_PROPORTION = 0.3
_SPLITS: tuple[Split, ...] = ("train", "dev", "test")
_FINDING_SEPARATOR = ", finding "


def make_case_key(session_id: str, finding: str = "") -> str:
    """Return the key of a case: a session, or one of its findings."""
    return f"{session_id}{_FINDING_SEPARATOR}{finding}" if finding else session_id


def get_case_session_id(key: str) -> str:
    return key.partition(_FINDING_SEPARATOR)[0]


def get_sampling_key(session_id: str) -> bytes:
    """Return the sort key of the random sample, for any selection. Stored samples depend on the `draw:` prefix."""
    return hashlib.sha256(f"draw:{session_id}".encode(errors="replace")).digest()


@dataclass(frozen=True)
class Splits:
    """A session without a group is its own group. A finding has the group, and so the split, of its session."""

    group_by_session: Mapping[str, str] = field(default_factory=dict)
    split_by_group: Mapping[str, Split] = field(default_factory=dict)

    @classmethod
    def from_files(cls, *files: LabelsFile) -> Self:
        """Read the `group` and `split` columns, on which `files` must agree."""
        groups, splits = _read_session_values(files, "group"), dict[str, Split]()
        for session_id, split in _read_session_values(files, "split").items():
            if split not in _SPLITS:
                raise InputError(f"Session {session_id} has the split {split!r}. Use train, dev or test.")
            group = groups.get(session_id, session_id)
            if (other_split := splits.setdefault(group, split)) != split:
                raise InputError(f"Group {group!r} is in both {other_split} and {split}. Keep it in one split.")
        return cls(groups, splits)

    @property
    def has_test(self) -> bool:
        return "test" in self.split_by_group.values()

    def get_group(self, key: str) -> str:
        session_id = get_case_session_id(key)
        return self.group_by_session.get(session_id, session_id)

    def get_split(self, key: str) -> Split:
        return self.split_by_group.get(self.get_group(key), "dev") if self.split_by_group else "dev"

    def assign_split(self, session_id: str) -> Split:
        """Return the split for an unlabelled session: its group's, or else one derived from the group's hash."""
        group = self.get_group(session_id)
        digest = hashlib.sha256(group.encode(errors="replace")).digest()
        return self.split_by_group.get(group, "test" if int.from_bytes(digest[:8]) < TEST_PROPORTION * 2**64 else "dev")


def _read_session_values(files: Sequence[LabelsFile], column: str) -> dict[str, str]:
    values: dict[str, str] = {}
    for file in files:
        for session_id, text, row, *_ in file.iter_cells(column):
            if values.setdefault(session_id, text.casefold()) != text.casefold():
                location = f"Row {row} of {file.path}" if len(files) > 1 else f"Row {row}"
                raise InputError(f"{location} gives session {session_id} a second {column}, {text!r}. Keep one.")
    return values
