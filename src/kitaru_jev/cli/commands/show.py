"""`kitaru-jev show`."""

import uuid
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from kitaru_jev.api.sessions import SessionSource
from kitaru_jev.cli import options
from kitaru_jev.cli.output import print_output, print_warning
from kitaru_jev.errors import InputError
from kitaru_jev.render.views.blocks import Block, Verbatim
from kitaru_jev.text import format_count, parse_uuid
lazy from kitaru_jev.analysis.held_out import TEST_SPLIT_WARNING, find_test_sessions, require_test_split
lazy from kitaru_jev.analysis.results.model import QuestionResults
lazy from kitaru_jev.analysis.session_selection import SelectedSession, SessionSelection, select_sessions
lazy from kitaru_jev.api.labels import create_results_id_resolver
lazy from kitaru_jev.api.results import RowSource
lazy from kitaru_jev.labels.csv_file import LabelsFile
lazy from kitaru_jev.labels.splits import Splits
lazy from kitaru_jev.render.json_output import serialize_session
lazy from kitaru_jev.render.terminal.output import print_blocks
lazy from kitaru_jev.render.terminal.transcript import print_session, print_wrapped
lazy from kitaru_jev.render.views.sessions import build_review_questions, format_selection_summary
lazy from kitaru_jev.storage.server import cohorts
lazy from kitaru_jev.storage.server.client import KitaruServer
lazy from kitaru_jev.storage.server.investigations import create_investigations
lazy from kitaru_jev.storage.sessions.readers import fetch_sessions

ShowArgument = Annotated[str, Parameter(help="Results files from `run --out`, then sessions by id, prefix or name.")]
_DEFAULT_PRINT_COUNT, _DEFAULT_REVIEW_COUNT = 3, 100
_READ_BATCH_SIZE = 200  # bounds the sessions held in memory
_SERVER_CONDITIONS = {"tag", "agent", "cohort", "experiment_run", "since", "until", "all"}


def run_command(
    *results: ShowArgument,
    rows: options.RowOptions = options.RowOptions(),
    files: options.FileOptions = options.FileOptions(),
    outcome: list[str] | None = None,
    labels: list[Path] | None = None,
    test: bool = False,
    limit: options.PositiveCount = None,
    full: bool = False,
    ids: bool = False,
    save_cohort: str | None = None,
    dashboard: bool = False,
    as_json: options.JsonFlag = False,
) -> None:
    """Print the worst failures: each conversation with the location marked, then its verdicts.

    Args:
        outcome: Select held, passed, measured, not_applicable, unavailable, errors or a label. May be repeated.
        labels: Hide the sessions that this CSV file puts in the test split. May be repeated.
        test: Show the test split in place of the other sessions. If you then change the check, label new test cases.
        limit: Take this many of the worst. By default 3 are printed, 100 go to the dashboard, and all elsewhere.
        full: Do not fold long text.
        ids: Print only the session ids, one per line.
        save_cohort: Save the sessions in Kitaru as a cohort of this name, to replay them.
        dashboard: Queue the sessions for review in Kitaru, each question pinned to its location, and print the URL.
    """
    if ids and as_json:
        raise InputError("Give either --ids or --json.")
    for path in files.sessions or ():
        if not path.exists():
            raise InputError(f"There is no file {path}. A session's id or name goes before --sessions.")
    source, references = _parse_arguments(results, options.to_keywords(rows))
    sessions = SessionSource.from_input(files.sessions, source.selection, files.importer, files.importer_params)
    questions = _load_questions(source)
    splits = _load_splits(labels or (), questions)
    test_ids = find_test_sessions(questions, splits)
    if test:
        require_test_split(splits)
        print_warning(TEST_SPLIT_WARNING)
        if not references:
            questions = [each.with_cases(c for c in each.cases if c.session_id in test_ids) for each in questions]
    selection = select_sessions(questions, rows.question or (), outcome or (), references, () if test else test_ids)
    selected, messages, created = selection.sessions[:limit], list[Block](), dict[str, Any]()
    if selected and (save_cohort is not None or dashboard):
        with KitaruServer(rows.server) as server:
            if save_cohort is not None:
                created["cohort"] = _save_cohort(server, save_cohort, selected, messages)
            if dashboard:
                created["investigations"] = _queue_reviews(server, selection, limit or _DEFAULT_REVIEW_COUNT, messages)
    if as_json:
        dashboard_url = source.fetch_dashboard_url()
        serialized = [serialize_session(session, _build_url(dashboard_url, session)) for session in selected]
        hidden = {"hidden_in_test_split": selection.hidden_count} if labels else {}
        print_output((), {"sessions": serialized, **hidden, **created}, as_json=True)
    elif ids:
        print_output([session.session_id for session in selected if parse_uuid(session.session_id)])
        print_blocks(
            [format_selection_summary(selection), *messages] if selection.hidden_count else messages, stderr=True
        )
    elif created or not selected:
        print_output([format_selection_summary(selection), *messages])
    else:
        _print_sessions(selection, limit or max(_DEFAULT_PRINT_COUNT, len(references)), source, sessions, fold=not full)


