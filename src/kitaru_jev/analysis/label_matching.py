"""Match labels, from labels files and Kitaru investigations, to a question's cases, and measure their agreement."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import combinations
from typing import Literal, NamedTuple

from kitaru_jev.analysis.label_attrition import Attrition, describe_unverified, find_attrition
from kitaru_jev.analysis.label_skew import Sample, Skew, find_skews
from kitaru_jev.analysis.other_draws import find_sessions_of_other_draws
from kitaru_jev.analysis.results.model import UNJUDGED, Case, QuestionResults
from kitaru_jev.analysis.sampling import RandomLabel
from kitaru_jev.analysis.statistics.inference import Rate, compute_rate
from kitaru_jev.errors import InputError
from kitaru_jev.labels.confirmation import Rewording, find_rewording
from kitaru_jev.labels.csv_file import LabelsFile, Selection, Split
from kitaru_jev.labels.draws import Draw, load_draws
from kitaru_jev.labels.model import (
    SELECTION_PRIORITY,
    Annotation,
    read_annotations,
    resolve_label,
    select_current_wording,
)
from kitaru_jev.labels.parsing import NOT_APPLICABLE, UNCERTAIN, UNLABELLED, Label
from kitaru_jev.labels.splits import Splits, get_case_session_id
from kitaru_jev.labels.wording import LabelReader
lazy from kitaru_jev.storage.server.investigations import ReviewAnswer

type VerdictLabel = Literal["pass", "fail"]


@dataclass(frozen=True)
class Agreement(Rate):
    """The unanimous cases among those with several labellers. `kappa` is None if every label is the same."""

    kappa: float | None


@dataclass
class QuestionLabels:
    """One question's labels, keyed by `Case.key`. A case with conflicting or unreadable labels is uncertain.

    `by_case` and `absent` have only the labels that count toward error rates.
    """

    splits: Splits = field(default_factory=Splits)
    split: Split = "dev"
    by_case: dict[str, Label] = field(default_factory=dict)
    conflicts: dict[str, list[Annotation]] = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)
    unmatched: list[str] = field(default_factory=list)
    # This split's labels for cases that are missing from the results although no selection excluded them.
    absent: dict[str, Label] = field(default_factory=dict)
    # This split's labelled cases that are missing from the results because they belong to another release's draw.
    other_draws: list[str] = field(default_factory=list)
    excluded_counts: Counter[Split] = field(default_factory=Counter)
    agreement: Agreement | None = None
    # The randomly sampled labels of every split, since estimating the failure rate tunes nothing.
    drawn: dict[str, RandomLabel] = field(default_factory=dict)
    draws: Mapping[str, Draw] = field(default_factory=dict)
    # The digest that each label in `by_case` records, if any.
    digests: dict[str, str] = field(default_factory=dict)
    # This split's labels that were selected by verdict, or that `skews` suspects of it. They show errors, not rates.
    selected: dict[str, Label] = field(default_factory=dict)
    # The keys in `selected` that were drawn at random but answered after judging, with their investigations' ids.
    after_verdict: dict[str, str] = field(default_factory=dict)
    skews: list[Skew] = field(default_factory=list)
    # This split's cases whose only labels are of other content, or of another wording.
    other_content: list[str] = field(default_factory=list)
    other_wording: list[str] = field(default_factory=list)
    # This split's cases with a label that records a digest, and a result that does not.
    unverified: list[str] = field(default_factory=list)
    attrition: Attrition = field(default_factory=Attrition)
    # The keys in `selected` whose label contradicts jev's verdict or choice.
    selected_disagreements: list[str] = field(default_factory=list)

    @property
    def selected_by_verdict(self) -> list[str]:
        return [key for key in self.selected if key not in self.after_verdict]

    def get_label(self, case: Case) -> Label:
        return self.by_case.get(case.key, UNLABELLED)

    def is_disputed_as(self, case: Case, kind: VerdictLabel) -> bool:
        """Whether `case` has conflicting labels, one of which is `kind`."""
        annotations = () if case.key in self.selected else self.conflicts.get(case.key, ())
        return any(item.label and item.label.kind == kind for item in annotations)

    def require_unbiased(self, name: str) -> None:
        """Raise if the labels of question `name` cannot give an unbiased error rate."""
        if biases := self.describe_biases():
            raise InputError(f"{name}: {biases[0]}")

    def describe_biases(self) -> list[str]:
        unverified = describe_unverified(len(self.unverified)) if self.unverified else None
        messages = unverified, self.attrition.describe_unordered(), *(skew.describe() for skew in self.skews)
        return [message for message in messages if message]

    def count_unsampled(self, session_ids: Iterable[str]) -> int:
        """Count the `session_ids` that more random labels could add to the sample."""
        keys = {key for key, entry in self.drawn.items() if entry.label != UNLABELLED} - self.attrition.excluded
        return len(set(session_ids).difference(map(get_case_session_id, keys)))

    def filter_scorable(self, cases: Iterable[Case]) -> list[Case]:
        """Return the applicable `cases` that are labelled pass or fail."""
        return [c for c in cases if self.get_label(c).kind in ("pass", "fail") and c.status != "not_applicable"]


class _CaseAnnotations(NamedTuple):
    """A case's annotations: all of them, those of its current content, and those that also apply to the wording."""

    all: list[Annotation]
    same_content: list[Annotation]
    current: list[Annotation]


