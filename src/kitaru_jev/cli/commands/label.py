"""`kitaru-jev label`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from kitaru_jev.cli.options import ParamsPath, PositiveCount, SessionOptions, create_session_source
from kitaru_jev.cli.output import print_output
from kitaru_jev.errors import InputError
from kitaru_jev.render.views.blocks import Block, Verbatim
from kitaru_jev.text import format_count
lazy from kitaru_jev.api.labels import confirm_labels
lazy from kitaru_jev.cli.labelling.queue import find_open_conflicts, open_queue, queue_in_dashboard
lazy from kitaru_jev.cli.labelling.terminal import LabellingLoop
lazy from kitaru_jev.labels.confirmation import Confirmation, find_rewording, format_confirm_command
lazy from kitaru_jev.labels.csv_file import create_id_resolver
lazy from kitaru_jev.labels.draws import Draw
lazy from kitaru_jev.labels.model import read_annotations
lazy from kitaru_jev.labels.store import LabelStore
lazy from kitaru_jev.labels.wording import LabelReader
lazy from kitaru_jev.storage.files.params import load_rubric
lazy from kitaru_jev.storage.server.client import KitaruServer

ChosenId = Annotated[str, Parameter(help="Sessions that you chose, by id. Their labels enter no rate.")]
_DEFAULT_DASHBOARD_COUNT = 100


def run_command(
    params: ParamsPath,
    /,
    *ids: ChosenId,
    labels: list[Path] | None = None,
    options: SessionOptions = SessionOptions(),
    question: list[str] | None = None,
    sample: PositiveCount = None,
    labeller: str | None = None,
    conflicts: bool = False,
    kitaru_labels: Annotated[bool | None, Parameter(negative="--no-kitaru-labels")] = None,
    dashboard: bool = False,
    allow_verdicts: bool = False,
    count_unblinded: bool = False,
    full: bool = False,
    split: Annotated[bool, Parameter(negative="--no-split")] = True,
    confirm: bool = False,
    investigation: list[str] | None = None,
    wording: list[str] | None = None,
    unrecorded_wording: list[str] | None = None,
) -> None:
    """Label sessions in a random order, on the evidence that jev gets and blind to its verdict. Saves, and resumes.

    Args:
        labels: The CSV file to create or add to. With --conflicts it may be repeated, and the first is written.
        question: Label only this question. May be repeated.
        sample: Stop after this many sessions of the order, which is the same for everyone. 100 for --dashboard.
        labeller: Your name, recorded with each label. By default, your login name.
        conflicts: Show each disagreement between labels, and settle it.
        kitaru_labels: With --conflicts, read investigation answers too: the default for sessions on a server.
        dashboard: Queue the sessions in Kitaru's dashboard instead, and print the URL.
        allow_verdicts: With --dashboard, queue sessions whose verdicts it shows. Their labels enter no rate.
        count_unblinded: As --allow-verdicts, but count the labels in the true failure rate and the error rates.
        full: Do not fold long text.
        split: Assign 30% of new sessions to the test split, which `report` hides.
        confirm: Confirm that the labels of a reworded --question still apply. PARAMS may be results files.
        investigation: With --confirm, confirm the answers in the investigation with this id. May be repeated.
        wording: With --confirm, the id of the earlier wording to confirm, if there are several. May be repeated.
        unrecorded_wording: With --confirm, the id of the wording that the labels without a record answered.
    """
    if confirm:
        if dashboard or conflicts or sample or labeller:
            raise InputError("--confirm applies to every label. Remove --dashboard, --conflicts, --sample, --labeller.")
        confirmations = confirm_labels(
            [params, *ids],
            question=question or (),
            labels=labels,
            investigation=investigation,
            wording=wording,
            unrecorded_wording=unrecorded_wording,
            server=options.server,
        )
        print_output([_format_confirmation(name, counts) for name, counts in confirmations.items()])
        return
    source = create_session_source(options, () if options.sessions else ids)
    rubric, paths = load_rubric(params), labels or []
    questions = rubric.labelled_questions
    if unknown := set(question or ()).difference(questions):
        raise InputError(f"There is no question {min(unknown)!r}. Choose from {list(questions)}.")
    has_findings = not rubric.label_unit.is_one_per_session
    for is_invalid, message in (
        (bool(paths) == dashboard, "Give either --labels FILE, or --dashboard to keep the answers in Kitaru."),
        (dashboard and conflicts, "Conflicts are settled in the terminal: give --labels FILE, and no --dashboard."),
        (dashboard and has_findings, "Findings are labelled in the terminal: give --labels."),
        (paths[1:] and not conflicts, "Give --labels once. Only --conflicts reads several files."),
        (kitaru_labels and not conflicts, "Labelling is blind to other answers. --kitaru-labels needs --conflicts."),
        (investigation or wording, "--investigation and --wording need --confirm."),
        (unrecorded_wording, "--unrecorded-wording needs --confirm."),
        ((allow_verdicts or count_unblinded) and not dashboard, "The terminal shows no verdicts. Add --dashboard."),
        (count_unblinded and ids, "--count-unblinded counts a random sample. Give it without ids."),
        (sample and ids, "--sample draws from a selection. Give it without ids."),
        (labeller is not None and not (labeller.strip() and labeller.isprintable()), "--labeller needs a name."),
    ):
        if is_invalid:
            raise InputError(message)
    # Conditions come first, since their labels can rule other questions out.
    names = sorted(dict.fromkeys(question or questions), key=lambda name: questions[name].applies_when is not None)
    with open_queue(source, ids) as full_queue:
        sample = sample or (_DEFAULT_DASHBOARD_COUNT if dashboard and not ids else None)
        queue, open_conflicts = full_queue._replace(ids=full_queue.ids[:sample]), None
        if dashboard:
            with KitaruServer(options.server) as server:
                operation = queue_in_dashboard(
                    *(server, queue.ids, questions, names, labeller, not ids),
                    stored_verdicts="count" if count_unblinded else "allow" if allow_verdicts else "refuse",
                    redact=rubric.params.redact,
                )
                print_output(server.run(operation))
            return
        if conflicts:
            reads_kitaru = not source.is_local if kitaru_labels is None else kitaru_labels
            kitaru = KitaruServer(options.server) if reads_kitaru else None
            open_conflicts = find_open_conflicts(paths, questions, names, queue, kitaru)
            disputed_ids = {key.session_id for key in open_conflicts}
            queue = queue._replace(ids=[session_id for session_id in queue.ids if str(session_id) in disputed_ids])
        store = LabelStore(
            *(paths[0], questions, labeller, create_id_resolver(set(map(str, full_queue.ids))), queue.read_digests),
            settles=conflicts,
            draw=None if ids or conflicts else Draw.from_session_ids(full_queue.ids),
            fill_split=split and not conflicts,
        )
        print_output(list(_build_provenance_notes(store, names, params)))
        if store.author.labeller and not labeller:
            print_output([f"Labelling as {store.author.labeller}. If others share it, give --labeller NAME."])
        loop = LabellingLoop(store, queue, rubric, names, not full, open_conflicts)
        ending = "Run the same command to go on."
        with suppress(EOFError):
            loop.run()
            ending = "No disagreement is left to show." if conflicts else "No session is left to show."
            if not conflicts and len(queue.ids) < len(full_queue.ids):
                ending = "That ends the sample. Raise --sample to go on."
    print_output([f"Saved {format_count(loop.saved_count, 'label')} to {paths[0]}. {ending}"])


def _build_provenance_notes(store: LabelStore, names: Sequence[str], params: Path) -> Iterator[Block]:
    """Say why sessions that have labels are asked about again."""
    if store.changed_ids:
        yield f"Asking again about {format_count(len(store.changed_ids), 'session')} whose content has changed."
    readers = {name: LabelReader.from_questions(name, store.questions) for name in names}
    rewordings = [
        rewording
        for name, reader in readers.items()
        if (rewording := find_rewording(name, reader, read_annotations(name, reader, [store.initial_file], ())))
    ]
    if rewordings:
        yield from (line for rewording in rewordings for line in rewording.describe())
        yield "Asking again under the new wording. If the labels still apply, quit and confirm them:"
        yield Verbatim(f"  {format_confirm_command(rewordings, [str(params)], None)}")


def _format_confirmation(name: str, counts: Confirmation) -> str:
    if not (counts.confirmed or counts.dropped or counts.recorded):
        return f"{name}: no label of another wording is left to confirm."
    details = {
        **{f"Had no wording record, and now have that of {id_}": count for id_, count in counts.recorded.items()},
        "Kept the verdict and swapped yes and no, since pass_when has flipped": counts.inverted,
        "Kept only the verdict, since the answer was removed or has the other verdict": counts.verdict_only,
        "Left out, since the answer has no equivalent": counts.dropped,
    }
    sentences = (f" {text}: {count:,}." for text, count in details.items() if count)
    return f"{name}: confirmed {format_count(counts.confirmed, 'label')}.{''.join(sentences)}"
