"""Builders of rows, results files and labels files from scripted answers."""

import pytest
from support import PARAMS, write_jsonl

from kitaru_jev.concurrency import run_sync
from kitaru_jev.params.model import Params
from kitaru_jev.state import State, build_state
from kitaru_jev.testing import StubJudge, make_session
from kitaru_jev.transcript import Recording
from kitaru_jev.verdicts.details import RowDetails
from kitaru_jev.verdicts.rows import build_unavailable_rows, judge_state


def build_rows(questions, answers, session=None, **params):
    parsed = Params.parse({"questions": questions, **params})
    state = build_state(Recording.from_view(session or make_session("Hello", "Hi")), parsed)
    return run_sync(judge_state(state, parsed, StubJudge(answers, model="stand-in")))[0]


def decode_details(row):
    return RowDetails.from_explanation(row.explanation)


@pytest.fixture
def results():
    """Write a results file. An outcome is the answers, one answer for every question, "error" or "unavailable".

    The answers are scripted, whatever model they name. `metadata` maps a session id to its metadata.
    """

    def write_results(
        outcomes, params=PARAMS, name="results.jsonl", model=PARAMS["model"], unanswered=(), metadata=None
    ):
        parsed, lines = Params.parse(params), []
        for session_id, outcome in (
            outcomes.items() if isinstance(outcomes, dict) else ((f"s{n}", o) for n, o in enumerate(outcomes))
        ):
            state = State({"final_answer": None if session_id in unanswered else "Hello"})
            if outcome == "error":
                rows = [{"error": "No credit."}]
            elif outcome == "unavailable":
                rows = [row.model_dump() for row in build_unavailable_rows(parsed.questions, "Too large.", None)]
            else:
                answers = outcome if isinstance(outcome, dict) else dict.fromkeys(parsed.questions, outcome)
                rows = [row.model_dump() for row in run_sync(judge_state(state, parsed, StubJudge(answers, model)))[0]]
            session_field = {"session": metadata[session_id]} if metadata and session_id in metadata else {}
            lines += [{"session_id": session_id, **row, **session_field, "evaluator_params": params} for row in rows]
        return write_jsonl(name, lines)

    return write_results


@pytest.fixture
def labels(tmp_path):
    def write_labels(cells, columns="polite"):
        rows = cells.items() if isinstance(cells, dict) else ((f"s{n}", cell) for n, cell in enumerate(cells))
        (tmp_path / "labels.csv").write_text(f"session_id,{columns}\n" + "".join(f"{i},{cell}\n" for i, cell in rows))
        return "--labels", "labels.csv"

    return write_labels
