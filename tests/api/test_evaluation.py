import asyncio
import io
import subprocess
import sys
import threading
import time
from pathlib import Path

import pandas as pd
import pytest
from support import (
    CHOICE,
    NOUL,
    SCORE,
    make_assistant_message,
    make_sessions,
    make_user_message,
    write_json,
    write_jsonl,
)

from kitaru_jev import (
    InputError,
    JevError,
    RunStoppedError,
    ServerSelection,
    build_report,
    evaluate_sessions,
    evaluate_sessions_async,
    load_results,
)
from kitaru_jev.api import messages
from kitaru_jev.testing import Fault

PARAMS = {"questions": {"polite": NOUL}}


def make_chat(index, reply="Hello. Goodbye."):
    return {"id": f"chat-{index}", "messages": [make_user_message(f"Hi {index}"), make_assistant_message(reply)]}


def list_column(results, column):
    return [record[column] for record in results.to_records()]


def test_records_hold_each_question_type(jev):
    questions = {"polite": NOUL | {"locate": "final_answer"}, "action": CHOICE, "clarity": SCORE}
    answers = {"polite": 0.1, "action": ("refund", 0.9), "clarity": 2}
    jev.answers = lambda state, name, question: answers.get(name, "sentence_2")
    records = evaluate_sessions({"questions": questions}, make_chat(1)).to_records()
    common = {"session_id": records[0]["session_id"], "session_name": "chat-1", "model": "stand-in", "location": None}
    assert records == [
        common | {"question": "polite", "outcome": "failed", "probability": 0.1, "value": None, "location": "Goodbye."},
        common | {"question": "action", "outcome": "passed", "probability": 0.9, "value": "refund"},
        common | {"question": "clarity", "outcome": "measured", "probability": None, "value": 2},
    ]


@pytest.mark.parametrize(
    "convert",
    [
        list,
        iter,
        pd.DataFrame,
        lambda chats: pd.DataFrame(chats).set_index("id"),
        lambda chats: write_jsonl("chats.jsonl", chats),
        lambda chats: [Path(write_jsonl("chats.jsonl", chats[:2])), *chats[2:]],
    ],
)
def test_records_keep_the_input_order_whatever_the_answer_order(jev, convert):
    def answer_in_reverse(state):
        time.sleep(0.15 if state["request"] == "Hi 0" else 0)
        return int(state["request"][-1]) / 10

    jev.answers = {"polite": answer_in_reverse}
    results = evaluate_sessions(write_json("params.json", PARAMS), convert([make_chat(index) for index in range(4)]))
    assert list_column(results, "session_name") == ["chat-0", "chat-1", "chat-2", "chat-3"]
    assert list_column(results, "probability") == [0, 0.1, 0.2, 0.3]


def test_session_views_are_accepted_alone_and_in_a_list(jev):
    views = make_sessions(2)
    assert list_column(evaluate_sessions(PARAMS, views), "session_id") == [str(view.session.id) for view in views]
    assert list_column(evaluate_sessions(PARAMS, views[1]), "session_id") == [str(views[1].session.id)]


def test_output_path_is_shared_with_the_command(jev, cli):
    chats = [make_chat(index) for index in range(3)]
    results = evaluate_sessions(PARAMS, chats, "results.jsonl")
    rerun = cli(
        "run",
        write_json("p.json", PARAMS),
        "--sessions",
        write_jsonl("c.jsonl", chats),
        "--out",
        "results.jsonl",
        "--json",
    )
    assert rerun.json["sessions"]["skipped"] == results.summary["sessions"]["judged"] == len(jev.requests) == 3
    assert build_report(results).to_dict() == cli("report", "results.jsonl", "--json").json


def test_no_file_is_left_without_output_path(jev):
    evaluate_sessions(PARAMS, make_chat(1))
    assert list(Path().glob("*results*")) == []


def test_sync_functions_work_inside_a_running_event_loop(jev):
    async def run_notebook_cell():
        return build_report(evaluate_sessions(PARAMS, make_chat(1))).to_dict()

    assert asyncio.run(run_notebook_cell())["questions"]["polite"]["attempted"] == 1


def test_cancellation_keeps_the_judged_rows_for_the_next_call(jev):
    is_blocked, release = threading.Event(), threading.Event()

    def block_last_session(state):
        if state["request"] == "Hi 2":
            is_blocked.set()
            release.wait(30)
        return 0.9

    async def cancel_run():
        task = asyncio.create_task(evaluate_sessions_async(PARAMS, chats, "results.jsonl", concurrency=1))
        await asyncio.to_thread(is_blocked.wait, 30)
        await asyncio.sleep(0.1)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    jev.answers, chats = {"polite": block_last_session}, [make_chat(index) for index in range(3)]
    asyncio.run(cancel_run())
    release.set()
    with pytest.raises(InputError, match="unfinished"):
        load_results("results.jsonl")
    counts = evaluate_sessions(PARAMS, chats, "results.jsonl").summary["sessions"]
    assert (counts["skipped"], counts["judged"]) == (2, 1)