def _parse_arguments(arguments: Sequence[str], keywords: dict[str, Any]) -> tuple[RowSource, list[str]]:
    """Return the source of the rows, and the arguments that refer to sessions."""
    paths = [argument for argument in arguments if Path(argument).exists() and not Path(argument).is_dir()]
    if paths or _SERVER_CONDITIONS & keywords.keys():
        return RowSource.from_input(paths, keywords), [argument for argument in arguments if argument not in paths]
    missing_paths, id_keywords = options.split_results_arguments(arguments)
    return RowSource.from_input(missing_paths, id_keywords | keywords), id_keywords["ids"]


def _load_questions(source: RowSource) -> list[QuestionResults]:
    """Load every question, so that a session shows all of its verdicts, unless only `--question` can be grouped."""
    try:
        return replace(source, filters={**source.filters, "question": None}).group()
    except InputError:
        if "question" not in source.filters:
            raise
        return source.group()


def _load_splits(paths: Sequence[Path], questions: Sequence[QuestionResults]) -> Splits:
    files = [LabelsFile.read(path, [results.name for results in questions]) for path in paths]
    for file in files:
        file.resolve_id = create_results_id_resolver(questions)
    return Splits.from_files(*files)


def _print_sessions(
    selection: SessionSelection, limit: int, rows: RowSource, sessions: SessionSource, fold: bool
) -> None:
    visible, total, dashboard_url = selection.sessions[:limit], len(selection.sessions), rows.fetch_dashboard_url()
    can_read, missing_count = sessions.is_local or rows.has_server, 0
    print_wrapped(format_selection_summary(selection))
    for batch in batched(enumerate(visible, 1), _READ_BATCH_SIZE, strict=False):
        views = sessions.find_sessions([session.session_id for _, session in batch if can_read])
        views_by_id = {str(view.session.id): view for view in views}
        missing_count += len(batch) - len(views_by_id)
        for number, session in batch:
            title, url = f"Session {number:,} of {total:,}", _build_url(dashboard_url, session)
            print_session(session, title, views_by_id.get(session.session_id), url, fold)
    notes = []
    if not can_read:
        notes.append("To read the conversations, add --sessions FILE, or --server URL if they are in Kitaru.")
    elif missing_count:
        origin = "in the files after --sessions" if sessions.is_local else "on the server"
        notes.append(f"No conversation is shown for {format_count(missing_count, 'session')} not found {origin}.")
    if total > len(visible):
        notes.append(f"{total - len(visible):,} more: add --limit {total}, or a session's id or name.")
    if notes:
        print_wrapped("\n" + "\n".join(notes))


def _build_url(dashboard_url: str | None, session: SelectedSession) -> str | None:
    has_page = dashboard_url and parse_uuid(session.session_id)
    return f"{dashboard_url}/sessions/{session.session_id}" if has_page else None


def _list_session_ids(sessions: Sequence[SelectedSession], messages: list[Block]) -> list[uuid.UUID]:
    """Skip the results that have no session: an unreadable line, or a replay that failed before recording."""
    if not (ids := list(filter(None, (parse_uuid(session.session_id) for session in sessions)))):
        raise InputError("None of these results has a session, so there is nothing to give Kitaru.")
    if len(ids) < len(sessions):
        messages.append(f"Left out {format_count(len(sessions) - len(ids), 'result')} without a session.")
    return ids


def _save_cohort(
    server: KitaruServer, name: str, sessions: Sequence[SelectedSession], messages: list[Block]
) -> dict[str, Any]:
    ids = _list_session_ids(sessions, messages)
    cohort = server.run(cohorts.save_cohort(server, name, ids, "Picked by `kitaru-jev show`."))
    history = " Its earlier versions are unchanged." if cohort.version > 1 else ""
    messages += (
        f"Cohort {name}@{cohort.version} holds {format_count(cohort.session_count, 'session')}.{history} To replay:",
        Verbatim(f"  kitaru experiment run start EXPERIMENT --agent AGENT@VERSION --cohort-version {cohort.id}"),
    )
    return {"name": name, "version": cohort.version, "version_id": str(cohort.id), "sessions": cohort.session_count}


def _queue_reviews(
    server: KitaruServer, selection: SessionSelection, limit: int, messages: list[Block]
) -> list[dict[str, Any]]:
    sessions_by_id = {session.session_id: session for session in selection.sessions[:limit]}
    ids = _list_session_ids(list(sessions_by_id.values()), messages)
    server.run(server.group_by_agent(ids))  # raises for a session that the server lacks, which fetching would skip
    # A highlight refers to node ids, so the server's copy of the session is read.
    queue = {
        view.session.id: list(build_review_questions(sessions_by_id[str(view.session.id)], view))
        for view in fetch_sessions(server, ids)
    }
    description = "Picked by kitaru-jev, worst first. Each answer counts as a label."
    investigations = server.run(create_investigations(server, "kitaru-jev", description, queue))
    for investigation in investigations:
        messages += f"Review {format_count(investigation.sessions, 'session')} in Kitaru:", investigation.address
    if len(selection.sessions) > limit:
        messages.append(f"These are the worst. For all of them, add --limit {len(selection.sessions)}.")
    return [{"id": str(item.id), "sessions": item.sessions, "url": item.url} for item in investigations]
