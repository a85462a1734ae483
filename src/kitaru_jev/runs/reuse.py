"""Decide whether stored rows came from the judge that this run would call."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from kitaru_jev.jev.client import is_stand_in
from kitaru_jev.params.model_names import STAND_IN_MODEL, is_pinned, is_same_model
from kitaru_jev.runs.summary import RunSummary


@dataclass
class ReusePolicy[T]:
    """`model` and `base_url` are those of the run, or None if unknown.

    An alias can move, and only a new response shows its target. So sessions judged under an alias stay in `deferred`,
    with their models, until the run has judged the others.
    """

    model: str | None
    base_url: str | None
    deferred: list[tuple[T, frozenset[str]]] = field(default_factory=list)

    def accepts_models(self, models: frozenset[str]) -> bool:
        if STAND_IN_MODEL in models:
            return len(models) == 1 and self._is_stand_in
        return not is_pinned(self.model) or all(is_same_model(model, self.model) for model in models)

    def should_defer(self, models: frozenset[str]) -> bool:
        return bool(models) and STAND_IN_MODEL not in models and not is_pinned(self.model)

    def iter_outdated(self, summary: RunSummary) -> Iterator[list[T]]:
        """Yield batches of deferred sessions to judge again. Those that remain in `deferred` are current."""
        while True:
            stored_models = {model for _, models in self.deferred for model in models}
            if summary.latest_model:
                current = {summary.latest_model}
                outdated = [session for session, models in self.deferred if models != current]
                self.deferred = [entry for entry in self.deferred if entry[1] == current]
            elif len(stored_models) > 1 and not summary.stopped:
                # Judging one session of the oldest model shows which model the alias points to.
                oldest = min(stored_models, key=_get_version_key)
                index = next(index for index, (_, models) in enumerate(self.deferred) if oldest in models)
                outdated = [self.deferred.pop(index)[0]]
            else:
                return
            if not outdated:
                return
            yield outdated

    @cached_property
    def _is_stand_in(self) -> bool:
        return self.base_url is not None and is_stand_in(self.base_url)


def _get_version_key(model: str) -> tuple[list[int], str]:
    return [int(number) for number in re.findall(r"\d{1,9}", model)], model