def test_a_session_that_cannot_be_judged_is_an_error_record(jev, caplog):
    jev.answers = {"polite": lambda state: 1.7 if state["request"] == "Hi 1" else 0.9}
    results = evaluate_sessions(PARAMS, [make_chat(0), make_chat(1)])
    assert list_column(results, "outcome") == ["passed", "errors"]
    assert "1.7" in results.errors[list_column(results, "session_id")[1]]
    assert "1 session could not be judged" in caplog.text
    assert not build_report(results, min_pass_rate=0.9, model="stand-in").passed


def test_a_refused_key_raises_with_the_partial_results(jev):
    jev.outage = Fault(401)
    with pytest.raises(JevError, match="key") as raised:
        evaluate_sessions(PARAMS, [make_chat(0), make_chat(1)])
    assert isinstance(raised.value, RunStoppedError)
    assert list_column(raised.value.results, "outcome") == ["errors", "errors"]


@pytest.mark.parametrize(
    ("sessions", "options", "message"),
    [
        ([], {}, "sessions is empty"),
        (None, {}, "Give either"),
        ([make_chat(0), 7], {}, r"sessions\[1\] is of type int"),
        (make_chat(0)["messages"], {}, r"sessions\[0\] is a single message"),
        ([make_chat(0), {"text": "Hi"}], {}, r"sessions\[1\]: "),
        ([make_chat(0), make_chat(0, "Other")], {}, "same id"),
        (make_chat(0), {"append": True}, "--out is `output_path`"),
        (io.StringIO("secret"), {}, r"sessions\[0\] is of type StringIO"),
        (make_chat(0), {"concurrency": "2"}, "concurrency must be an integer, not str"),
        (make_chat(0), {"force": "false"}, "force must be True or False"),
        (make_chat(0), {"concurrency": 0}, "concurrency must be"),
        (make_chat(0), {"importer": "langsmit"}, "importer takes one of"),
        (make_chat(0), {"tag": "nightly"}, "Give either"),
    ],
)
def test_invalid_arguments_raise_before_any_request(jev, sessions, options, message):
    with pytest.raises(InputError, match=message):
        evaluate_sessions(PARAMS, sessions, **options)
    assert jev.requests == []


def test_an_unknown_keyword_is_a_type_error(jev):
    with pytest.raises(TypeError, match=r"evaluate_sessions\(\) .* 'forse'. Did you mean 'force'"):
        evaluate_sessions(PARAMS, make_chat(0), forse=True)


@pytest.mark.parametrize("is_notebook", [False, True])
def test_progress_appears_only_on_a_long_run(jev, capsys, monkeypatch, is_notebook):
    if is_notebook:
        monkeypatch.setitem(sys.modules, "ipykernel", sys)
    chats = [make_chat(index) for index in range(3)]
    monkeypatch.setattr(messages, "PROGRESS_DELAY_SECONDS", 60)
    evaluate_sessions(PARAMS, chats)
    monkeypatch.setattr(messages, "PROGRESS_DELAY_SECONDS", 0)
    evaluate_sessions(PARAMS, chats, progress=False)
    assert capsys.readouterr() == ("", "")
    evaluate_sessions(PARAMS, chats)
    separator = "\r" if is_notebook else "\n"
    assert capsys.readouterr().err == f"kitaru-jev: 1 of 3 sessions{separator}kitaru-jev: 3 of 3 sessions\n"


def test_a_server_selection_is_judged_loaded_and_reported_inside_an_event_loop(jev, kitaru, cli):
    jev.answers, ids = {"polite": 0.9}, kitaru.record_sessions(make_sessions(3))
    selection = ServerSelection(agent=kitaru.name)

    async def run_notebook_cell():
        results = await evaluate_sessions_async(PARAMS, selection, evaluator=kitaru.name)
        return results, load_results(selection, params=PARAMS)

    results, loaded = asyncio.run(run_notebook_cell())
    assert sorted(list_column(results, "session_id")) == sorted(map(str, ids))
    assert results.to_records() == loaded.to_records()
    gate = "--params", write_json("params.json", PARAMS), "--min-pass-rate", 1, "--model", "stand-in", "--json"
    report = build_report(loaded, min_pass_rate=1, model="stand-in")
    assert report.passed
    assert report.to_dict() == cli("report", "--agent", kitaru.name, *gate).json
    with pytest.raises(InputError, match="needs --params"):
        build_report(load_results(selection), min_pass_rate=1)


@pytest.mark.slow
def test_the_api_imports_without_the_cli_extra_and_a_call_names_it():
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['filelock', 'yaml', 'cyclopts', 'jinja2', 'scipy']))\n"
        f"from kitaru_jev import *; evaluate_sessions({PARAMS}, {make_chat(0)})"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "This function needs the `cli` extra" in result.stderr
