"""After any sequence of runs, failures and copies, no gate passes on a results file that a clean run would fail."""

import os
import shutil
import tempfile
import uuid
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test
from support import NOUL, write_json, write_sessions

from kitaru_jev import InputError
from kitaru_jev.analysis.gates import GateLimits
from kitaru_jev.analysis.report import analyze_results
from kitaru_jev.analysis.results.grouping import RowFilter
from kitaru_jev.analysis.results.loading import ResultsFile, load_results_files
from kitaru_jev.storage.files.params import load_rubric
from kitaru_jev.testing import Fault, make_session

OLD, NEW = MODELS = "jev-1.13.0", "jev-1.14.0"
# A reply lists the wordings and models under which it passes. Sets share ids, with equal or different replies.
PASSING, FAILING = f"polite kind {OLD} {NEW}", "rude"
SESSIONS = {
    "passing": {1: PASSING, 2: PASSING, 3: PASSING},
    "extended": {1: PASSING, 2: PASSING, 4: f"polite kind {NEW}", 5: FAILING},
    "edited": {1: PASSING, 2: f"polite kind {OLD}", 3: FAILING},
    "borderline": {6: f"polite {OLD} {NEW}", 7: f"polite kind {OLD}", 8: f"polite kind {OLD}", 9: f"kind {NEW}"},
}
PARAMS = {"polite": ("polite", OLD), "kind": ("kind", OLD), "newer": ("polite", NEW), "unpinned": ("polite", None)}
PATHS = st.sampled_from(["a.jsonl", "b.jsonl"])
OUTAGE = Fault.of(402, "billing_error")


class RunRequest(NamedTuple):
    """The inputs of the last run into a file, and the model that served it."""

    replies: dict[int, str]
    params_name: str
    served_model: str

    def compute_expected_rate(self, params_name):
        wording, pinned_model = PARAMS[params_name]
        model = pinned_model or self.served_model
        return sum(wording in reply and model in reply for reply in self.replies.values()) / len(self.replies)


def passes_gate(path, min_pass_rate, rubric=None):
    """Equivalent to `report --min-pass-rate`, whose option parsing would take most of the test's time."""
    try:
        questions = load_results_files([ResultsFile(Path(path))], RowFilter(rubric))
    except InputError:
        return False
    return all(gate.passed for gate in analyze_results(questions, None, GateLimits(min_pass_rate)).gates)


class ResultsFileMachine(RuleBasedStateMachine):
    def __init__(self, cli, jev, input_directory):
        super().__init__()
        self.cli, self.jev, self.input_directory, self.requests = cli, jev, input_directory, {}
        self.polite_rubric = load_rubric(input_directory / "polite.json")
        os.chdir(tempfile.mkdtemp(dir=input_directory))

    @rule(
        sessions_name=st.sampled_from(list(SESSIONS)),
        params_name=st.sampled_from(list(PARAMS)),
        model=st.sampled_from(MODELS),
        output_path=PATHS,
        options=st.sampled_from([(), (), ("--append",), ("--force",)]),
        failure=st.sampled_from([None, None, "kill", "outage", "invalid answer", "model change"]),
        request_number=st.integers(1, 3),
    )
    def run_command(self, sessions_name, params_name, model, output_path, options, failure, request_number):
        jev, snapshot = self.jev, Path(tempfile.mkdtemp(dir=self.input_directory)) / "snapshot"
        jev.model, jev.outage = model, OUTAGE if (failure, request_number) == ("outage", 1) else None
        jev.requests.clear()
        served_models = []

        def answer_question(state, name, question):
            served_models.append(jev.model)
            current_failure = failure if len(served_models) == request_number else None
            if current_failure == "kill":
                # A kill leaves the files in their current state, so the scenario continues in a copy of them.
                shutil.copytree(Path.cwd(), snapshot, symlinks=True)
            if current_failure == "model change":
                jev.model = NEW
            if failure == "outage" and len(served_models) == request_number - 1:
                jev.outage = OUTAGE
            wording = question["instructions"].split()[-2]
            passes = wording in state["final_answer"] and served_models[-1] in state["final_answer"]
            return 1.7 if current_failure == "invalid answer" else 0.95 if passes else 0.05

        jev.answers, name = answer_question, Path(output_path).resolve().name
        params, sessions = self.input_directory / f"{params_name}.json", self.input_directory / f"{sessions_name}.jsonl"
        result = self.cli("run", params, "--sessions", sessions, "--out", output_path, "--concurrency", 1, *options)
        if snapshot.exists():
            os.chdir(snapshot)
        if result.status == 2:
            assert "--append" in options, result.err
        else:
            previous = self.requests[name].replies if "--append" in options and name in self.requests else {}
            served_model = served_models[-1] if served_models else model
            self.requests[name] = request = RunRequest(previous | SESSIONS[sessions_name], params_name, served_model)
            if not (failure or previous) and PARAMS[params_name][1] in (None, model):
                assert passes_gate(output_path, request.compute_expected_rate(params_name)), "a clean run must pass"
        self.check_gates()

    @precondition(lambda self: self.requests)
    @rule(source=PATHS, method=st.sampled_from(["copy", "copy unfinished", "hard link", "symlink"]))
    def duplicate_file(self, source, method):
        name = Path(source).resolve().name
        source_path = Path(f"{name}.unfinished" if method == "copy unfinished" else name)
        target_path = Path("b.jsonl" if name == "a.jsonl" else "a.jsonl")
        if name not in self.requests or not (source_path.exists() or method == "symlink"):
            return
        for path in (target_path, Path(f"{target_path}.unfinished")):
            path.unlink(missing_ok=True)
        {"hard link": os.link, "symlink": os.symlink}.get(method, shutil.copy)(source_path, target_path)
        self.requests[target_path.name] = self.requests[name]
        self.check_gates()

    def check_gates(self):
        """Set the gate just above a clean run's pass rate, under the stored params and under `polite.json`."""
        for path in self.requests:
            request = self.requests[Path(path).resolve().name]
            for params_name, rubric in ((request.params_name, None), ("polite", self.polite_rubric)):
                rate = request.compute_expected_rate(params_name)
                assert rate == 1 or not passes_gate(path, rate + 0.01, rubric), (path, request, params_name)


@pytest.mark.slow
def test_no_gate_passes_that_a_clean_run_would_fail(cli, jev, tmp_path):
    for name, replies in SESSIONS.items():
        write_sessions(f"{name}.jsonl", [make_session("Hi", text, id=uuid.UUID(int=n)) for n, text in replies.items()])
    for name, (wording, model) in PARAMS.items():
        question = NOUL | {"instructions": f"Is `final_answer` {wording} enough?"}
        write_json(f"{name}.json", {"questions": {"q": question}} | ({"model": model} if model else {}))
    # Shrinking takes minutes, and an example of 8 steps is readable without it.
    run_state_machine_as_test(
        lambda: ResultsFileMachine(cli, jev, tmp_path),
        settings=settings(max_examples=25, stateful_step_count=8, phases=[Phase.generate]),
    )
