"""Count a run's outcomes, and pass its rows to the results file."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kitaru_jev import __version__
from kitaru_jev.jev.limits import USD_PER_TOKEN
from kitaru_jev.storage.files.results import STATUSES, Row, Status, get_row_model
from kitaru_jev.storage.files.results_writer import ResultsWriter
from kitaru_jev.text import escape_control_characters
from kitaru_jev.verdicts.rubric import Rubric

_OUTCOMES = ("judged", "unavailable", "skipped", "failed", "repeated", "in_progress")
_MAX_DISTINCT_ERRORS = 100


@dataclass
class RunSummary:
    """`advance` is called once per session. `stopped` is the error that ended the run early."""

    rubric: Rubric
    writer: ResultsWriter | None = None
    advance: Callable[[], None] = lambda: None
    on_failed: Callable[[str | None, str], None] = lambda session_id, error: None
    sessions: Counter[str] = field(default_factory=Counter)
    statuses: Counter[tuple[str, Status]] = field(default_factory=Counter)
    sessions_by_error: dict[str, list[str]] = field(default_factory=dict)
    models: set[str] = field(default_factory=set)
    input_tokens: int = 0
    stopped: str | None = None
    latest_model: str | None = None

    @property
    def session_counts(self) -> dict[str, int]:
        return {outcome: self.sessions[outcome] for outcome in _OUTCOMES}

    @property
    def cost_usd(self) -> float:
        return self.input_tokens * USD_PER_TOKEN

    def to_dict(self) -> dict[str, Any]:
        """Return the output of `run --json`."""
        return {
            "sessions": self.session_counts,
            "questions": {
                name: {status: self.statuses[name, status] for status in STATUSES} for name in self.rubric.row_names
            },
            "models": sorted(self.models),
            "input_tokens": self.input_tokens,
            "cost_usd": self.cost_usd,
            "errors": [{"error": error, "sessions": sessions} for error, sessions in self.sessions_by_error.items()],
            "stopped": self.stopped,
        }

    def record_judged(self, rows: Sequence[Row], is_shared: bool = False) -> None:
        """With `is_shared`, `rows` come from an identical session's request, which has its own record."""
        if not is_shared:
            self.input_tokens += max(row.details.input_tokens for row in rows)
            self.models.update(row.details.model for row in rows if row.details.model)
            self.latest_model = max(collect_models(rows), default=self.latest_model)
        self.write_rows(rows)
        statuses = self.get_statuses(rows)
        self._count_session("unavailable" if set(statuses.values()) == {"unavailable"} else "judged", statuses)

    def record_skipped(self, statuses: Mapping[str, Status]) -> None:
        self._count_session("skipped", statuses)

    def record_repeated(self) -> None:
        self._count_session("repeated", {})

    def record_failed(self, session_id: str | None, error: str, **fields: Any) -> None:
        error = escape_control_characters(error)
        self.on_failed(session_id, error)
        is_listed = error in self.sessions_by_error or len(self.sessions_by_error) < _MAX_DISTINCT_ERRORS
        if is_listed and error != self.stopped:
            self.sessions_by_error.setdefault(error, []).append(session_id or fields["source"])
        self.write_rows([Row(session_id=session_id, error=error, **fields)])
        self._count_unjudged("failed")

    def record_in_progress(self, session_id: str, **fields: Any) -> None:
        """This does not fail the run, but it is stored as an error so that a gate counts the session as unjudged."""
        self.write_rows([Row(session_id=session_id, error="The session was still in progress.", **fields)])
        self._count_unjudged("in_progress")

    def record_unreached(self, session_id: str, has_reusable_rows: bool, **fields: Any) -> None:
        """Count a session that a stopped run did not judge. Rows that --force would have replaced remain valid."""
        if has_reusable_rows and self.writer:
            self.writer.mark_reused(session_id, **fields)
            self._count_unjudged("failed")
        else:
            self.record_failed(session_id, self.stopped or "The session was not judged.", **fields)

    def merge_batch(self, batch: RunSummary) -> None:
        """Add the verdicts and cost of `batch`, but not its failures, which a later batch may retry."""
        self.sessions.update({outcome: batch.sessions[outcome] for outcome in ("judged", "unavailable", "skipped")})
        self.statuses.update({key: count for key, count in batch.statuses.items() if key[1] != "errors"})
        self.models |= batch.models
        self.input_tokens += batch.input_tokens

    def get_statuses(self, rows: Sequence[Row]) -> dict[str, Status]:
        return {row.name: row.get_status(self.rubric.has_verdicts(row.name)) for row in rows}

    def write_rows(self, rows: Sequence[Row]) -> None:
        if self.writer:
            provenance = {"rubric": self.rubric, "package_version": __version__}
            self.writer.add_rows([row.model_copy(update=provenance) for row in rows])

    def _count_unjudged(self, outcome: str) -> None:
        self._count_session(outcome, dict.fromkeys(self.rubric.row_names, "errors"))

    def _count_session(self, outcome: str, statuses: Mapping[str, Status]) -> None:
        self.sessions[outcome] += 1
        self.statuses.update(statuses.items())
        self.advance()


def collect_models(rows: Iterable[Row]) -> frozenset[str]:
    return frozenset(filter(None, map(get_row_model, rows)))
