"""A model of which verdicts, labels and calibrations count, written from the manual. It imports nothing of the package.

It compares whole contents and wordings where the package compares digests, and caches nothing between reports.
"""

import hashlib
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

# For each reply and topic: the stand-in's p(yes) in percent, and the labeller's answer.
REPLIES = {
    "good": {"polite": (95, "yes"), "kind": (95, "yes")},
    "bad": {"polite": (5, "no"), "kind": (5, "no")},
    "curt": {"polite": (70, "yes"), "kind": (30, "no")},
    "sarcastic": {"polite": (90, "no"), "kind": (60, "no")},
    "blunt": {"polite": (10, "yes"), "kind": (85, "yes")},
}
CALIBRATION_LIMIT = 0.65
ERROR_STATUSES = {"fail": ("passed", "errors"), "pass": ("failed", "errors")}


class RefusedError(Exception):
    """The command must exit with status 2."""


class Content(NamedTuple):
    reply: str
    request: str
    system_prompt: str = "Help."


class Wording(NamedTuple):
    topic: str
    pass_when: str


class Judge(NamedTuple):
    """The params that cannot change without a new request, and that a calibration covers."""

    wording: Wording
    view: str
    model: str


class Calibration(NamedTuple):
    judge: Judge
    thresholds: tuple[int, int]
    labelled_sessions: frozenset[tuple[str, Content]]


class Params(NamedTuple):
    """`thresholds` are `pass_at` and `fail_at`, in percent."""

    judge: Judge
    thresholds: tuple[int, int]
    calibration: Calibration | None = None


class Row(NamedTuple):
    content: Content
    params: Params


@dataclass
class Label:
    """`wordings` starts with the wording that was answered, followed by the confirmed ones."""

    session_id: str
    content: Content
    wordings: list[Wording]
    is_random: bool

    @property
    def answer(self):
        return REPLIES[self.content.reply][self.wordings[0].topic][1]

    @property
    def verdict(self):
        return "pass" if self.answer == self.wordings[0].pass_when else "fail"


class Case(NamedTuple):
    """`verdicts` are those of the labels that count: two if they conflict."""

    session_id: str
    content: Content
    status: str
    pass_probability: int | None
    verdicts: frozenset[str]


def sort_for_sampling(session_ids):
    return sorted(session_ids, key=lambda session_id: hashlib.sha256(f"draw:{session_id}".encode()).digest())


def select_labels(labels, session_id, content, wording):
    return [
        each for each in labels if (each.session_id, each.content) == (session_id, content) and wording in each.wordings
    ]


def compute_binomial_cdf(count, total, rate):
    return sum(math.comb(total, k) * rate**k * (1 - rate) ** (total - k) for k in range(count + 1))


def is_rate_bounded(error_count, total, limit):
    """Whether the one-sided 95% Clopper-Pearson upper bound is at most `limit`."""
    return compute_binomial_cdf(error_count, total, limit) <= 0.05


def count_errors(cases, verdict):
    """Count the errors and the cases labelled `verdict`. A case with conflicting labels counts only as an error."""
    errors = [case for case in cases if verdict in case.verdicts and case.status in ERROR_STATUSES[verdict]]
    return len(errors), len({*errors, *(case for case in cases if case.verdicts == {verdict})})


