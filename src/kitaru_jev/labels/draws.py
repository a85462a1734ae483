"""Record which sessions a random draw could have selected, in `NAME.draws.jsonl` beside the labels file."""

import base64
import hashlib
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from kitaru_jev.labels.splits import get_sampling_key
from kitaru_jev.storage.files.atomic import append_atomically, lock_file, read_lines, resolve_symlink

_SUFFIX = ".draws.jsonl"
# Two populations of 100,000 sessions share a 6-byte hash with probability 0.00004.
_HASH_BYTES = 6
_ID_PATTERN = re.compile(r"draw-[0-9a-f]{12}")


@dataclass(frozen=True)
class Draw:
    """The population of a draw. `hashes` concatenates the sorted, truncated sampling keys of its sessions."""

    hashes: bytes

    @classmethod
    def from_session_ids(cls, session_ids: Iterable[object]) -> Self:
        return cls(b"".join(sorted({get_sampling_key(str(id_))[:_HASH_BYTES] for id_ in session_ids})))

    @cached_property
    def id(self) -> str:
        """Equal for equal populations, so resuming continues a draw. The prefix keeps it text in a spreadsheet."""
        return f"draw-{hashlib.sha256(self.hashes).hexdigest()[:12]}"

    def contains_key(self, sampling_key: bytes) -> bool:
        return sampling_key[:_HASH_BYTES] in self.members

    @cached_property
    def members(self) -> frozenset[bytes]:
        return frozenset(self.hashes[index : index + _HASH_BYTES] for index in range(0, len(self.hashes), _HASH_BYTES))


def save_draw(labels_path: Path, draw: Draw) -> None:
    """Append `draw` to the draws file of `labels_path`, unless that file has it."""
    path = resolve_symlink(labels_path).with_suffix(_SUFFIX)
    with lock_file(path):
        path.touch()
        if not any(_iter_draws(path, {draw.id})):
            record = {"id": draw.id, "sessions": base64.b64encode(draw.hashes).decode()}
            # An interrupted write may have left a line without its terminator.
            separator = "" if path.read_bytes()[-1:] in (b"", b"\n") else "\n"
            append_atomically(path, f"{separator}{json.dumps(record)}\n")


def load_draws(labels_path: Path, draw_ids: Collection[str]) -> dict[str, Draw]:
    """Return those of `draw_ids` that any draws file beside `labels_path` has, since a labels file may be renamed."""
    directories = {labels_path.parent, resolve_symlink(labels_path).parent} if draw_ids else ()
    paths = (path for directory in directories for path in directory.glob(f"*{_SUFFIX}"))
    return {draw.id: draw for path in paths for draw in _iter_draws(path, draw_ids)}


def _iter_draws(path: Path, draw_ids: Collection[str]) -> Iterator[Draw]:
    """Skip an unreadable file or line, and a record that does not hash to its id: such a draw is inferred instead."""
    with suppress(OSError):
        for _, line in read_lines(path):
            if (match := _ID_PATTERN.search(line)) and match[0] in draw_ids:
                with suppress(ValueError, LookupError, TypeError):
                    if (draw := Draw(base64.b64decode(json.loads(line)["sessions"]))).id == match[0]:
                        yield draw