class LabelSource:
    """With `accepts_any_wording`, a label of another wording counts by its verdict, without a confirmation."""

    def __init__(
        self, files: Sequence[LabelsFile] = (), answers: Iterable[ReviewAnswer] = (), accepts_any_wording: bool = False
    ) -> None:
        self._files, self._answers, self._accepts_any_wording = files, list(answers), accepts_any_wording
        self.splits = Splits.from_files(*files)
        # Rows on a server judged the current content, which `is_outdated` compares an answer in Kitaru with.
        self.has_server_rows = False
        self._annotations: dict[tuple[object, ...], list[Annotation]] = {}

    @cached_property
    def draws(self) -> dict[str, Draw]:
        return {id_: draw for file in self._files for id_, draw in load_draws(file.path, file.list_draw_ids()).items()}

    def has_labels(self, results: QuestionResults) -> bool:
        return bool(self._read_annotations(results))

    def list_ids_with_digest(self, questions: Iterable[QuestionResults]) -> set[str]:
        """Return the sessions whose current digest `match_labels` needs. An answer in Kitaru has `is_outdated`."""
        annotations = (item for results in questions for item in self._read_annotations(results))
        return {item.session_id for item in annotations if item.digest and item.row is not None}

    def list_missing_ids(self, questions: Iterable[QuestionResults]) -> set[str]:
        """Return the labelled sessions that are not in the population of `questions`."""
        return {
            item.session_id
            for results in questions
            for item in self._read_annotations(results)
            if item.session_id not in results.population.origins
        }

    def find_rewordings(self, questions: Iterable[QuestionResults]) -> list[Rewording]:
        """Return those of `questions` and their conditions whose recorded wordings are all unconfirmed."""
        rewordings = {}
        for results in (each for asked in questions for each in (asked, _get_condition(asked)) if each):
            reader = _create_reader(results)
            if not all(reader.is_current(item.wording) for item in self._read_annotations(results)):
                annotations = (item for case in self._group_annotations(results).values() for item in case.same_content)
                rewordings[results.name] = find_rewording(results.name, reader, annotations)
        return [rewording for rewording in rewordings.values() if rewording]

    def match_labels(self, results: QuestionResults, split: Split = "dev") -> QuestionLabels:
        labels, cases = QuestionLabels(self.splits, split, draws=self.draws), {case.key: case for case in results.cases}
        labels.unmatched += (a.key for a in self._read_annotations(results) if not _matches_unit(a.finding, results))
        by_key, inapplicable_keys = self._group_annotations(results), self._find_inapplicable_keys(results)
        unverified = set() if self.has_server_rows else _find_unverified_keys(results, by_key)
        by_key |= {key: by_key[key]._replace(current=[]) for key in unverified}
        selections = {key: _get_selection(case.current) for key, case in by_key.items() if case.current}
        in_split = {
            key: case for key, case in by_key.items() if results.has_verdicts and self.splits.get_split(key) == split
        }
        labels.attrition = find_attrition(
            {key: case.all for key, case in in_split.items() if key not in inapplicable_keys},
            {key: case.current for key, case in in_split.items() if selections.get(key, "verdict") != "verdict"},
            cases,
        )
        excluded_keys = labels.attrition.excluded
        samples = {
            key: Sample(selection, min((item.draw for item in by_key[key].current if item.draw), default=""))
            for key, selection in selections.items()
            if selection in ("random", "unknown") and key not in excluded_keys
        }
        labels.skews = find_skews(results.cases, samples, self.splits) if results.has_verdicts else []
        other_ids = find_sessions_of_other_draws(results, self.draws.values(), map(get_case_session_id, by_key))
        uncounted = {"verdict", *(skew.sample.selection for skew in labels.skews)}
        for key, (all_annotations, same_content, annotations) in by_key.items():
            case_split = self.splits.get_split(key)
            if in_order := [item.is_in_key_order for item in all_annotations if item.selection == "random"]:
                labels.drawn[key] = RandomLabel(UNLABELLED, all(in_order))  # unless a current label replaces it below
            if not annotations:
                if case_split == split and key in unverified:
                    labels.unverified.append(key)
                elif case_split == split:
                    (labels.other_wording if same_content else labels.other_content).append(key)
                else:
                    labels.excluded_counts[case_split] += 1
                continue
            if case_split in (split, "train", "dev"):
                labels.unreadable += (item.key for item in annotations if item.label is None)
            label = NOT_APPLICABLE if key in inapplicable_keys else resolve_label(annotations)
            if random := [item for item in annotations if item.selection == "random"]:
                draw_ids = frozenset(item.draw for item in random if item.draw)
                labels.drawn[key] = RandomLabel(
                    label or UNCERTAIN, all(item.is_in_key_order for item in random), draw_ids
                )
            is_counted = selections[key] not in uncounted
            if other_ids and case_split == split and get_case_session_id(key) in other_ids:
                labels.other_draws.append(key)
            elif key not in cases:
                labels.unmatched.append(key)
                is_expected = case_split == split and get_case_session_id(key) not in results.population.deselected
                if label and is_expected and is_counted:
                    labels.absent[key] = label
            elif case_split != split:
                labels.excluded_counts[case_split] += 1
            elif key not in excluded_keys:
                (labels.by_case if is_counted else labels.selected)[key] = label or UNCERTAIN
                if not is_counted and (sources := [item.source for item in annotations if item.is_after_verdict]):
                    labels.after_verdict[key] = sources[0]
                if not label:
                    labels.conflicts[key] = list({(item.labeller, item.label): item for item in annotations}.values())
                if is_counted and (digest := next((item.digest for item in annotations if item.digest), None)):
                    labels.digests[key] = digest
        if split != "test" and (hidden := [key for key in labels.unmatched if self.splits.get_split(key) == "test"]):
            labels.unmatched = [key for key in labels.unmatched if self.splits.get_split(key) != "test"]
            labels.excluded_counts["test"] += len(hidden)
        labels.selected_disagreements = [k for k, label in labels.selected.items() if _is_disagreement(cases[k], label)]
        labels.agreement = compute_agreement(
            _resolve_by_labeller(case.current) for key, case in by_key.items() if key in cases and len(case.current) > 1
        )
        return labels

    def _group_annotations(self, results: QuestionResults) -> dict[str, _CaseAnnotations]:
        # Finding ids match case-insensitively.
        canonical_keys = {} if results.unit.is_one_per_session else {c.key.casefold(): c.key for c in results.cases}
        by_key: defaultdict[str, list[Annotation]] = defaultdict(list)
        for annotation in self._read_annotations(results):
            if _matches_unit(annotation.finding, results):
                key = annotation.key
                by_key[canonical_keys.get(key.casefold(), key)].append(annotation)
        reader, grouped = _create_reader(results), {}
        for key, annotations in by_key.items():
            first = annotations[0]
            if len(annotations) == 1 and not (first.digest or first.wording or first.is_outdated):
                grouped[key] = _CaseAnnotations(
                    annotations, annotations, [] if first.label == UNLABELLED else annotations
                )
                continue
            # A session without a result has no digest. Its labels of different contents must not cancel as a conflict.
            origin = results.population.origins.get(first.session_id)
            digest = origin.digest if origin else annotations[-1].digest
            same_content = [item for item in annotations if item.has_content(digest)]
            if self._accepts_any_wording:
                current = [item for item in same_content if item.label != UNLABELLED]
            else:
                current = select_current_wording(same_content, reader)
            grouped[key] = _CaseAnnotations(annotations, same_content, current)
        return grouped

    def _find_inapplicable_keys(self, results: QuestionResults) -> set[str]:
        """Return the cases whose `applies_when` condition is labelled no, which overrides their own labels."""
        by_key = self._group_annotations(condition) if (condition := _get_condition(results)) else {}
        labels = {key: resolve_label(case.current) for key, case in by_key.items() if case.current}
        return {key for key, label in labels.items() if label and label.answer == "no"}

    def _read_annotations(self, results: QuestionResults) -> list[Annotation]:
        reader = _create_reader(results)
        if (key := (results.name, reader.wording, results.has_verdicts, results.unit)) not in self._annotations:
            annotations = []
            for item in read_annotations(results.name, reader, self._files, self._answers):
                if item.label or item.row is None:
                    annotations.append(item)
                elif _matches_unit(item.finding, results):  # unlike session-level notes in a column named "severity"
                    raise InputError(
                        f"{item.source}, row {item.row}, column {results.name}: {item.text!r} is not a label. "
                        f"Use one of {reader.parser.list_suggestions()}."
                    )
            self._annotations[key] = annotations
        return self._annotations[key]


