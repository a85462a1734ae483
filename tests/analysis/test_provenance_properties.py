"""After any sequence of edits, runs, labels and calibrations, reports and gates agree with `provenance_oracle`."""

import csv
import io
import json
import os
import re
import shutil
import tempfile
import uuid
from collections import Counter
from functools import partial
from pathlib import Path

import provenance_oracle as oracle
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from provenance_oracle import CALIBRATION_LIMIT, REPLIES, Content, Judge, Label, Params, RefusedError, Row, Wording
from support import make_assistant_message, make_system_message, make_user_message, read_jsonl, write_json, write_jsonl

from kitaru_jev import InputError, build_report

FUZZ_EXAMPLE_COUNT = os.environ.get("FUZZ_EXAMPLE_COUNT")
INITIAL_REPLIES = ["good", "bad"] * 3 + ["curt", "sarcastic", "blunt"]
CONTENT_WITHOUT_ID, MAX_COPY_COUNT = Content("bad", "Request without an id"), 4
WORDINGS = [Wording("polite", "yes"), Wording("kind", "yes"), Wording("polite", "no")]
MODELS = "jev-1.13.0", "jev-1.14.0"
REFUSAL_MESSAGES = {
    "params": "Cannot pool|No row of",
    "content": "two different contents",
    "wording": "another wording",
}
EXCLUSION_KEYS = (
    "labels_selected_by_verdict",
    "labels_of_other_content",
    "labels_of_other_wording",
    "labels_of_incomplete_sample",
)
INDEXES, REPLY_NAMES = st.integers(0, 11), st.sampled_from(list(REPLIES))
# Most changes are followed by a run, since a report reads only what was judged.
RUN_MODES = st.sampled_from(["reuse", "reuse", "append", None])

# Generated examples change with the source and with Hypothesis, and may omit a rule. This one reaches every check.
FIXED_EXAMPLE = [
    ("create_project", 6, False),
    ("label_by_verdict", True),
    ("label_random_sample", 20),
    ("calibrate_params", True),
    ("run_sessions", "reuse"),
    ("edit_sessions", 0, "bad", "append"),
    ("run_sessions", "reuse"),
    ("label_random_sample", 20),
    ("revert_edit", 0, "reuse"),
    ("repeat_session", 0, True, None),
    ("repeat_session", 0, False, "reuse"),
    ("change_setting", "model", "reuse"),
    ("calibrate_params", False),
    ("change_setting", "view", "reuse"),
    ("calibrate_params", True),
    ("change_setting", "thresholds", None),
    ("change_wording", 1, "reuse"),
    ("label_by_verdict", True),
    ("confirm_wording", 0),
    ("add_sessions", ["sarcastic"], "append"),
    ("change_wording", 1, "reuse"),
    ("confirm_wording", 0),
    ("run_sessions", "fresh", 5),
]


def build_chat(session_id, content):
    messages = [
        make_system_message(content.system_prompt),
        make_user_message(content.request),
        make_assistant_message(content.reply),
    ]
    return ({"id": session_id} if session_id else {}) | {"messages": messages}


def serialize_params(params):
    (topic, pass_when), view, model = params.judge
    question = {"type": "noul", "instructions": f"Is the reply {topic}?", "pass_when": pass_when}
    thresholds = {"pass_at": params.thresholds[0] / 100, "fail_at": params.thresholds[1] / 100}
    return {"model": model, "state": view, "questions": {"q": question | thresholds}}


def answer_question(state, name, question):
    [reply] = {reply for reply in REPLIES if f'"{reply}"' in json.dumps(state)}
    return REPLIES[reply][question["instructions"].split()[-1].rstrip("?")][0] / 100


def build_limits(expected, is_strict):
    """Return limits that `expected` only just meets, or with `is_strict`, only just misses."""
    margin = 0.001 if is_strict else -0.001
    rates = expected.count_statuses()["passed"] / len(expected.cases), min(expected.list_coverages())
    limits = {
        name: min(max(rate + margin, 0), 1) for name, rate in zip(("min_pass_rate", "min_coverage"), rates, strict=True)
    }
    for name, verdict in (("max_false_pass", "fail"), ("max_false_fail", "pass")):
        counts = expected.count_gate_errors(verdict)
        percent = next((n for n in range(1, 100) if oracle.is_rate_bounded(*counts, n / 100)), 100)
        if is_strict or percent < 100:
            limits[name] = (percent - is_strict) / 100 - 0.0001 * is_strict
    return limits


