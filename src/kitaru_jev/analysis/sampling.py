"""Partition sessions by the draws that could have selected them, so that each part is sampled uniformly.

Every draw of `label` takes a prefix of one fixed order, restricted to its population. A session's probability of
selection is therefore that of the deepest draw whose population contains it.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from kitaru_jev.analysis.results.model import QuestionResults
from kitaru_jev.analysis.results.population import Population
from kitaru_jev.labels.draws import Draw
from kitaru_jev.labels.parsing import Label
from kitaru_jev.labels.splits import Splits, get_sampling_key

_MIN_MISS_PROBABILITY = 0.001
_MIN_LABELLED_SURPLUS = 10
# The surplus that a subset can gain by chance, over the same labels read as one draw.
_CHANCE_SURPLUS = 3
_MIN_NAMED_DRAW_SIZE = 10


class RandomLabel(NamedTuple):
    """The label of a randomly sampled session, or `UNLABELLED` if it was given for other content.

    `is_in_key_order` means that it was drawn in `get_sampling_key` order, and not by the user's external draw.
    """

    label: Label
    is_in_key_order: bool
    draw_ids: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Sample:
    """`parts` omits the sessions that no draw covers. `labels` has None for a sampled session without a label."""

    parts: dict[str, Hashable]
    labels: dict[str, Label | None]


class _Prefix(NamedTuple):
    """A draw that selected each session of `population` whose sampling key is at most `depth`."""

    depth: bytes
    population: Collection[str]


def build_sample(
    results: QuestionResults, drawn: Mapping[str, RandomLabel], draws: Mapping[str, Draw], splits: Splits
) -> Sample:
    """Find the sample of `results` among the `drawn` labels. A draw that `draws` does not record is inferred."""
    session_ids = results.session_ids
    entries = {id_: drawn[id_] for id_ in session_ids if id_ in drawn}
    labelled = {id_: entry for id_, entry in entries.items() if entry.label.kind != "unlabelled"}
    if not labelled:
        return Sample({}, {})
    is_ordered = any(entry.is_in_key_order or entry.draw_ids for entry in labelled.values())
    keys = {id_: get_sampling_key(id_) for id_ in session_ids} if is_ordered else {}
    depths = _assign_depths(_list_recorded_prefixes(keys, labelled, draws))
    if any(entry.is_in_key_order and keys[id_] > depths.get(id_, b"") for id_, entry in labelled.items()):
        for id_, depth in _assign_depths(_infer_prefixes(results.population, keys, labelled)).items():
            depths[id_] = max(depth, depths.get(id_, b""))
    sampled_ids = {id_ for id_, depth in depths.items() if keys[id_] <= depth}
    parts = dict[str, Hashable](depths)
    for name, members in _group_external_draws(entries).items():
        sampled_ids |= members
        missed = _find_missed_sessions(results, members, len(set(map(splits.get_group, members))))
        # A named draw only divides the sessions that the external draws cover together, under the name None.
        parts |= {id_: (parts.get(id_), name) for id_ in (session_ids if name is None else parts) if id_ not in missed}
    return Sample(parts, {id_: labelled[id_].label if id_ in labelled else None for id_ in sampled_ids})


def _assign_depths(prefixes: Iterable[_Prefix]) -> dict[str, bytes]:
    """Map each session to the depth of the deepest of `prefixes` that covers it."""
    depths: dict[str, bytes] = {}
    for prefix in sorted(prefixes, key=lambda prefix: prefix.depth):
        depths |= dict.fromkeys(prefix.population, prefix.depth)
    return depths


def _list_recorded_prefixes(
    keys: Mapping[str, bytes], labelled: Mapping[str, RandomLabel], draws: Mapping[str, Draw]
) -> list[_Prefix]:
    """A draw ends at its last label. The prefixes are disjoint: each omits the sessions of deeper ones."""
    depths: dict[str, bytes] = {}
    for session_id, entry in labelled.items():
        for draw_id in entry.draw_ids:
            if draw_id in draws and draws[draw_id].contains_key(keys[session_id]):
                depths[draw_id] = max(keys[session_id], depths.get(draw_id, b""))
    prefixes, remaining = [], dict(keys)
    for draw_id in sorted(depths, key=depths.__getitem__, reverse=True):
        population = [id_ for id_, key in remaining.items() if draws[draw_id].contains_key(key)]
        prefixes.append(_Prefix(depths[draw_id], population))
        for session_id in population:
            del remaining[session_id]
    return prefixes


def _infer_prefixes(
    population: Population, keys: Mapping[str, bytes], labelled: Mapping[str, RandomLabel]
) -> list[_Prefix]:
    """Read the labels as one draw, or as one per results file, version or period if that leaves fewer unexplained."""
    order = sorted(keys, key=keys.__getitem__)

    def find_prefixes(subsets: Iterable[Sequence[str]]) -> tuple[int, list[_Prefix]]:
        found = [(subset, *_find_sampled_prefix(subset, labelled)) for subset in subsets]
        score = sum(max(surplus - _CHANCE_SURPLUS, 0) for _, _, surplus in found)
        return score, [_Prefix(keys[subset[length - 1]], subset) for subset, length, _ in found if length]

    score, prefixes = find_prefixes([order])
    if score + _CHANCE_SURPLUS >= sum(entry.is_in_key_order for entry in labelled.values()):
        return prefixes
    get_origin, get_sources = population.get_origin, population.source_masks.get
    start_times = [
        start for id_, entry in labelled.items() if entry.is_in_key_order and (start := get_origin(id_).started_at)
    ]
    first, last = min(start_times, default=None), max(start_times, default=None)
    key_functions: list[Callable[[str], Hashable]] = [
        get_sources,
        lambda id_: get_origin(id_).version.key,
        lambda id_: (get_sources(id_), get_origin(id_).version.key),
        lambda id_: first and last and (start := get_origin(id_).started_at) and first <= start <= last,
    ]
    alternatives = (find_prefixes(_partition_ids(order, get_key).values()) for get_key in key_functions)
    best_score, best_prefixes = max(alternatives, key=lambda alternative: alternative[0])
    return best_prefixes if best_score > score + _CHANCE_SURPLUS else prefixes


def _find_sampled_prefix(order: Sequence[str], labelled: Mapping[str, RandomLabel]) -> tuple[int, int]:
    """Return the length of the prefix in which labelled sessions most outnumber the others, and that surplus.

    Any prefix is an unbiased sample. Labels drawn from a subset, such as a cohort of failures, form no prefix.
    """
    if not (in_order := {id_ for id_ in order if id_ in labelled and labelled[id_].is_in_key_order}):
        return 0, 0
    # A label of an external draw is no evidence for or against a prefix.
    surpluses = accumulate((labelled[id_].is_in_key_order if id_ in labelled else -1 for id_ in order), initial=0)
    surplus, length = max((surplus, length) for length, surplus in enumerate(surpluses))
    prefix = set(order[:length])
    is_sample = surplus >= _MIN_LABELLED_SURPLUS or len(in_order - prefix) <= 1 < len(prefix) or in_order == prefix
    return (length, surplus) if is_sample else (0, 0)


def _group_external_draws(entries: Mapping[str, RandomLabel]) -> dict[str | None, set[str]]:
    """Return the sessions of all external draws under None, then those of each draw that is named and large enough."""
    members_by_name: defaultdict[str | None, set[str]] = defaultdict(set)
    for session_id, entry in entries.items():
        for name in () if entry.is_in_key_order else (None, *sorted(entry.draw_ids)):
            members_by_name[name].add(session_id)
    return {name: ids for name, ids in members_by_name.items() if name is None or len(ids) >= _MIN_NAMED_DRAW_SIZE}


def _find_missed_sessions(results: QuestionResults, sampled_ids: set[str], unit_count: int) -> set[str]:
    """Find the versions, results files and periods that `unit_count` independent draws would rarely miss by chance."""
    session_ids, population, missed = results.session_ids, results.population, set[str]()
    start_times = sorted({start for id_ in sampled_ids if (start := population.get_origin(id_).started_at)})

    def find_gap_index(session_id: str) -> int | None:
        """Return the index of the gap in `start_times` that the session started in, if any."""
        start = population.get_origin(session_id).started_at
        if start is None or not start_times:
            return None
        index = bisect_left(start_times, start)
        return None if start_times[index : index + 1] == [start] else index

    gaps = _partition_ids(session_ids, find_gap_index)
    versions = _partition_ids(session_ids, lambda id_: population.get_origin(id_).version.key)
    sources = _partition_ids(session_ids, population.source_masks.get)
    # There are about as many inner gaps as sampled sessions, so their test has Bonferroni's correction.
    tests = [(ids, 1 if index in (0, len(start_times)) else unit_count) for index, ids in gaps.items()]
    for ids, test_count in tests + [(ids, 1) for ids in (*versions.values(), *sources.values())]:
        miss_probability = test_count * (1 - len(ids) / len(session_ids)) ** unit_count
        if miss_probability < _MIN_MISS_PROBABILITY and sampled_ids.isdisjoint(ids):
            missed.update(ids)
    return missed


def _partition_ids(session_ids: Iterable[str], get_key: Callable[[str], Hashable]) -> dict[Hashable, list[str]]:
    subsets: defaultdict[Hashable, list[str]] = defaultdict(list)
    for session_id in session_ids:
        subsets[get_key(session_id)].append(session_id)
    return subsets
