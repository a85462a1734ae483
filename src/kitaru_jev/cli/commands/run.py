"""`kitaru-jev run`."""

import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from kitaru_jev.api.selection import check_output_path
from kitaru_jev.api.sessions import SessionSource
from kitaru_jev.cli import restore_gc_threshold
from kitaru_jev.cli.options import Concurrency, JsonFlag, ParamsPath, SessionId, SessionOptions, create_session_source
from kitaru_jev.cli.output import print_output, print_warning
from kitaru_jev.concurrency import DEFAULT_CONCURRENCY, run_sync
from kitaru_jev.errors import InputError
lazy from kitaru_jev.api.evaluation import Evaluation
lazy from kitaru_jev.render.views.run import build_error_blocks, build_run_blocks, format_session_counts
lazy from kitaru_jev.runs.summary import RunSummary
lazy from kitaru_jev.runs.watch import Watch
lazy from kitaru_jev.storage.files.params import load_rubric
lazy from kitaru_jev.storage.server.client import KitaruServer, ListedSession
lazy from kitaru_jev.storage.server.polling import SessionPoller

_WATCH_SCOPE = "it follows new sessions on a server, selected by --agent, --tag, --since or --all."


def run_command(
    params: ParamsPath,
    /,
    *ids: SessionId,
    options: SessionOptions = SessionOptions(),
    out: Path | None = None,
    append: bool = False,
    force: bool = False,
    watch: bool = False,
    concurrency: Concurrency = DEFAULT_CONCURRENCY,
    worker: Annotated[bool, Parameter(negative="--no-worker")] = True,
    evaluator: str | None = None,
    connection: str | None = None,
    as_json: JsonFlag = False,
) -> int:
    """Judge sessions from files, or on the server as Kitaru tasks. Run it again to resume.

    Args:
        out: The results file, which becomes the record of this run. Its other rows move to FILE.replaced.
        append: Keep the rows of other sessions and questions in the results file.
        force: Judge sessions again even if they have current rows.
        watch: Keep judging the selection as its sessions end, until stopped.
        worker: Run a worker for the jobs in this process; --no-worker leaves them to your own workers.
        evaluator: The evaluator's name on the server, if not typesafe-judge or typesafe-findings.
        connection: The Kitaru connection with the key, if not the default one.
    """
    source, rubric = create_session_source(options, ids), load_rubric(params)
    check_output_path(out, params)
    if watch:
        _check_watch_options(source, bool(out or append), force)
    progress = sys.stderr.isatty()
    evaluation = Evaluation(rubric, source, out, append, force, concurrency, worker, evaluator, connection, progress)
    with _interrupt_on_signals():
        summary = _watch_selection(evaluation, as_json) if watch else run_sync(evaluation.run(restore_gc_threshold))
    blocks = build_run_blocks(summary)
    if source.is_local and not out:
        blocks.append("The rows were not kept. Add --out results.jsonl to keep them.")
    print_output(blocks, summary.to_dict(), as_json)
    if summary.stopped:
        print_warning(f"The run stopped: {summary.stopped}")
    return int(bool(summary.stopped if watch else summary.session_counts["failed"]))


@contextmanager
def _interrupt_on_signals() -> Iterator[None]:
    """Cancel the jobs on SIGTERM, which a CI runner sends, and on SIGINT, which a shell's background job ignores."""
    previous = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _check_watch_options(source: SessionSource, has_output: bool, force: bool) -> None:
    selection = source.selection
    fixed_selections = {
        "--sessions": source.paths,
        "session ids": selection.ids,
        "--cohort": selection.cohort,
        "--experiment-run": selection.experiment_run,
        "--until": selection.until,
    }
    if option := next((name for name, value in fixed_selections.items() if value), None):
        raise InputError(f"--watch cannot take {option}: {_WATCH_SCOPE}")
    if not selection.has_conditions:
        raise InputError(f"--watch needs a selection: {_WATCH_SCOPE}")
    if force:
        raise InputError("--watch judges nothing twice. Run once with --force, and then with --watch.")
    if has_output:
        raise InputError(
            "--watch keeps its rows on the server, since a results file is the record of a run that has ended. "
            "Give `kitaru-jev report` the same selection, or run it without --watch to write a file."
        )


def _watch_selection(evaluation: Evaluation, as_json: bool) -> RunSummary:
    total, selection = RunSummary(evaluation.rubric), evaluation.source.selection.parse()

    async def judge_batch(batch: RunSummary, sessions: Sequence[ListedSession]) -> None:
        message = "TypeSafe does not answer. Still trying; check TYPESAFE_BASE_URL if it lasts."
        server_run = evaluation.create_server_run(server, batch)
        await replace(server_run, on_outage=cache(lambda: print_warning(message))).judge_sessions(sessions)

    def print_batch(batch: RunSummary) -> None:
        now = datetime.now(UTC).replace(microsecond=0)
        line = f"{now:%F %T} UTC  {format_session_counts(batch)}, ${batch.cost_usd:.4f}"
        data = {"batch_at": now.isoformat(), **batch.to_dict()}
        print_output([line, *build_error_blocks(batch.sessions_by_error)], data, as_json)
        if batch.stopped and not total.stopped:
            print_warning(f"These will be asked again: {batch.stopped}")

    evaluation.warn_about_calibration()
    with suppress(KeyboardInterrupt), KitaruServer(evaluation.source.selection.server) as server:
        judges = "" if evaluation.worker else ", for your workers to judge"
        print_warning(f"Watching {server.address}{judges}. Ctrl-C ends it.")
        restore_gc_threshold()
        server.run(Watch(SessionPoller(server, selection), total, judge_batch, print_batch, print_warning).run())
    return total