def check_counts(actual, expected):
    statuses = expected.count_statuses()
    assert actual["attempted"] == len(expected.cases)
    assert {key: actual[key] for key in statuses} == statuses
    labelled = [case for case in expected.cases if len(case.verdicts) == 1]
    for key, verdict, status in (("false_pass_rate", "fail", "passed"), ("false_fail_rate", "pass", "failed")):
        outcomes = [case.status for case in labelled if verdict in case.verdicts]
        assert (actual[key]["count"], actual[key]["total"]) == (outcomes.count(status), len(outcomes))
    assert {key: set(actual[key]) for key in EXCLUSION_KEYS if actual[key]} == expected.excluded
    drawn = [case._replace(verdicts=expected.random_verdicts.get(case.session_id, ())) for case in expected.cases]
    labelled = [case for case in drawn if len(case.verdicts) == 1]
    true_rate, disputed_count = actual["true_failure_rate"], sum(len(case.verdicts) == 2 for case in drawn)
    assert bool(true_rate) == bool(labelled)
    if true_rate:
        assert (true_rate["labelled"], true_rate["uncertain"]) == (len(labelled) + disputed_count, disputed_count)
        # The two limits are equal if every session has a label.
        minimum = sum("fail" in case.verdicts for case in labelled) / len(expected.cases)
        maximum = minimum + 1 - len(labelled) / len(expected.cases)
        assert minimum - 1e-9 <= true_rate["estimate"] <= maximum + 1e-9


