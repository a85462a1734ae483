"""What the report, calibration and comparison views share: rates, label notes, the population and the gates."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from kitaru_jev.analysis.label_matching import QuestionLabels
from kitaru_jev.analysis.results.model import PopulationSummary, QuestionResults
from kitaru_jev.analysis.results.population import AgentVersion
from kitaru_jev.analysis.statistics.inference import Rate
from kitaru_jev.analysis.true_rate import TrueRate
from kitaru_jev.labels.model import Annotation
from kitaru_jev.params.model_names import STAND_IN_MODEL, is_same_model
from kitaru_jev.params.validation import format_content
from kitaru_jev.render.views.blocks import MAX_LISTED_ITEMS, Block, Heading, Table, format_list
from kitaru_jev.text import format_count, to_single_line
lazy from kitaru_jev.analysis import gates as gate_types
lazy from kitaru_jev.analysis.gates import Gate

# An error on the cases that have this label.
ERROR_NAMES = {"fail": "false-pass", "pass": "false-fail"}
_MAX_LISTED_REGRESSIONS = 3
_ABSENT_LABELS_ADVICE = (
    "Absent labelled sessions count against the gate. Add their results; --agent, --since or --until can then exclude "
    "another release. If the sessions no longer exist, remove their rows from the labels file"
)
_MISSING_EVIDENCE_REASONS = {
    "rows": "there are no rows",
    "current rows": "the rows are stale: sessions changed after they were judged. Run `kitaru-jev run` again",
    "experiment rows": (
        "the rows are stale: sessions changed after they were judged. "
        "Run the experiment again with the baseline evaluation mode `force`"
    ),
    "judged rows": "every session is an error. Fix the errors that the report lists, and run again",
    "verdicts": "no question has pass_when, so there is no verdict to gate on",
    "pairs": "no session has a verdict in both runs. If their ids differ, add --pair-by",
    "test cases": "no session in the test split is labelled pass or fail",
}


def format_key(key: str) -> str:
    return key.replace("_", " ")


def format_rate(rate: Rate) -> str:
    if rate.low is None or rate.high is None:
        return "no cases"
    return f"{rate.count:,}/{rate.total:,} = {format_proportion(rate.count / rate.total, rate.low, rate.high)}"


def format_proportion(proportion: float, low: float, high: float) -> str:
    return f"{proportion:.1%} ({low:.1%} to {high:.1%})"


def format_true_rate(rate: TrueRate) -> str:
    if rate.is_estimate_supported:
        return format_proportion(rate.estimate, rate.low, rate.high)
    return f"{rate.low:.1%} to {rate.high:.1%}"


def format_instructions(results: QuestionResults) -> str:
    return to_single_line(format_content(results.question.instructions)) if results.question else ""


def format_annotation(annotation: Annotation) -> str:
    return f"{annotation.text} (Kitaru)" if annotation.row is None else f"{annotation.text} (row {annotation.row})"


def format_version(version: AgentVersion) -> str:
    agent = to_single_line(version.agent or (f"agent {version.agent_id}" if version.agent_id else "an unknown agent"))
    if version.number is not None:
        return f"{agent}@{version.number}"
    if version.id:
        return f"{agent}, version {to_single_line(version.id)}"
    return f"{agent} with no version" if version.agent_key else agent


def build_label_notes(labels: QuestionLabels) -> list[Block]:
    """List the labels that were excluded or counted as uncertain, and the agreement between labellers."""
    conflicts = [
        f"{key}: {' vs '.join(map(format_annotation, annotations))}" for key, annotations in labels.conflicts.items()
    ]
    blocks = [
        *format_list("Conflicting labels, counted as uncertain", conflicts),
        *format_list("Kitaru answers that are not labels, counted as uncertain", labels.unreadable),
    ]
    qualifier = "that appear to be " if labels.skews else ""
    uncounted = {
        "that match no result": labels.unmatched,
        "of other draws, not counted": labels.other_draws,
        "of sessions whose content has changed, not counted": labels.other_content,
        "of another wording of the question, not counted": labels.other_wording,
        f"{qualifier}selected by verdict, in no error rate": labels.selected_by_verdict,
    }
    blocks += (f"Labels {reason}: {len(keys):,}." for reason, keys in uncounted.items() if keys)
    if labels.after_verdict:
        blocks.append(
            f"Labels answered after the session was judged, in no rate: {len(labels.after_verdict):,}. Kitaru's review "
            "screen shows stored verdicts, and an edit counts as a new answer. Label in the terminal with --labels "
            "FILE, or, to count these answers, rename each investigation to kitaru-jev-random-unblinded-NAME: "
            f"{', '.join(dict.fromkeys(labels.after_verdict.values()))}."
        )
    blocks += filter(None, (labels.attrition.describe_ordered(), *labels.describe_biases()))
    blocks += format_list("Selected labels that disagree with jev", labels.selected_disagreements)
    if agreement := labels.agreement:
        kappa = "" if agreement.kappa is None else f", kappa {agreement.kappa:.2f}"
        blocks.append(f"Labellers agree on {format_rate(agreement)} of the cases labelled twice{kappa}.")
    if excluded := [f"{count:,} {split}" for split, count in labels.excluded_counts.items()]:
        blocks.append(f"Labels of other splits, not counted: {', '.join(excluded)}.")
    return blocks


def build_population_blocks(population: PopulationSummary, prefix: str = "Covered") -> list[Block]:
    text = f"{prefix}: {format_count(population.sessions, 'session')}"
    if any(map(_is_recorded, population.versions)):
        versions = [
            f"{count:,} of {format_version(version)}" if _is_recorded(version) else f"{count:,} with no agent recorded"
            for version, count in population.versions.items()
        ]
        hidden_count = len(versions) - MAX_LISTED_ITEMS
        more = [f"{hidden_count:,} more versions in --json"] if hidden_count > 0 else []
        text += f" ({'; '.join(versions[:MAX_LISTED_ITEMS] + more)})"
    if population.first_start and population.last_start:
        text += f", started {population.first_start:%Y-%m-%d %H:%M} to {population.last_start:%Y-%m-%d %H:%M} UTC"
    if population.models:
        text += f", judged by {to_single_line(' and '.join(population.models))}"
    if population.replays_left_out:
        text += f". Excluded {format_count(population.replays_left_out, 'replay')}: add --replays to count replays"
    return [f"{text}."]


def group_by[T, Key: Hashable](items: Iterable[T], get_key: Callable[[T], Key]) -> defaultdict[Key, list[T]]:
    groups = defaultdict[Key, list[T]](list)
    for item in items:
        groups[get_key(item)].append(item)
    return groups


def build_gates_table(gates: Sequence[Gate]) -> Table:
    rows = [
        ("passed" if gate.passed else "FAILED", gate.question, gate.name, format_gate_reason(gate)) for gate in gates
    ]
    return Table(["result", "question", "gate", "reason"], rows)


def build_gates_blocks(gates: Sequence[Gate]) -> list[Block]:
    return [Heading("Gates"), build_gates_table(gates)] if gates else []


def format_gate_failure(gate: Gate) -> str:
    subject = f" for {gate.question}" if gate.question else ""
    return f"Gate {gate.name} failed{subject}: {format_gate_reason(gate)}."


def format_gate_reason(gate: Gate) -> str:
    reason = (f"for {format_version(gate.version)} alone, " if gate.version else "") + _format_measurement(gate)
    return f"{reason}. {_ABSENT_LABELS_ADVICE}" if not gate.passed and _format_absent_count(gate) else reason


def _format_absent_count(gate: Gate) -> str:
    if isinstance(gate, gate_types.ErrorGate | gate_types.HeldOutGate | gate_types.ProportionGate) and gate.absent:
        return f" ({gate.absent:,} absent from the results)"
    return ""


def _is_recorded(version: AgentVersion) -> bool:
    return bool(version.agent_key) or version.is_known


def _format_measurement(gate: Gate) -> str:
    match gate:
        case gate_types.ModelGate() if is_same_model(gate.answered, STAND_IN_MODEL):
            return f"the stand-in answered, not jev. To test a gate with the stand-in, add --model {STAND_IN_MODEL}"
        case gate_types.ModelGate():
            return f"the params pin {gate.expected}, and {gate.answered} answered"
        case gate_types.StaleCalibrationGate():
            return gate.stale.describe()
        case gate_types.ContradictionGate():
            return (
                f"new random labels put the {ERROR_NAMES[gate.labelled]} rate at {gate.lower_bound:.4f} or more, "
                f"against a calibrated limit of {gate.maximum:g}. Run `kitaru-jev calibrate --out` with these labels"
            )
        case gate_types.VersionGate():
            return (
                f"{format_version(gate.absent)} is the newest version, and has no session in the results. "
                "To gate on an older one, add --agent NAME@VERSION"
            )
        case gate_types.HeldOutGate():
            errors = f"{gate.errors:,} wrong or unjudged of {gate.total:,} test cases labelled {gate.labelled}"
            return f"{errors}{_format_absent_count(gate)}, against a maximum of {gate.maximum:g}"
        case gate_types.EvidenceGate():
            return _MISSING_EVIDENCE_REASONS[gate.missing]
        case gate_types.ProportionGate():
            cases = f"{gate.count:,} of {gate.total:,} {gate.among} cases{_format_absent_count(gate)}"
            return f"{cases}, against a minimum of {gate.minimum:g}"
        case gate_types.ErrorGate():
            errors = f"{gate.errors:,} wrong or unjudged of {gate.total:,} cases labelled {gate.labelled}"
            errors += _format_absent_count(gate)
            bound = f"the rate's 95% upper bound is {gate.upper_bound:.4f}, against a maximum of {gate.maximum:g}"
            detail = f"{errors}: {bound}" if gate.total else errors
            return detail if gate.passed or not gate.attrition_note else f"{detail}. {gate.attrition_note.rstrip('.')}"
        case gate_types.BrokenGate():
            return _format_regressions(gate, f"--max-broken {gate.maximum}")
        case gate_types.RegressionGate():
            return _format_regressions(gate, format_count(gate.fixed, "fixed session"))


def _format_regressions(gate: gate_types.BrokenGate | gate_types.RegressionGate, limit: str) -> str:
    count = gate.regressions.total
    verbs = ("is within", "are within") if gate.passed else ("exceeds", "exceed")
    summary = f"{format_count(count, 'regression')} {verbs[count != 1]} {limit}"
    examples = ", ".join(
        f"{session_id} ({'still' if before == after else f'{format_key(before)}, now'} {format_key(after)})"
        for session_id, before, after in gate.sessions[:_MAX_LISTED_REGRESSIONS]
    )
    more_count, hidden_count = len(gate.sessions) - _MAX_LISTED_REGRESSIONS, count - len(gate.sessions)
    examples += f" and {more_count:,} more" if more_count > 0 else ""
    hidden = f"{hidden_count:,} hidden in the test split" if hidden_count else ""
    return f"{summary}: {', and '.join(filter(None, (examples, hidden)))}" if count else summary
