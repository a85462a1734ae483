"""Split params into a fragment per row for a results file, and reassemble them when it is read."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pydantic_core import to_json

from kitaru_jev.storage.files.params import create_rubric
from kitaru_jev.verdicts.rubric import Rubric


def parse_stored_rubric(params: object) -> Rubric | None:
    """Return the shared rubric of a row's `params`, or None if they are not for an evaluator of this package."""
    try:
        return _parse_rubric_json(to_json(params))
    except ValueError:  # a lone surrogate, or excessive nesting
        return _parse_rubric_json(json.dumps(params))


def get_fragment_fields(rubric: Rubric, row_name: str) -> dict[str, Any]:
    """Return the fields in which a line stores its params. An error, which has no `row_name`, stores all of them."""
    fields_by_row = _split_params(rubric.stored_json)
    return fields_by_row.get(row_name) or fields_by_row[""]


@dataclass(eq=False)
class Fragment:
    """The params that one row depends on. `full_rubric` is set once every fragment of its params has been read."""

    row_name: str
    params: object
    rubric: Rubric
    question_number: int
    full_rubric: Rubric | None = None


class FragmentIndex:
    """The distinct fragments of one results file."""

    def __init__(self) -> None:
        self._by_row: defaultdict[tuple[str, str, int], list[Fragment]] = defaultdict(list)
        self._by_params_id: defaultdict[str, list[Fragment]] = defaultdict(list)
        self._changed_ids: set[str] = set()
        # How this package ends a line that stores one of the indexed fragments.
        self.line_suffixes: tuple[str, ...] = ()

    def add_line(self, fields: dict[str, Any]) -> Fragment | None:
        """Return the fragment in the `fields` of a line, or None if it has none."""
        name, params_id, number = fields.get("name"), fields.get("params_id"), fields.get("question_number")
        if not (isinstance(name, str) and isinstance(params_id, str) and isinstance(number, int)):
            return None
        params, fragments = fields.get("evaluator_params"), self._by_row[name, params_id, number]
        for fragment in fragments:
            if fragment.params == params:
                # A repeat usually starts the second session. Joining at every new fragment would take quadratic time.
                if self._changed_ids:
                    self.join_fragments()
                return fragment
        if (rubric := parse_stored_rubric(params)) is None or name not in rubric.row_names:
            return None
        fragments.append(fragment := Fragment(name, params, rubric, number))
        self._by_params_id[params_id].append(fragment)
        self._changed_ids.add(params_id)
        self.line_suffixes += (f'{json.dumps(params)}, "params_id": "{params_id}", "question_number": {number}}}\n',)
        return fragment

    def join_fragments(self) -> None:
        while self._changed_ids:
            fragments = self._by_params_id[params_id := self._changed_ids.pop()]
            latest = {fragment.question_number: fragment for fragment in fragments}
            rubric = parse_stored_rubric(_merge_fragments(latest[number] for number in sorted(latest)))
            if rubric and _compute_params_id(rubric) == params_id:
                for fragment in fragments:
                    # A fragment that was edited does not belong to the params that its id names.
                    expected = get_fragment_fields(rubric, fragment.row_name)["evaluator_params"]
                    fragment.full_rubric = rubric if parse_stored_rubric(expected) == fragment.rubric else None


@lru_cache(maxsize=4096)
def _parse_rubric_json(text: str | bytes) -> Rubric | None:
    try:
        return create_rubric(json.loads(text))
    except ValueError, RecursionError:
        return None


@lru_cache(maxsize=16)
def _split_params(stored_json: str) -> dict[str, dict[str, Any]]:
    """The cache key is the JSON text, because equal rubrics can spell their params differently."""
    rubric = create_rubric(params := json.loads(stored_json))
    params_id = _compute_params_id(rubric)
    return {"": {"evaluator_params": params}} | {
        name: {"evaluator_params": rubric.get_row_params(name), "params_id": params_id, "question_number": number}
        for number, name in enumerate(rubric.row_names, 1)
    }


def _compute_params_id(rubric: Rubric) -> str:
    text = json.dumps([rubric.row_names, rubric.dump_params()], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _merge_fragments(fragments: Iterable[Fragment]) -> dict[str, Any]:
    params: dict[str, Any] = {}
    for fragment in fragments:
        # A condition takes the position of its own row, not that of its first use.
        params.get("questions", {}).pop(fragment.row_name, None)
        for key, value in fragment.rubric.dump_params().items():
            previous = params.get(key)
            params[key] = previous | value if isinstance(previous, dict) and isinstance(value, dict) else value
    return params
