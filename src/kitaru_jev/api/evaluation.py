"""Judge many sessions, in this process or as tasks on a Kitaru server."""

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Unpack

from kitaru_jev.api.arguments import public_function
from kitaru_jev.api.messages import track_progress, warn
from kitaru_jev.api.selection import (
    ParamsInput,
    PathLike,
    SelectionOptions,
    ServerSelection,
    check_output_path,
    parse_params,
)
from kitaru_jev.api.sessions import Importer, SessionsInput, SessionSource
from kitaru_jev.concurrency import DEFAULT_CONCURRENCY, run_async, run_in_thread, run_sync
from kitaru_jev.errors import InputError, SetupError
from kitaru_jev.runs.summary import RunSummary
from kitaru_jev.storage.files.results_writer import ResultsWriter
from kitaru_jev.text import format_count
from kitaru_jev.verdicts.calibration import list_calibration_warnings
from kitaru_jev.verdicts.rubric import Rubric
lazy from kitaru_jev.analysis.results.loading import ResultsFile
lazy from kitaru_jev.api.results import Results
lazy from kitaru_jev.jev import JevClient
lazy from kitaru_jev.runs.file_run import check_appended_ids, run_file_sessions
lazy from kitaru_jev.runs.server_run import ServerRun
lazy from kitaru_jev.storage.server.client import KitaruServer

MAX_CONCURRENCY = 256


class EvaluationOptions(SelectionOptions, total=False):
    """The options of `run`, and `progress`."""

    importer: Importer | None
    importer_params: Mapping[str, Any] | PathLike | None
    append: bool
    force: bool
    concurrency: int
    worker: bool
    evaluator: str | None
    connection: str | None
    progress: bool


class RunStoppedError(SetupError):
    """An error that affects every session, such as a refused key, stopped a run. `results` holds what was judged."""

    results: Results


@public_function(EvaluationOptions)
def evaluate_sessions(
    params: ParamsInput,
    sessions: SessionsInput | None = None,
    output_path: PathLike | None = None,
    **options: Unpack[EvaluationOptions],
) -> Results:
    """Judge `sessions` with `params`, as `kitaru-jev run` does, and return their rows.

    `sessions` is a path, a chat dict or a `SessionView`, an iterable of them, or a `ServerSelection`. With
    `output_path` the rows are also saved as a results file, and a second call judges only what the file lacks.
    A session that cannot be judged has the outcome `errors`. An error that stops the run raises `RunStoppedError`.
    """
    return run_sync(_evaluate_sessions(params, sessions, output_path, options))


@public_function(EvaluationOptions)
async def evaluate_sessions_async(
    params: ParamsInput,
    sessions: SessionsInput | None = None,
    output_path: PathLike | None = None,
    **options: Unpack[EvaluationOptions],
) -> Results:
    """Like `evaluate_sessions`, without blocking the event loop. Cancelling it cancels the requests and jobs."""
    return await run_async(_evaluate_sessions(params, sessions, output_path, options))