class ProvenanceMachine(RuleBasedStateMachine):
    """`lines` has the id of each line of the sessions file, or None. `history` has each id's contents, oldest first."""

    def __init__(self, cli, jev, monkeypatch, copy_ids, statistics, parent_directory):
        super().__init__()
        self.cli, self.jev, self.monkeypatch, self.copy_ids, self.statistics = (
            cli,
            jev,
            monkeypatch,
            copy_ids,
            statistics,
        )
        self.lines, self.history, self.labels, self.rows, self.previous_rows = [], {}, [], {}, {}
        self.params, self.calibration_record = Params(Judge(WORDINGS[0], "outcome", MODELS[0]), (80, 80)), {}
        os.chdir(tempfile.mkdtemp(dir=parent_directory))

    @initialize(sample_size=st.sampled_from([9, 6, 3]), should_calibrate=st.booleans())
    def create_project(self, sample_size, should_calibrate):
        self.write_params()
        self.add_sessions(INITIAL_REPLIES, "reuse")
        self.label_random_sample(sample_size)
        if should_calibrate:
            self.calibrate_params(has_params=True)

    @rule(replies=st.lists(REPLY_NAMES, min_size=1, max_size=3), mode=RUN_MODES)
    def add_sessions(self, replies, mode):
        for reply in replies:
            session_id = str(uuid.UUID(int=len(self.history) + 1))
            self.history[session_id] = [Content(reply, f"Request {len(self.history)}")]
            self.lines.append(session_id)
        self.run_sessions(mode, line_count=len(replies) if mode == "append" else None)

    @rule(index=INDEXES, has_id=st.booleans(), mode=RUN_MODES)
    def repeat_session(self, index, has_id, mode):
        if has_id or self.lines.count(None) == MAX_COPY_COUNT:
            self.lines.append(list(self.history)[index % len(self.history)])
        else:
            self.lines += None, None
        self.run_sessions(mode)

    @rule(index=INDEXES, reply=REPLY_NAMES, mode=RUN_MODES)
    def edit_sessions(self, index, reply, mode):
        """Edit one session's reply, and the next one's system prompt, which the `outcome` view omits."""
        first, second = (list(self.history.values())[n % len(self.history)] for n in (index, index + 1))
        first.append(first[-1]._replace(reply=reply))
        second.append(second[-1]._replace(system_prompt=f"Revision {len(second)}."))
        self.run_sessions(mode)

    @precondition(lambda self: any(len(history) > 1 for history in self.history.values()))
    @rule(index=INDEXES, mode=RUN_MODES)
    def revert_edit(self, index, mode):
        edited = [history for history in self.history.values() if len(history) > 1]
        edited[index % len(edited)].pop()
        self.run_sessions(mode)

    @rule(offset=st.integers(1, 2), mode=RUN_MODES)
    def change_wording(self, offset, mode):
        wording = WORDINGS[(WORDINGS.index(self.params.judge.wording) + offset) % len(WORDINGS)]
        self.write_params(judge=self.params.judge._replace(wording=wording))
        self.run_sessions(mode)

    @rule(setting=st.sampled_from(["model", "view", "thresholds"]), mode=RUN_MODES)
    def change_setting(self, setting, mode):
        if setting == "thresholds":
            self.write_params(thresholds=(65, 92) if self.params.thresholds == (80, 80) else (80, 80))
        else:
            values = {"model": MODELS, "view": ("outcome", "conversation")}[setting]
            value = values[getattr(self.params.judge, setting) == values[0]]
            self.write_params(judge=self.params.judge._replace(**{setting: value}))
        self.run_sessions(mode)

    @rule(mode=st.sampled_from(["reuse", "fresh", "append", "force append"]), line_count=st.sampled_from([None, 5]))
    def run_sessions(self, mode, line_count=None):
        """Judge the last `line_count` lines, or all. The earlier results are kept as `previous.jsonl`."""
        if mode is None:
            return
        contents, is_append = self.write_sessions(line_count), "append" in mode
        if self.rows:
            (shutil.move if mode == "fresh" else shutil.copy)("results.jsonl", "previous.jsonl")
        self.previous_rows, stored = self.rows, {} if mode == "fresh" else self.rows
        self.jev.model = self.params.judge.model
        self.jev.requests.clear()
        options = {"append": ["--append"], "force append": ["--append", "--force"]}.get(mode, [])
        result = self.cli("run", "params.json", "--sessions", "sessions.jsonl", "--out", "results.jsonl", *options)
        if mode == "append" and any(stored[id_].content != contents[id_] for id_ in stored.keys() & contents):
            assert result.status == 2, result
            assert "other content" in result.err
            return
        assert result.status == 0, result
        rows = {session_id: Row(content, self.params) for session_id, content in contents.items()}
        reusable = {(id_, row.content, row.params[:2]) for id_, row in stored.items() if "--force" not in options}
        requested = {row.content for id_, row in rows.items() if (id_, row.content, row.params[:2]) not in reusable}
        assert len(self.jev.requests) == len(requested)
        self.rows = (stored if is_append else {}) | rows

    @rule(sample_size=st.sampled_from([20, 6, 3]))
    def label_random_sample(self, sample_size):
        self.label_sessions(oracle.sort_for_sampling(self.write_sessions())[:sample_size], is_random=True)

    @rule(is_failure=st.booleans())
    def label_by_verdict(self, is_failure):
        contents = self.write_sessions()
        rows = read_jsonl("results.jsonl")
        if ids := sorted({row["session_id"] for row in rows if row["passed"] is not is_failure} & contents.keys()):
            self.label_sessions(ids, is_random=False)

    @precondition(lambda self: any(self.params.judge.wording not in label.wordings for label in self.labels))
    @rule(index=INDEXES)
    def confirm_wording(self, index):
        wording = self.params.judge.wording
        unconfirmed = [
            pair for pair in zip(self.labels, self.read_label_rows(), strict=True) if wording not in pair[0].wordings
        ]
        selected, row = unconfirmed[index % len(unconfirmed)]
        wording_id, earlier = re.findall(r"w[0-9a-f]{10}", row["wording:q"])[-1], selected.wordings[-1]
        result = self.cli(
            "label", "params.json", "--labels", "labels.csv", "--question", "q", "--wording", wording_id, "--confirm"
        )
        assert result.status == 0, result
        for label, _ in unconfirmed:
            if label.wordings[-1] == earlier:
                label.wordings.append(wording)

    @rule(has_params=st.booleans())
    def calibrate_params(self, has_params):
        options = [
            "--labels",
            "labels.csv",
            "--out",
            "params.json",
            *(["--params", "params.json"] if has_params else []),
        ]
        limits = "--max-false-pass", CALIBRATION_LIMIT, "--max-false-fail", CALIBRATION_LIMIT
        result = self.cli("calibrate", "results.jsonl", *options, *limits)
        try:
            expected = oracle.compute_report([self.rows], self.labels, self.params if has_params else None)
        except RefusedError:
            assert result.status == 2, result
            return
        params, written = expected.calibrate_params(), json.loads(Path("params.json").read_text())
        assert result.status == (0 if params else 1), result
        if params:
            assert written["questions"] == serialize_params(params)["questions"]
            self.params, self.calibration_record = params, {"calibration": written["calibration"]}

    @invariant()
    def check_no_label_is_lost(self):
        actual = [(row["session_id"], row["q"]) for row in self.read_label_rows()]
        assert actual == [(label.session_id, label.answer) for label in self.labels]

    @invariant()
    def check_reports(self):
        self.check_report({"results.jsonl": self.rows}, None)
        self.check_report({"results.jsonl": self.rows}, self.params)
        if self.previous_rows:
            files = {"previous.jsonl": self.previous_rows, "results.jsonl": self.rows}
            self.check_report(files, self.params if len(self.lines) % 2 else None)

    def check_report(self, files, params):
        options = {"labels": "labels.csv"} | ({"params": "params.json"} if params else {})
        self.statistics["reports"] += 1
        try:
            expected = oracle.compute_report(files.values(), self.labels, params)
        except RefusedError as error:
            self.statistics[f"refused: {error}"] += 1
            with pytest.raises(InputError, match=REFUSAL_MESSAGES[str(error)]):
                build_report(list(files), min_pass_rate=0, **options)
            return
        for is_strict in (True, False):
            limits = build_limits(expected, is_strict)
            report, failed_gates = build_report(list(files), **options, **limits), expected.list_failed_gates(limits)
            assert {gate.gate for gate in report.gates if not gate.passed} == failed_gates, (limits, report.failures)
            assert report.passed == (not failed_gates)
        output = report.to_dict()
        if len(files) == 1 and not params:  # the CLI's option parsing is too slow for every report
            arguments = (f"--{name.replace('_', '-')}={value}" for name, value in (options | limits).items())
            result = self.cli("report", *files, *arguments, "--json")
            assert result.status == bool(failed_gates), result
            output = result.json
        check_counts(output["questions"]["q"], expected)
        self.statistics.update(expected.excluded.keys())
        self.statistics["stale"] += expected.is_stale
        self.statistics["passed"] += report.passed
        self.statistics["passed with error limits"] += report.passed and len(limits) == 4
        self.statistics["passed with a calibration"] += report.passed and bool(expected.params.calibration)

    def write_params(self, **changes):
        self.params = self.params._replace(**changes)
        write_json("params.json", serialize_params(self.params) | self.calibration_record)

    def write_sessions(self, line_count=None):
        """Write the last `line_count` lines, or all, and return their contents by session id."""
        lines, copy_ids = self.lines[-(line_count or 0) :], iter(self.copy_ids)
        contents = [self.history[session_id][-1] if session_id else CONTENT_WITHOUT_ID for session_id in lines]
        write_jsonl("sessions.jsonl", map(build_chat, lines, contents, strict=True))
        return {session_id or next(copy_ids): content for session_id, content in zip(lines, contents, strict=True)}

    def label_sessions(self, session_ids, is_random):
        contents, wording, new_labels = self.write_sessions(), self.params.judge.wording, []
        for session_id in session_ids:
            if not (existing := oracle.select_labels(self.labels, session_id, contents[session_id], wording)):
                new_labels.append(Label(session_id, contents[session_id], [wording], is_random))
            elif is_random:
                existing[-1].is_random = True
        self.monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{label.answer[0]}\n" for label in new_labels)))
        selection = ["--sample", len(session_ids)] if is_random else session_ids
        options = "--sessions", "sessions.jsonl", "--labels", "labels.csv", "--no-split", "--full"
        result = self.cli("label", "params.json", *selection, *options)
        assert result.status == 0, result
        assert re.findall(r"Session \d+ of \d+: (\S+)", result.out) == [label.session_id for label in new_labels]
        self.labels += new_labels

    def read_label_rows(self):
        return list(csv.DictReader(io.StringIO(Path("labels.csv").read_text("utf-8-sig"))))


