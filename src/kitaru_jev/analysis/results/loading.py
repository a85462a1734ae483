"""The sources of rows: results files, a selection on a Kitaru server, and an experiment run."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

lazy from kitaru.api_models.v1.evaluation import EvaluationResponse
lazy from kitaru.api_models.v1.replay import ReplayResponse
lazy from kitaru.api_models.v1.session_node import SessionNodeListParams
lazy from kitaru.client.exceptions import NotFoundError

from kitaru_jev.analysis.results.grouping import RowFilter, group_rows
from kitaru_jev.analysis.results.model import QuestionResults
from kitaru_jev.analysis.results.population import Population, SessionOrigin
from kitaru_jev.errors import InputError
from kitaru_jev.storage.files.results import CHANGED_EXPERIMENT_SESSION_ERROR, CHANGED_SESSION_ERROR, Row, read_rows
from kitaru_jev.storage.files.stored_params import parse_stored_rubric
from kitaru_jev.storage.sessions.digest import compute_session_digest
from kitaru_jev.storage.sessions.metadata import SessionMetadata, list_models, list_tools
from kitaru_jev.storage.sessions.selection import Selection
from kitaru_jev.text import parse_uuid
lazy from kitaru_jev.concurrency import map_concurrently
lazy from kitaru_jev.storage.server.client import (
    PAGE_SIZE,
    KitaruServer,
    ListedSession,
    SessionListing,
    build_equals_filter,
)

# A dataclass evaluates its annotations, which would resolve the lazy imports. An alias is not evaluated.
type _Listing = SessionListing
type _Evaluations = Sequence[EvaluationResponse]
type _Replays = Sequence[ReplayResponse]
type _SessionsById = dict[uuid.UUID, ListedSession]
_NODE_LISTING_CONCURRENCY = 8


@dataclass(frozen=True)
class ResultsFile:
    """The rows of the file at `path`. They are streamed on each iteration, unless `rows` holds them."""

    path: Path
    rows: Sequence[Row] | None = None

    def __iter__(self) -> Iterator[Row]:
        return (row for _, row in read_rows(self.path)) if self.rows is None else iter(self.rows)

    def is_same(self, other: ResultsFile) -> bool:
        """Rows in memory may be an earlier run's, of a file that has since been written again."""
        if self.rows is None and other.rows is None:
            return self.path.samefile(other.path)
        return self.path.resolve() == other.path.resolve() and sorted(map(repr, self)) == sorted(map(repr, other))


def load_results_files(
    files: Sequence[Iterable[Row]], row_filter: RowFilter, selection: Selection | None = None
) -> list[QuestionResults]:
    if selection is None:
        return group_rows(files, row_filter, Population())
    # A session that failed before its metadata was read may belong to the selection, so it is never deselected.
    metadata = {
        row.session_id.lower(): replace(row.session or SessionMetadata(), models=None, tools=None, metadata={})
        for file in files
        for row in file
        if row.session_id and (row.session or row.error is None)
    }
    selected, replay_count = selection.filter_sessions(metadata)
    deselected = metadata.keys() - selected
    sources = ((row for row in file if (row.session_id or "").lower() not in deselected) for file in files)
    return group_rows(sources, row_filter, Population({}, deselected, replay_count, selection.has_version_number))


@dataclass(frozen=True)
class ServerRows:
    sessions: _Listing
    evaluations: _Evaluations

    @classmethod
    async def fetch(cls, server: KitaruServer, sessions: SessionListing) -> Self:
        return cls(sessions, await server.list_evaluations([session.id for session in sessions]))

    def group(self, row_filter: RowFilter) -> list[QuestionResults]:
        """Count every session by its newest matching row. A session without one is an error."""
        origins = _build_origins(self.sessions, row_filter)
        population = Population(origins, replays_left_out=self.sessions.replays_left_out)
        rows = _filter_rows(self.evaluations, self.sessions, row_filter, CHANGED_SESSION_ERROR)
        return group_rows([rows], row_filter, population, list(origins))


