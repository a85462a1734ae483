"""Exclude the labels that remain of a sample whose other labels are stale, because the remainder is not random.

A release changes some sessions and not others, and the changed ones are where new errors are.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from kitaru_jev.labels.model import Annotation
from kitaru_jev.labels.splits import get_case_session_id, get_sampling_key
from kitaru_jev.text import format_count


@dataclass(frozen=True)
class Attrition:
    """Each set has case keys. A case is stale if it was sampled, and no label of that sample applies to it now.

    `label` draws in sampling-key order, so the labels before its first stale case are still a random sample.
    """

    # The stale cases of the draws in key order, and the current labels after the first of them.
    ordered_stale: frozenset[str] = frozenset()
    ordered_excluded: frozenset[str] = frozenset()
    # The stale cases of all other samples, and the current labels of those samples.
    unordered_stale: frozenset[str] = frozenset()
    unordered_excluded: frozenset[str] = frozenset()

    @property
    def excluded(self) -> frozenset[str]:
        return self.ordered_excluded | self.unordered_excluded

    def describe_ordered(self) -> str | None:
        if not self.ordered_stale:
            return None
        excluded = format_count(len(self.ordered_excluded), "later label")
        return (
            f"The random sample has {format_count(len(self.ordered_stale), 'stale label')} and ends at the first"
            f"{f', which excludes {excluded}' if self.ordered_excluded else ''}. "
            "Run `kitaru-jev label` on these sessions to extend it."
        )

    def describe_unordered(self) -> str | None:
        if not self.unordered_excluded:
            return None
        return (
            f"The labels that `kitaru-jev label` did not draw include {len(self.unordered_stale):,} of other content "
            f"or wording, so the other {len(self.unordered_excluded):,} would give a biased error rate. Label the "
            "stale cases again, with the same `drawn` value, or remove all of those rows and label a random sample."
        )


def find_attrition(
    recorded: Mapping[str, Sequence[Annotation]],
    current: Mapping[str, Sequence[Annotation]],
    case_keys: Collection[str],
) -> Attrition:
    """`recorded` has all annotations of each case, and `current` those of each case whose label would count."""
    lost = {
        key: sampled
        for key, items in recorded.items()
        if key not in current and (sampled := [item for item in items if _was_sampled(item)])
    }
    if not lost:
        return Attrition()
    # A changed session may have findings with other ids, so a finding without a case makes its session stale.
    unlabelled_ids = set(map(get_case_session_id, case_keys)).difference(map(get_case_session_id, current))
    stale = {key for key in lost if key in case_keys or get_case_session_id(key) in unlabelled_ids}
    ordered_stale = frozenset(key for key in stale if _is_in_key_order(lost[key]))
    unordered_stale = frozenset(stale - ordered_stale)
    remaining = {key for key in current if key in case_keys}
    ordered = {key for key in remaining if _is_in_key_order(current[key])}
    cutoff = min(map(_get_session_sampling_key, ordered_stale), default=None)
    return Attrition(
        ordered_stale,
        frozenset(key for key in ordered if cutoff and _get_session_sampling_key(key) >= cutoff),
        unordered_stale,
        frozenset(remaining - ordered if unordered_stale else ()),
    )


def describe_unverified(count: int) -> str:
    return (
        f"The results record no content digest for {format_count(count, 'labelled case')}, so the labels may be of "
        "other content and do not count. Repeat the `kitaru-jev run` that wrote the results, which adds the digests. "
        "If you know that the content is the same, you can instead empty the labels' `session_digest` cells."
    )


def _was_sampled(annotation: Annotation) -> bool:
    """An answer that was edited after its verdict counts as lost: edits are likeliest where jev disagreed."""
    return annotation.selection != "verdict" or annotation.is_after_verdict


def _is_in_key_order(annotations: Sequence[Annotation]) -> bool:
    return any(item.is_after_verdict or (item.selection == "random" and item.is_in_key_order) for item in annotations)


def _get_session_sampling_key(case_key: str) -> bytes:
    return get_sampling_key(get_case_session_id(case_key))