def compute_agreement(labels_by_labeller: Iterable[Mapping[str, Label]]) -> Agreement | None:
    """Compute Cohen's (1960) kappa, pooled over pairs of labellers, from one mapping per case."""
    cases = [labels for labels in labels_by_labeller if len(labels) > 1]
    if not cases:
        return None
    # A bare `pass` or `fail` is comparable with an answer only by `kind`.
    if any(label in (Label("pass"), Label("fail")) for labels in cases for label in labels.values()):
        cases = [{labeller: Label(label.kind) for labeller, label in labels.items()} for labels in cases]
    marginals: defaultdict[str, Counter[Label]] = defaultdict(Counter)
    for labels in cases:
        for labeller, label in labels.items():
            marginals[labeller][label] += 1
    pairs = [(labels, *pair) for labels in cases for pair in combinations(labels, 2)]
    observed = sum(labels[first] == labels[second] for labels, first, second in pairs) / len(pairs)
    expected = sum(_compute_chance_agreement(marginals[a], marginals[b]) for _, a, b in pairs) / len(pairs)
    unanimous = compute_rate(sum(len(set(labels.values())) == 1 for labels in cases), len(cases))
    return Agreement(**asdict(unanimous), kappa=(observed - expected) / (1 - expected) if expected < 1 else None)


