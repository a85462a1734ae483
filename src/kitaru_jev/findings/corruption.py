"""Corrupt a known-good finding, and check that the answers to the right questions change."""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from kitaru_jev.concurrency import map_concurrently, run_sync
from kitaru_jev.errors import InputError
from kitaru_jev.findings.extraction import AgentRun, FindingEntry, has_severity
from kitaru_jev.findings.grader import Grader, QualityMetrics
from kitaru_jev.findings.params import FindingsParams
from kitaru_jev.jev import Judge
from kitaru_jev.params.questions import MAX_REPEAT_DEVIATION
from kitaru_jev.state import State, to_jsonable

_SEVERITY_RANKS = {"info": 1, "low": 2, "minor": 2, "medium": 3, "high": 4, "major": 4, "critical": 5, "blocker": 6}


@dataclass(frozen=True)
class Corruption:
    """The pass probability of each question, before and after one corruption.

    `fell` is whether `target` dropped by more than jev's repeat noise. `moved` lists the questions that should
    have stayed within that noise and did not.
    """

    name: str
    target: str
    before: dict[str, float]
    after: dict[str, float]
    fell: bool
    moved: list[str]

    @property
    def passed(self) -> bool:
        return self.fell and not self.moved


def check_corruptions(
    judge: Judge,
    finding: Any,
    *,
    evidence: Any = None,
    inflated_severity: Any = "critical",
    questions: Mapping[str, Any] | None = None,
    redact: bool | list[str] = True,
) -> list[Corruption]:
    """Grade a known-good finding unchanged, without its evidence, and with its severity inflated."""
    params = FindingsParams.parse({"questions": questions, "redact": redact})
    grader = Grader(params, [QualityMetrics(params)])
    run = AgentRun(
        params, None, {"findings": [to_jsonable(finding, "finding")]}, evidence=to_jsonable(evidence, "evidence")
    )
    [entry] = grader.build_state(run).fields["cases"]
    if not entry["evidence"] or entry["missing"] or not has_severity(entry):
        raise InputError("A corruption check needs a finding with a severity and all of its evidence.")
    severity = entry["finding"]["severity"]
    if not _is_higher_severity(inflated_severity, severity):
        raise InputError(f"inflated_severity={inflated_severity!r} does not inflate {severity!r}. Pass a higher value.")
    variants = [
        entry,
        entry | {"evidence": []},
        entry | {"finding": entry["finding"] | {"severity": inflated_severity}},
    ]

    async def request_probabilities(variant: FindingEntry) -> dict[str, Decimal]:
        [reply] = (await grader.grade_state(State({"cases": [variant]}), judge)).replies
        return {
            name: params.per_finding[name].get_pass_probability(verdict.score or 0)
            for name, verdict in reply.verdicts.items()
        }

    before, *afters = run_sync(map_concurrently(request_probabilities, variants, len(variants)))
    # A question that references `evidence` is expected to change when that is removed.
    dependents = {
        name for name, question in params.per_finding.items() if "evidence" in question.get_referenced_fields()
    }
    corruptions = [("evidence_removed", "supported", dependents), ("severity_inflated", "severity", set())]
    return [
        Corruption(
            name,
            target,
            {key: float(p) for key, p in before.items()},
            {key: float(p) for key, p in after.items()},
            before[target] - after[target] > MAX_REPEAT_DEVIATION,
            [
                key
                for key in before
                if key not in {target, *exempt} and abs(before[key] - after[key]) > MAX_REPEAT_DEVIATION
            ],
        )
        for (name, target, exempt), after in zip(corruptions, afters, strict=True)
    ]


def _is_higher_severity(inflated: Any, severity: Any) -> bool:
    """Compare numbers, or names in `_SEVERITY_RANKS`. Any other name counts as higher unless the two are equal."""
    if isinstance(inflated, str) and isinstance(severity, str):
        inflated, severity = inflated.lower(), severity.lower()
        return bool(inflated != severity and _SEVERITY_RANKS.get(inflated, 9) > _SEVERITY_RANKS.get(severity, 0))
    return isinstance(inflated, int | float) and isinstance(severity, int | float) and inflated > severity
