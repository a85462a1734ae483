"""Check labels against the content and wording of results, and confirm the labels of an earlier wording."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypedDict, Unpack

from kitaru_jev.analysis.label_matching import LabelSource
from kitaru_jev.analysis.results.loading import ResultsFile, load_digests
from kitaru_jev.analysis.results.model import QuestionResults
from kitaru_jev.api.arguments import public_function
from kitaru_jev.api.results import RowSource
from kitaru_jev.api.selection import ParamsInput, PathLike, list_paths, parse_params, to_list
from kitaru_jev.errors import InputError, RewordedError
from kitaru_jev.labels import confirmation
from kitaru_jev.labels.confirmation import Confirmation
from kitaru_jev.labels.csv_file import LabelsFile, create_id_resolver
from kitaru_jev.labels.model import read_annotations
from kitaru_jev.labels.wording import LabelReader, Wording, get_wording
from kitaru_jev.params.questions import Question
from kitaru_jev.text import parse_uuid
lazy from kitaru_jev.storage.server import investigations
lazy from kitaru_jev.storage.server.client import KitaruServer


def create_results_id_resolver(questions: Sequence[QuestionResults]) -> Callable[[str], str]:
    origins = {id_: results.population.get_origin(id_) for results in questions for id_ in results.session_ids}
    return create_id_resolver(origins, ((origin.external_id, id_) for id_, origin in origins.items()))


def fetch_digests(label_source: LabelSource, questions: Sequence[QuestionResults], source: RowSource) -> None:
    """Add the labelled sessions' digests to rows from a server, which do not store them."""
    label_source.has_server_rows = not source.files
    if not source.files and (session_ids := label_source.list_ids_with_digest(questions)):
        with KitaruServer(source.selection.server) as server:
            server.run(load_digests(server, questions, session_ids))


def require_confirmed_wordings(
    label_source: LabelSource, questions: Sequence[QuestionResults], source: RowSource
) -> None:
    if not (rewordings := label_source.find_rewordings(questions)):
        return
    lines = [line for rewording in rewordings for line in rewording.describe()]
    lines.append(
        "If the question now means something else, label again with `kitaru-jev label`, and these labels are left out. "
        "If they still apply, confirm them. Each keeps its verdict, so a flip of pass_when swaps its yes and no."
    )
    if isinstance(params := source.filters.get("params"), str | os.PathLike):
        references = [os.fspath(params)]
    elif not (references := [str(file.path) for file in source.files if file.path.is_file()]):
        references = ["PARAMS"]
        lines.append("PARAMS is the params file with the new wording. In Python, call `confirm_labels`.")
    command = confirmation.format_confirm_command(rewordings, references, source.selection.server)
    raise RewordedError("\n".join(lines), command)


class ConfirmOptions(TypedDict, total=False):
    """The options that choose the labels to confirm."""

    labels: PathLike | Iterable[PathLike] | None
    investigation: str | Sequence[str] | None
    wording: str | Sequence[str] | None
    unrecorded_wording: str | Sequence[str] | None
    server: str | None


@public_function(ConfirmOptions)
def confirm_labels(
    params: ParamsInput | Sequence[PathLike],
    *,
    question: str | Sequence[str],
    **options: Unpack[ConfirmOptions],
) -> dict[str, Confirmation]:
    """Confirm that labels of an earlier wording apply to the one in `params`, as `kitaru-jev label --confirm` does.

    `params` may also be results files. Each label keeps its verdict. Return the counts for each `question`.
    """
    labels, investigation, server = options.get("labels"), options.get("investigation"), options.get("server")
    requested_ids = to_list(options.get("wording"))
    names, paths, investigation_ids = (
        to_list(question),
        list(map(Path, list_paths("labels", labels))),
        to_list(investigation),
    )
    if not names or not (paths or investigation_ids):
        raise InputError("--confirm needs --question ID, and --labels FILE or --investigation ID. Add them.")
    if invalid := [text for text in investigation_ids if not parse_uuid(text)]:
        raise InputError(f"--investigation takes an id, not {invalid[0]!r}. See `kitaru investigation list`.")
    questions = _load_questions(params, names)
    readers = {name: LabelReader.from_questions(name, questions) for name in names}
    files, answers = [LabelsFile.read(path, list(questions)) for path in paths], []
    if investigation_ids:
        with KitaruServer(server) as kitaru:
            answers = kitaru.run(investigations.read_investigation_answers(kitaru, investigation_ids, names))
    wording_ids, confirmations = {}, {name: Confirmation() for name in names}
    unrecorded_ids = to_list(options.get("unrecorded_wording"))
    unrecorded: dict[Path, dict[str, Wording | None]] = {path: {} for path in paths}
    for name, reader in readers.items():
        earlier = (
            a.wording for a in read_annotations(name, reader, files, answers) if not reader.is_current(a.wording)
        )
        wording_ids[name] = confirmation.select_wording_ids(name, filter(None, earlier), requested_ids)
        for file in files:
            wording = unrecorded[file.path][name] = confirmation.select_unrecorded_wording(
                name, file, get_wording(name, questions), unrecorded_ids, requested_ids
            )
            if wording and not (requested_ids or wording_ids[name]):
                wording_ids[name] = {wording.id}
    for path in paths:
        confirmation.confirm_file(path, questions, wording_ids, unrecorded[path], confirmations)
    if records := confirmation.confirm_answers(answers, readers, wording_ids, confirmations):
        with KitaruServer(server) as kitaru:
            kitaru.run(investigations.update_wording_records(kitaru, records))
    return confirmations


def _load_questions(params: ParamsInput | Sequence[PathLike], names: Sequence[str]) -> Mapping[str, Question]:
    """Return at least the questions `names` and their conditions."""
    items = to_list(params)
    if len(items) == 1 and not _is_results_file(items[0]):
        questions = dict(parse_params(items[0]).labelled_questions)
    else:
        questions = {}
        for rubric in {
            row.rubric for path in list_paths("params", items) for row in ResultsFile(Path(path)) if row.rubric
        }:
            # A row of findings stores the defaults of the questions that it does not depend on.
            for name in (name for name in names if rubric.get_question(name)):
                if name in questions and get_wording(name, questions) != get_wording(name, rubric.labelled_questions):
                    raise InputError(f"The results have several wordings of {name}. Give the params file instead.")
                for each in filter(None, (name, rubric.labelled_questions[name].applies_when)):
                    questions[each] = rubric.labelled_questions[each]
    if unknown := [name for name in names if name not in questions]:
        raise InputError(f"There is no question {unknown[0]!r} in {', '.join(map(str, items))}. Correct --question.")
    return questions


def _is_results_file(params: object) -> bool:
    if isinstance(params, str | os.PathLike):
        with suppress(OSError, ValueError, TypeError), Path(params).open("rb") as file:
            return "session_id" in json.loads(file.readline())
    return False