@dataclass(frozen=True)
class ExperimentRows:
    """An experiment run's sessions and rows: those that it wrote, and the baseline rows that it reused."""

    run_id: uuid.UUID
    replays: _Replays
    sessions_by_id: _SessionsById
    evaluations: _Evaluations

    @classmethod
    async def fetch(cls, server: KitaruServer, run_id: uuid.UUID) -> Self:
        if not (replays := await server.list_replays("experiment_run_id", [run_id])):
            raise InputError(f"Experiment run {run_id} has no replays. See `kitaru experiment run list`.")
        ids = [id_ for replay in replays for id_ in (replay.baseline_session_id, replay.result_session_id) if id_]
        sessions_by_id = {session.id: session for session in await server.select_sessions(Selection(ids))}
        return cls(run_id, replays, sessions_by_id, await server.list_evaluations([run_id], "experiment_run_id"))

    def group_baselines(self, row_filter: RowFilter) -> list[QuestionResults]:
        if self.replays[0].baseline_evaluation_mode == "none":
            raise InputError(
                f"Experiment run {self.run_id} did not judge its baselines, so it has nothing to compare with. Start "
                "it with the baseline evaluation mode `if_missing`, or gate on its replays with `kitaru-jev report`."
            )
        return self._group_sessions([replay.baseline_session_id for replay in self.replays], row_filter)

    def group(self, row_filter: RowFilter, counts_missing: bool = True) -> list[QuestionResults]:
        """Group the replays' rows. With `counts_missing`, a replay that has recorded no session is an error."""
        baseline_ids = {str(replay.result_session_id): str(replay.baseline_session_id) for replay in self.replays}
        session_ids = [replay.result_session_id for replay in self.replays if replay.result_session_id]
        missing = [f"replay of {replay.baseline_session_id}" for replay in self.replays if not replay.result_session_id]
        return [
            results.with_cases(case._replace(baseline_id=baseline_ids.get(case.session_id)) for case in results.cases)
            for results in self._group_sessions(session_ids, row_filter, missing if counts_missing else ())
        ]

    def _group_sessions(
        self, session_ids: Sequence[uuid.UUID], row_filter: RowFilter, missing: Sequence[str] = ()
    ) -> list[QuestionResults]:
        """Take the questions from the experiment's evaluators, so that one whose every task failed still counts."""
        sessions = [self.sessions_by_id[session_id] for session_id in session_ids]
        origins, questions = _build_origins(sessions, row_filter), []
        # Every replay of a run has the same agent version.
        origins |= dict.fromkeys(missing, SessionOrigin(next(iter(origins.values()), SessionOrigin()).version))
        configured = (parse_stored_rubric(config.params) for config in self.replays[0].evaluators)
        for rubric in [row_filter.rubric] if row_filter.rubric else filter(None, configured):
            available = dict.fromkeys([*rubric.row_names, *rubric.finding_questions.values()])
            if names := [name for name in available if name in (row_filter.questions or available)]:
                rubric_filter = replace(row_filter, rubric=rubric, questions=names)
                rows = _filter_rows(self.evaluations, sessions, rubric_filter, CHANGED_EXPERIMENT_SESSION_ERROR)
                questions += group_rows([rows], rubric_filter, Population(origins), list(origins))
        names = [results.name for results in questions]
        if len(set(names)) < len(names):
            raise InputError("Two evaluators of the experiment share a question id. Choose one with --params.")
        if unknown := set(row_filter.questions).difference(names):
            raise InputError(f"The experiment has no question {min(unknown)!r}.")
        return questions


async def load_node_metadata(server: KitaruServer, questions: Sequence[QuestionResults], by: str) -> None:
    """Add each session's models or tools to its origin. A server's listing lacks them, so its nodes are listed."""
    params = SessionNodeListParams(
        filter=build_equals_filter("node_type", "tool_call") if by == "tool" else None, size=PAGE_SIZE
    )
    origins = questions[0].population.origins if questions else {}  # shared by every question

    async def load_values(session_id: uuid.UUID) -> None:
        try:
            nodes = [node async for node in server.client.sessions.iter_nodes(session_id, params)]
        except NotFoundError:
            values = None
        else:
            values = list_tools(nodes) if by == "tool" else list_models(nodes)
        origins[str(session_id)] = origins[str(session_id)]._replace(values=values)

    await map_concurrently(load_values, filter(None, map(parse_uuid, origins)), _NODE_LISTING_CONCURRENCY)


async def load_digests(server: KitaruServer, questions: Sequence[QuestionResults], session_ids: Iterable[str]) -> None:
    """Add the digest of each of `session_ids` to its origin. Only for rows on `server`, which do not store one.

    A row that is older than its session's content does not count, so the current content is what was judged.
    """
    origins = questions[0].population.origins if questions else {}  # shared by every question

    async def load_digest(session_id: uuid.UUID) -> None:
        with suppress(NotFoundError):  # deleted since it was listed
            digest = compute_session_digest(await server.client.sessions.get_with_nodes(session_id))
            origins[str(session_id)] = origins[str(session_id)]._replace(digest=digest)

    missing_ids = (id_ for id_ in set(session_ids) if id_ in origins and origins[id_].digest is None)
    await map_concurrently(load_digest, filter(None, map(parse_uuid, missing_ids)), _NODE_LISTING_CONCURRENCY)


def _build_origins(sessions: Iterable[ListedSession], row_filter: RowFilter) -> dict[str, SessionOrigin]:
    # Names and slice values are masked later, under the params of the rows.
    return {
        str(session.id): SessionOrigin.from_metadata(
            session.get_masked_metadata() if row_filter.pair_by else session.unmasked_metadata,
            row_filter.pair_by,
            row_filter.by,
        )
        for session in sessions
    }


def _filter_rows(
    evaluations: Iterable[EvaluationResponse],
    sessions: Iterable[ListedSession],
    row_filter: RowFilter,
    stale_error: str,
) -> Iterator[Row]:
    """Skip the rows of other evaluators, and those of sessions in progress, which have no final verdict.

    A row that is older than its session's content becomes `stale_error`. Those come first, so a current row wins.
    """
    ended, current = {session.id: session for session in sessions if not session.in_progress}, []
    for evaluation in evaluations:
        rubric = parse_stored_rubric(evaluation.evaluator_params) if evaluation.session_id in ended else None
        if (
            rubric
            and evaluation.name in rubric.row_names
            and evaluation.name in (row_filter.rubric or rubric).row_names
        ):
            if ended[evaluation.session_id].is_judged_by(evaluation):
                current.append(evaluation)
            else:
                yield Row(session_id=str(evaluation.session_id), error=stale_error, evaluator_params=rubric)
    yield from map(Row.from_evaluation, current)
