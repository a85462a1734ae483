"""Declarations of the options that several commands share. Their fields are the API's keyword arguments."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, validators

from kitaru_jev.api.selection import ServerSelection
from kitaru_jev.api.sessions import Importer, SessionSource
from kitaru_jev.text import parse_uuid

ParamsPath = Annotated[Path, Parameter(help="The params, as a JSON or YAML file.")]
SessionId = Annotated[str, Parameter(help="Sessions on the server, by id.")]
ResultsArgument = Annotated[str, Parameter(help="Results files from `run --out`, or ids of sessions on the server.")]
JsonFlag = Annotated[bool, Parameter(name="--json", help="Print JSON.")]
MarkdownFlag = Annotated[bool, Parameter(help="Print Markdown, for a CI summary.")]
ServerUrl = Annotated[str | None, Parameter(help="Kitaru's URL, if not from KITARU_API_URL or `kitaru login`.")]
Concurrency = Annotated[int, Parameter(help="Sessions judged at once.", validator=validators.Number(gte=1, lte=256))]
PositiveCount = Annotated[int | None, Parameter(validator=validators.Number(gte=1))]
Count = Annotated[int | None, Parameter(validator=validators.Number(gte=0))]


@Parameter(name="*", group="Selection")
@dataclass(frozen=True)
class SelectionOptions:
    tag: Annotated[str | None, Parameter(help="Sessions with this tag.")] = None
    agent: Annotated[str | None, Parameter(help="Sessions of this agent, as NAME, NAME@VERSION or NAME@latest.")] = None
    cohort: Annotated[str | None, Parameter(help="Sessions in this cohort, as NAME or NAME@VERSION.")] = None
    experiment_run: Annotated[str | None, Parameter(help="The replays of the experiment run with this id.")] = None
    since: Annotated[
        str | None, Parameter(help="Sessions started at or after this date, time (UTC by default) or age (24h, 7d).")
    ] = None
    until: Annotated[
        str | None, Parameter(help="Sessions started before this time or age, or up to the end of this date.")
    ] = None
    all: Annotated[bool, Parameter(help="Every session.")] = False
    replays: Annotated[bool, Parameter(help="Keep the replays that --agent and --all leave out.")] = False
    server: ServerUrl = None


@Parameter(name="*")
@dataclass(frozen=True)
class FileOptions:
    sessions: Annotated[
        list[Path] | None,
        Parameter(consume_multiple=True, help="Files of sessions, chat logs or exported traces, in place of a server."),
    ] = None
    importer: Annotated[Importer | None, Parameter(help="The tool that exported the files after --sessions.")] = None
    importer_params: Annotated[str | None, Parameter(help="The importer's params: a JSON object, or a file.")] = None


@Parameter(name="*", group="Selection")
@dataclass(frozen=True)
class SessionOptions(FileOptions, SelectionOptions):
    pass


@dataclass(frozen=True)
class RowOptions(SelectionOptions):
    params: Annotated[Path | None, Parameter(help="Count the rows of these params, under their thresholds.")] = None
    question: Annotated[list[str] | None, Parameter(help="Only this question. May be repeated.")] = None
    model: Annotated[str | None, Parameter(help="Count the rows that this model answered.")] = None
    evaluator: Annotated[str | None, Parameter(help="Count the rows of this evaluator: NAME or NAME@VERSION.")] = None


@Parameter(name="*", group="Labels")
@dataclass(frozen=True)
class LabelOptions:
    labels: Annotated[list[Path] | None, Parameter(help="The labels, as a CSV file. May be repeated.")] = None
    kitaru_labels: Annotated[
        bool | None,
        Parameter(negative="--no-kitaru-labels", help="Read investigation answers as labels: the default on a server."),
    ] = None
    test: Annotated[
        bool, Parameter(help="Score the test split. If you change the check afterwards, label new test cases.")
    ] = False


@Parameter(name="*", group="Page")
@dataclass(frozen=True)
class PageOptions(FileOptions):
    html: Annotated[Path | None, Parameter(help="Also write an HTML page that links counts to sessions.")] = None
    transcripts: Annotated[int, Parameter(help="The number of transcripts in the page, worst first.")] = 200


def to_keywords(*groups: Any) -> dict[str, Any]:
    """Return the options in `groups` that differ from their defaults, as the API's keyword arguments."""
    options = ((option, getattr(group, option.name)) for group in groups for option in fields(group))
    return {option.name: value for option, value in options if value != option.default}


def create_session_source(options: SessionOptions, ids: Sequence[str]) -> SessionSource:
    conditions = {option.name: getattr(options, option.name) for option in fields(SelectionOptions)}
    selection = ServerSelection(ids, **conditions)
    return SessionSource.from_input(options.sessions, selection, options.importer, options.importer_params)


def split_results_arguments(arguments: Sequence[str], *groups: Any) -> tuple[list[str], dict[str, Any]]:
    """Return the arguments that are paths, and the API's keywords for the session ids and the options in `groups`."""
    ids = [argument for argument in arguments if parse_uuid(argument) and not Path(argument).exists()]
    return [argument for argument in arguments if argument not in ids], {"ids": ids, **to_keywords(*groups)}