def _compute_chance_agreement(first: Counter[Label], second: Counter[Label]) -> float:
    return sum(count * second[label] for label, count in first.items()) / (first.total() * second.total())


def _find_unverified_keys(results: QuestionResults, by_key: Mapping[str, _CaseAnnotations]) -> set[str]:
    """Find the cases with a label's digest and no result's digest. An unjudged case is an error for any content."""
    if not (keys := {key for key, case in by_key.items() for item in case.current if item.digest}):
        return keys
    cases = (case for case in results.cases if case.key in keys and case.status not in UNJUDGED)
    return {case.key for case in cases if results.population.get_origin(case.session_id).digest is None}


def _get_condition(results: QuestionResults) -> QuestionResults | None:
    name = results.question.applies_when if results.question else None
    return replace(results, name=name) if name else None


def _create_reader(results: QuestionResults) -> LabelReader:
    condition = _get_condition(results)
    return LabelReader(results.question, condition.question if condition else None, results.has_verdicts)


def _get_selection(annotations: Sequence[Annotation]) -> Selection:
    """One label that was selected without regard to the verdict makes its case count. A settlement does not."""
    if len(annotations) == 1:
        return annotations[0].selection
    selections = {item.selection for item in annotations if not item.settles or item.selection != "unknown"}
    return next((selection for selection in SELECTION_PRIORITY if selection in selections), "unknown")


def _is_disagreement(case: Case, label: Label) -> bool:
    if (case.status, label.kind) in (("passed", "fail"), ("not_applicable", "fail"), ("failed", "pass")):
        return True
    return case.score is not None and label.answer is not None and case.value not in (None, label.answer)


def _matches_unit(finding_id: str, results: QuestionResults) -> bool:
    """A finding's label does not apply to its session, nor a session's to its findings."""
    return bool(finding_id) != results.unit.is_one_per_session


def _resolve_by_labeller(annotations: Sequence[Annotation]) -> dict[str, Label]:
    by_labeller: defaultdict[str, list[Annotation]] = defaultdict(list)
    for annotation in annotations:
        if annotation.label and not annotation.settles:
            by_labeller[annotation.labeller].append(annotation)
    return {labeller: resolve_label(items) or UNCERTAIN for labeller, items in by_labeller.items()}