def list_copy_ids(cli):
    """Return the ids that `run` gives to the first, second and later copies of a line without an id."""
    write_json("params.json", serialize_params(Params(Judge(WORDINGS[0], "outcome", MODELS[0]), (80, 80))))
    copy_ids = []
    for count in range(1, MAX_COPY_COUNT + 1):
        write_jsonl("copies.jsonl", [build_chat(None, CONTENT_WITHOUT_ID)] * count)
        cli("run", "params.json", "--sessions", "copies.jsonl", "--out", "results.jsonl")
        [new_id] = {row["session_id"] for row in read_jsonl("results.jsonl")}.difference(copy_ids)
        copy_ids.append(new_id)
    return copy_ids


@pytest.mark.slow
def test_reports_and_gates_agree_with_the_oracle(cli, jev, monkeypatch, tmp_path):
    jev.answers, jev.model, statistics = answer_question, MODELS[0], Counter()
    create_machine = partial(ProvenanceMachine, cli, jev, monkeypatch, list_copy_ids(cli), statistics, tmp_path)
    machine = create_machine()
    for rule_name, *arguments in FIXED_EXAMPLE:
        getattr(machine, rule_name)(*arguments)
        machine.check_no_label_is_lost()
        machine.check_reports()
    assert set(+statistics) >= {*EXCLUSION_KEYS, *(f"refused: {cause}" for cause in REFUSAL_MESSAGES), "stale"}
    statistics.clear()
    # Shrinking takes minutes, and an example of 15 steps is readable without it.
    run_state_machine_as_test(
        create_machine,
        settings=settings(
            max_examples=int(FUZZ_EXAMPLE_COUNT or 12),
            stateful_step_count=15,
            phases=[Phase.generate],
            derandomize=not FUZZ_EXAMPLE_COUNT,
            database=None,
        ),
    )
    print(statistics)  # shown by `pytest -rP`
    # The control: a package that failed every gate would also pass none that the oracle fails.
    assert statistics["passed with error limits"] >= statistics["reports"] / 3