@dataclass
class Report:
    """`absent` has the labelled sessions that the results lack. `excluded` has the ids whose labels do not count."""

    params: Params
    is_stale: bool
    cases: list[Case] = field(default_factory=list)
    absent: list[Case] = field(default_factory=list)
    excluded: dict[str, set[str]] = field(default_factory=dict)
    # The true failure rate also uses the labels after a stale one, and treats that one as unknown.
    random_verdicts: dict[str, frozenset[str]] = field(default_factory=dict)

    def count_statuses(self):
        return Counter(case.status for case in self.cases)

    def count_gate_errors(self, verdict):
        return count_errors(self.cases + self.absent, verdict)

    def list_coverages(self):
        """Return the coverage of all cases and, if there are any, of the labelled cases."""
        labelled = [case for case in self.cases + self.absent if len(case.verdicts) == 1]
        return [
            sum(case.status in ("passed", "failed") for case in cases) / len(cases)
            for cases in (self.cases, labelled)
            if cases
        ]

    def is_calibration_contradicted(self):
        calibration = self.params.calibration
        if not calibration or calibration.thresholds != self.params.thresholds:
            return False
        new_cases = [case for case in self.cases if case[:2] not in calibration.labelled_sessions]
        for verdict in ERROR_STATUSES:
            error_count, total = count_errors(new_cases, verdict)[0], count_errors(new_cases + self.absent, verdict)[1]
            if 1 - compute_binomial_cdf(error_count - 1, total, CALIBRATION_LIMIT) < 0.05:
                return True
        return False

    def list_failed_gates(self, limits):
        failures = {
            "calibration": self.is_stale or self.is_calibration_contradicted(),
            "min-pass-rate": self.count_statuses()["passed"] / len(self.cases) < limits["min_pass_rate"],
        }
        coverages = self.list_coverages()[:1]
        for name, verdict in (("max_false_pass", "fail"), ("max_false_fail", "pass")):
            if name in limits:
                failures[name.replace("_", "-")] = not is_rate_bounded(*self.count_gate_errors(verdict), limits[name])
                coverages = self.list_coverages()
        failures["min-coverage"] = min(coverages) < limits["min_coverage"]
        return {name for name, has_failed in failures.items() if has_failed}

    def calibrate_params(self):
        """Return the params that `calibrate --out` must write, or None if a threshold cannot be found."""
        thresholds = self._find_threshold("fail"), self._find_threshold("pass")
        if None in thresholds:
            return None
        labelled_sessions = frozenset(case[:2] for case in self.cases if case.verdicts)
        return Params(self.params.judge, thresholds, Calibration(self.params.judge, thresholds, labelled_sessions))

    def _find_threshold(self, verdict):
        judged, result = [case for case in self.cases if case.status != "errors"], None
        for threshold in range(100, 50, -1):
            cases = [case._replace(status=get_status(case.pass_probability, (threshold, threshold))) for case in judged]
            if not is_rate_bounded(*count_errors(cases, verdict), CALIBRATION_LIMIT):
                break
            result = threshold
        return result


def get_status(pass_probability, thresholds):
    if pass_probability is None:
        return "errors"
    return (
        "passed"
        if pass_probability >= thresholds[0]
        else "failed"
        if 100 - pass_probability >= thresholds[1]
        else "held"
    )


def compute_report(files, labels, params=None):
    """Report on `files`, which map session ids to rows. `params` is the value of `--params`."""
    rows = [(session_id, row) for file in files for session_id, row in file.items()]
    matching = [(session_id, row) for session_id, row in rows if not params or row.params.judge == params.judge]
    # A row stores its calibration without the labelled sessions, so only `--params` can be contradicted.
    all_params = {params} if params else {row.params for _, row in rows}
    if not matching or len({each[:2] for each in all_params}) > 1:
        raise RefusedError("params")
    judged = {session_id: row.content for session_id, row in matching}
    if any(judged[session_id] != row.content for session_id, row in matching):
        raise RefusedError("content")
    is_stale = any(each.calibration and each.calibration.judge != each.judge for each in all_params)
    report = Report(params or matching[0][1].params._replace(calibration=None), is_stale)
    wording, contents = report.params.judge.wording, {session_id: row.content for session_id, row in rows} | judged
    # The content of a session without a row is that of its last label.
    all_contents = {label.session_id: label.content for label in labels} | contents
    same_content = [label for label in labels if label.content == all_contents[label.session_id]]
    if same_content and not any(wording in label.wordings for label in same_content):
        raise RefusedError("wording")
    # The random sample ends at its first session whose random labels are all of other content or wording.
    sampled_ids = sort_for_sampling({label.session_id for label in labels if label.is_random} & contents.keys())
    is_current = [
        any(each.is_random for each in select_labels(labels, id_, contents[id_], wording)) for id_ in sampled_ids
    ]
    truncated_ids = sampled_ids[[*is_current, False].index(False) :]
    for session_id, content in all_contents.items():
        p_yes = REPLIES[content.reply][wording.topic][0]
        probability = None if session_id not in judged else p_yes if wording.pass_when == "yes" else 100 - p_yes
        current = select_labels(labels, session_id, content, wording)
        # An answer to this wording replaces a confirmed one, and the session stays in the random sample.
        deciding = [label for label in current if label.wordings[0] == wording] or current
        verdicts = frozenset(label.verdict for label in deciding if any(each.is_random for each in current))
        case = Case(session_id, content, get_status(probability, report.params.thresholds), probability, verdicts)
        if verdicts:
            report.random_verdicts[session_id] = verdicts
        if verdicts and session_id in truncated_ids:
            report.excluded.setdefault("labels_of_incomplete_sample", set()).add(session_id)
            case = case._replace(verdicts=frozenset())
        if session_id in contents:
            report.cases.append(case)
        elif len(verdicts) == 1:
            report.absent.append(case)
        if current and not verdicts and session_id in contents:
            report.excluded.setdefault("labels_selected_by_verdict", set()).add(session_id)
        elif not current and any(label.session_id == session_id for label in labels):
            has_content = any(label.session_id == session_id for label in same_content)
            report.excluded.setdefault(f"labels_of_other_{'wording' if has_content else 'content'}", set()).add(
                session_id
            )
    return report
