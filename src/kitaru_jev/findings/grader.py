"""`Grader`, which every route uses, and its metric groups: finding quality, detected objectives and the report."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import chain, islice
from typing import Any, Self

from kitaru_jev.concurrency import DEFAULT_CONCURRENCY, map_concurrently, run_in_thread
from kitaru_jev.errors import REDUCE_STATE_HINT, InputError, TooLargeError
from kitaru_jev.findings import extraction
from kitaru_jev.findings.extraction import AgentRun, FindingEntry
from kitaru_jev.findings.params import DETECTION_METRIC, FindingsParams, get_metric_name
from kitaru_jev.params.questions import MAX_CHOICE_LABELS, Choice, Option, Verdict
from kitaru_jev.text import format_count, format_decimal, is_blank, to_decimal, to_single_line
from kitaru_jev.verdicts.details import FindingAnswer
from kitaru_jev.verdicts.requests import Reply, Request, request_verdicts
lazy from kitaru_jev.jev import Judge
lazy from kitaru_jev.state import State, sanitize_fields

MAX_IDS_IN_COMMENT = 10
# Well within the 32k tokens that a state and one question may take.
MAX_CHOICE_BYTES = 48_000
# This option goes first, because jev favours the first option and a false match is the worse error.
_NO_MATCH = Option(label="none", description="No finding listed here reports this problem.")


@dataclass(frozen=True)
class Metric:
    """`score` is exact, so that 4 of 5 meets a `floor` of 0.8. It is None if there was nothing to grade."""

    key: str
    score: Fraction | None
    comment: str
    metadata: dict[str, Any]
    floor: float | None
    findings: Sequence[FindingAnswer] = ()

    @property
    def passed(self) -> bool | None:
        return None if self.score is None or self.floor is None else self.score >= Fraction(to_decimal(self.floor))

    @property
    def reason(self) -> str:
        if self.passed is None or self.floor is None:
            return ""
        return f"{'pass: at or above' if self.passed else 'fail: below'} the floor of {format_decimal(self.floor)}"


@dataclass(frozen=True)
class Usage:
    """The field names are `metadata` keys. `input_tokens` is None if a custom judge does not report it."""

    model: str | None
    input_tokens: int | None
    requests: int

    @classmethod
    def from_replies(cls, replies: Sequence[Reply]) -> Self:
        counts = [reply.input_tokens for reply in replies if reply.input_tokens is not None]
        models = " + ".join(sorted({reply.model for reply in replies}))
        return cls(models or None, sum(counts) if len(counts) == len(replies) else None, len(replies))


class QualityMetrics:
    def __init__(self, params: FindingsParams) -> None:
        self.params, self.metric_names = params, [get_metric_name(question) for question in params.per_finding]

    def extract_fields(self, run: AgentRun) -> dict[str, Any]:
        return {"cases": run.entries}

    def build_requests(self, state: State) -> list[Request]:
        """Return one request per finding, without the questions that do not apply to it."""
        entries = state.fields["cases"] or []
        summaries = extraction.summarize_findings(entries)
        requests: list[Request] = []
        for entry, indexes in zip(entries, extraction.select_peers(entries), strict=True):
            peers = [summaries[index] for index in indexes]
            skipped = {"duplicate": not peers, "severity": not extraction.has_severity(entry)}
            questions = {name: question for name, question in self.params.per_finding.items() if not skipped.get(name)}
            requests.append(({"finding": entry["finding"], "evidence": entry["evidence"], "peers": peers}, questions))
        return requests

    def compute_metrics(self, state: State, replies: list[Reply]) -> list[Metric]:
        entries = state.fields["cases"]
        return [self._compute_metric(name, entries, replies) for name in self.params.per_finding] if entries else []

    def _compute_metric(self, name: str, entries: list[FindingEntry], replies: list[Reply]) -> Metric:
        answers = [
            FindingAnswer(
                finding_id,
                reply.verdicts[name].score if name in reply.verdicts else None,
                can_pass=not (name == "supported" and entry["missing"] and not entry["evidence"]),
            )
            for finding_id, entry, reply in zip(extraction.assign_unique_ids(entries), entries, replies, strict=True)
        ]
        metric = compute_acceptance_metric(name, answers, self.params, [entry["id"] for entry in entries])
        missing = [{"id": entry["id"], "evidence_ids": entry["missing"]} for entry in entries if entry["missing"]]
        clause = _format_clause("cited evidence is missing", [item for entry in entries for item in entry["missing"]])
        return replace(
            metric, comment=metric.comment + clause, metadata=metric.metadata | {"missing_evidence": missing}
        )


class DetectionMetrics:
    def __init__(self, params: FindingsParams) -> None:
        self.params, self.metric_names = params, [DETECTION_METRIC]

    def extract_fields(self, run: AgentRun) -> dict[str, Any]:
        objectives = run.objectives
        if not isinstance(objectives, list) or not objectives or any(map(is_blank, objectives)):
            raise InputError("Detection needs a list of at least one objective, none of them blank.")
        return {"cases": run.entries, "objectives": objectives}

    def build_requests(self, state: State) -> list[Request]:
        choices, objectives = self._build_choices(state.fields["cases"] or []), state.fields["objectives"]
        return [({"objective": objective}, {"match": choice}) for objective in objectives for choice in choices]

    def compute_metrics(self, state: State, replies: list[Reply]) -> list[Metric]:
        entries, objectives, min_confidence = (
            state.fields["cases"],
            state.fields["objectives"],
            self.params.min_confidence,
        )
        if entries is None:
            return []
        choice_count, outcomes = len(replies) // len(objectives), []
        ids: dict[str, list[str]] = {"detected": [], "uncertain": [], "missed": []}
        for index, objective in enumerate(objectives):
            confidence, number = _select_best_match(replies[index * choice_count : (index + 1) * choice_count])
            outcome = "missed" if confidence is None else "detected" if confidence >= min_confidence else "uncertain"
            objective_id = str(objective.get("id", f"#{index + 1}") if isinstance(objective, dict) else objective)
            finding_id = entries[number - 1]["id"] if number else None
            outcomes.append({"id": objective_id, "outcome": outcome, "finding": finding_id, "confidence": confidence})
            ids[outcome].append(objective_id)
        comment = (
            f"{len(ids['detected'])} of {format_count(len(objectives), 'objective')} detected at "
            f"confidence >= {format_decimal(min_confidence)}"
            + _format_clause(f"{len(ids['uncertain'])} uncertain, counted as missed", ids["uncertain"])
            + _format_clause("missed", ids["missed"])
        )
        metadata = {**ids, "total": len(objectives), "min_confidence": min_confidence, "objectives": outcomes}
        score = Fraction(len(ids["detected"]), len(objectives))
        return [Metric(DETECTION_METRIC, score, comment, metadata, self.params.get_floor(DETECTION_METRIC))]

    def _build_choices(self, entries: list[FindingEntry]) -> list[Choice]:
        """Offer the findings in one choice, or in several if they exceed `MAX_CHOICE_LABELS` or `MAX_CHOICE_BYTES`."""
        batches: list[list[str | Option]] = []
        byte_count = 0
        for number, summary in enumerate(extraction.summarize_findings(entries), 1):
            text = json.dumps(summary, ensure_ascii=False)
            byte_count += len(text.encode())
            if not batches or len(batches[-1]) == MAX_CHOICE_LABELS or byte_count > MAX_CHOICE_BYTES:
                batches.append([_NO_MATCH])
                byte_count = len(text.encode())
            batches[-1].append(Option(label=f"finding_{number}", description=text))
        return [Choice(type="choice", instructions=self.params.detection_question, criteria=batch) for batch in batches]


class ReportMetrics:
    def __init__(self, params: FindingsParams) -> None:
        self.params, self.metric_names = params, list(params.per_report)

    def extract_fields(self, run: AgentRun) -> dict[str, Any]:
        return {"report": run.report}

    def build_requests(self, state: State) -> list[Request]:
        report = state.fields["report"]
        return [] if is_blank(report) else [({"report": report}, self.params.per_report)]

    def compute_metrics(self, state: State, replies: list[Reply]) -> list[Metric]:
        return [self._compute_metric(key, verdict) for reply in replies for key, verdict in reply.verdicts.items()]

    def _compute_metric(self, key: str, verdict: Verdict) -> Metric:
        top_level = len(self.params.per_report[key].criteria) - 1
        score = Fraction(to_decimal(verdict.score or 0)) / top_level
        metadata = {"level": verdict.score, "top_level": top_level, "probabilities": verdict.probabilities}
        return Metric(key, score, verdict.score_text, metadata, self.params.get_floor(key))


type MetricGroup = QualityMetrics | DetectionMetrics | ReportMetrics


@dataclass
class Grades:
    """`unavailable` maps each metric whose group had an oversized request to the error message."""

    metrics: dict[str, Metric] = field(default_factory=dict)
    unavailable: dict[str, str] = field(default_factory=dict)
    replies: list[Reply] = field(default_factory=list)


class Grader:
    def __init__(self, params: FindingsParams, groups: Sequence[MetricGroup]) -> None:
        self.params, self.groups = params, groups
        self.metric_names = [name for group in groups for name in group.metric_names]
        hints = {DETECTION_METRIC: " It needs `objectives`."} | dict.fromkeys(
            params.per_report, " It needs a `report`."
        )
        for name in params.floor if isinstance(params.floor, dict) else ():
            if name not in self.metric_names:
                raise InputError(
                    f"Invalid params: floor names {name!r}, which this evaluator lacks.{hints.get(name, '')} "
                    f"Use {self.metric_names}."
                )

    def build_state(self, run: AgentRun) -> State:
        try:
            fields = {name: value for group in self.groups for name, value in group.extract_fields(run).items()}
        except RecursionError:
            raise TooLargeError("The run is nested hundreds of levels deep, so it was not sent.") from None
        unsent = [run.inputs, run.outputs, run.evidence, run.default_evidence, run.unsent]
        state = sanitize_fields(fields, self.params, unsent=unsent)
        if (state.masked_credentials or state.masked_personal_data) and "report" in fields:
            # Placeholders are numbered, and the report's text must not depend on whether findings are also graded.
            report_state = sanitize_fields({"report": fields["report"]}, self.params, unsent=[fields, unsent])
            return replace(state, fields=state.fields | report_state.fields)
        return state

    async def grade_state(
        self, state: State, judge: Judge, concurrency: int = DEFAULT_CONCURRENCY, *, skip_oversized: bool = False
    ) -> Grades:
        """An oversized request raises TooLargeError or, with `skip_oversized`, makes only its group unavailable."""

        async def send_request(request: Request) -> Reply | str:
            try:
                return await request_verdicts(judge, *request)
            except TooLargeError as error:
                name, value = next(iter(request[0].items()))
                message = str(error).replace(REDUCE_STATE_HINT, f"Shorten the {name} {to_single_line(str(value))[:80]}")
                if not skip_oversized:
                    raise TooLargeError(message) from None
                return message

        # Selecting the peers of thousands of findings would block the event loop.
        request_lists = await run_in_thread(lambda: [group.build_requests(state) for group in self.groups])
        all_results = iter(await map_concurrently(send_request, chain(*request_lists), concurrency))
        grades = Grades()
        for group, requests in zip(self.groups, request_lists, strict=True):
            results = list(islice(all_results, len(requests)))
            replies = [result for result in results if isinstance(result, Reply)]
            grades.replies += replies
            if messages := [result for result in results if isinstance(result, str)]:
                grades.unavailable |= dict.fromkeys(group.metric_names, messages[0])
            else:
                grades.metrics |= {metric.key: metric for metric in group.compute_metrics(state, replies)}
        return grades


def compute_acceptance_metric(
    name: str, answers: Sequence[FindingAnswer], params: FindingsParams, agent_ids: Sequence[str] = ()
) -> Metric:
    """Count the findings that question `name` accepts. `agent_ids` are the agent's ids, which need not be unique."""
    question, key = params.acceptances[name], get_metric_name(name)
    graded: list[dict[str, Any]] = []
    skipped_ids = []
    for finding_id, (_, p_yes, can_pass) in zip(agent_ids or [answer.id for answer in answers], answers, strict=True):
        if name == "severity" and p_yes is None:
            skipped_ids.append(finding_id)
            continue
        # The first finding has no peers, so it is accepted without being asked whether it is a duplicate.
        is_accepted = can_pass and (p_yes is None or question.decide(p_yes))
        graded.append({"id": finding_id, "probability": p_yes, "accepted": is_accepted})
    rejected_ids = [item["id"] for item in graded if not item["accepted"]]
    accepted_count = len(graded) - len(rejected_ids)
    comment = (
        f"{accepted_count} of {format_count(len(graded), 'finding')} accepted at p({question.pass_when}) >= "
        f"{format_decimal(question.threshold)}"
        + _format_clause("not accepted", rejected_ids)
        + _format_clause(f"{len(skipped_ids)} left out for having no severity", skipped_ids)
    )
    counts = {"accepted": accepted_count, "total": len(graded)}
    metadata = {**counts, "threshold": question.threshold, "findings": graded, "left_out": skipped_ids}
    score = Fraction(accepted_count, len(graded)) if graded else None
    return Metric(key, score, comment, metadata, params.get_floor(key), answers)


def _select_best_match(replies: Sequence[Reply]) -> tuple[float | None, int]:
    """Return the highest confidence of a match and the 1-based number of its finding, or (None, 0)."""
    verdicts = (reply.verdicts["match"] for reply in replies if reply.verdicts["match"].value != _NO_MATCH.label)
    matches = ((verdict.score or 0, int(str(verdict.value).removeprefix("finding_"))) for verdict in verdicts)
    return max(matches, default=(None, 0))


def _format_clause(label: str, ids: Sequence[str]) -> str:
    """Return the clause that lists `ids` in a comment, or "" if there are none."""
    suffix = f" and {len(ids) - MAX_IDS_IN_COMMENT} more" if len(ids) > MAX_IDS_IN_COMMENT else ""
    return f"; {label}: {', '.join(item[:60] for item in ids[:MAX_IDS_IN_COMMENT])}{suffix}" if ids else ""