@dataclass(frozen=True)
class Evaluation:
    """One run of `rubric` on `source`. The other fields are the options of `run`."""

    rubric: Rubric
    source: SessionSource
    output_path: Path | None = None
    append: bool = False
    force: bool = False
    concurrency: int = DEFAULT_CONCURRENCY
    worker: bool = True
    evaluator: str | None = None
    connection: str | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        check_output_path(self.output_path, *self.source.paths)
        self.source.check()
        if self.source.is_local and (self.evaluator or self.connection or not self.worker):
            raise InputError("--evaluator, --connection and --no-worker are for sessions on a server.")
        if self.append and not self.output_path:
            raise InputError("--append adds to a results file. Name it with --out.")
        if not 1 <= self.concurrency <= MAX_CONCURRENCY:
            raise InputError(f"--concurrency must be from 1 to {MAX_CONCURRENCY}, not {self.concurrency}.")

    async def run(self, on_start: Callable[[], None] = lambda: None) -> RunSummary:
        """Judge the sessions. `on_start` is called once they are selected, before the first request."""
        self.warn_about_calibration()
        summary = RunSummary(self.rubric, self._create_writer())
        with ExitStack() as stack:
            if summary.writer:  # opened first, so that however the run ends, an earlier run's file cannot pass for it
                stack.enter_context(summary.writer.open())
            if self.source.is_local:
                source = self.source
                if summary.writer and summary.writer.digests_by_user_id and not self.force:
                    directory = Path(stack.enter_context(TemporaryDirectory()))
                    source = await run_in_thread(source.make_rereadable, directory)
                    sessions, _ = await run_in_thread(source.read_untracked)
                    await run_in_thread(check_appended_ids, sessions, summary.writer)
                sessions, count = await run_in_thread(source.read_local)
                client = JevClient.from_env(os.environ)
                summary.advance = stack.enter_context(track_progress(count, self.progress))
                on_start()
                await run_file_sessions(sessions, summary, client, self.concurrency, self.force)
                return summary
            async with KitaruServer(self.source.selection.server) as server:
                listing = await server.call(self.source.selection.list_sessions(server))
                if not self.worker:
                    warn("Waiting for your workers. Ctrl-C cancels the jobs.")
                summary.advance = stack.enter_context(track_progress(len(listing), self.progress))
                server_run = self.create_server_run(server, summary)
                on_start()
                await server.call(server_run.judge_sessions(listing))
        return summary

    def warn_about_calibration(self) -> None:
        for name, message in list_calibration_warnings(self.rubric):
            warn(f"Warning: {name}: {message}")

    def create_server_run(self, server: KitaruServer, summary: RunSummary) -> ServerRun:
        concurrency = self.concurrency if self.worker else None
        return ServerRun(server, summary, concurrency, self.evaluator, self.connection, self.force, warn)

    def _create_writer(self) -> ResultsWriter | None:
        if self.output_path is None:
            return None
        source = self.source
        # The same call must get the same id, which is how `append` recognises its own interrupted run.
        inputs = source.selection, source.paths, [view.session.id for view in source.views]
        run_id = hashlib.sha256(repr((inputs, self.append, sorted(self.rubric.row_names))).encode()).hexdigest()[:12]
        return ResultsWriter(self.output_path, self.rubric, run_id, self.append, source.paths)


async def _evaluate_sessions(
    params: ParamsInput, sessions: SessionsInput | None, output_path: PathLike | None, options: Mapping[str, Any]
) -> Results:
    with TemporaryDirectory() as directory:
        rubric, conditions = parse_params(params), dict(options)
        check_output_path(output_path, params)
        run_keys = EvaluationOptions.__optional_keys__ - SelectionOptions.__optional_keys__
        settings = {key: conditions.pop(key) for key in run_keys & conditions.keys()}
        importer = settings.pop("importer", None), settings.pop("importer_params", None)
        selection = ServerSelection.from_options(sessions, conditions)
        source = await run_in_thread(SessionSource.from_input, sessions, selection, *importer)
        if sessions is not None and not (isinstance(sessions, ServerSelection) or source.is_local):
            raise InputError("sessions is empty. Pass at least one path, chat dict or SessionView.")
        path = Path(output_path or f"{directory}/results.jsonl")
        evaluation = Evaluation(rubric, source, path if output_path else None, **settings)
        summary = await replace(evaluation, output_path=path).run()
        rows = await run_in_thread(list, ResultsFile(path))
    # The file is in the order in which the answers arrived.
    rows.sort(key=lambda row: (source.read_order.get(row.session_id, -1), row.session_id or ""))
    results = Results([ResultsFile(path, rows)], summary=summary.to_dict())
    if summary.stopped:
        error = RunStoppedError(summary.stopped)
        error.results = results
        raise error
    if failed_count := summary.session_counts["failed"]:
        warn(f"{format_count(failed_count, 'session')} could not be judged. `Results.errors` has the causes.")
    return results
