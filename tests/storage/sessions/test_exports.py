"""Trace exports as `--sessions`, with `--importer`."""

import io
import json
import shlex
from pathlib import Path

import pytest
from kitaru.api_models.v1.agent import AgentCreateRequest
from kitaru.api_models.v1.agent_version import AgentVersionCreateRequest
from support import (
    PARAMS,
    SHARED,
    build_state_for,
    make_assistant_message,
    make_user_message,
    read_jsonl,
    write_json,
    write_jsonl,
)
from trace_exports import CONVERTERS, build_export, iter_spans, make_trace_id

from kitaru_jev.storage.sessions.exports import MAX_EXPORT_BYTES, ExportReader

CHAT = {"messages": [make_user_message("Hi"), make_assistant_message("Hello")]}
LANGFUSE = "--sessions", "t.jsonl", "--importer", "langfuse"
RUN = "run", "q.json", "--out", "r.jsonl", "--json"


@pytest.fixture(autouse=True)
def params_path(isolated):
    return write_json("q.json", PARAMS)


@pytest.mark.parametrize("importer", CONVERTERS)
def test_export_is_read_by_its_importer_and_rejected_by_others(importer, cli):
    write_jsonl("t.jsonl", build_export(importer, 2))
    views = list(ExportReader(importer, {}).read([Path("t.jsonl")]))
    assert [view.session.external_id for view in views] == [make_trace_id(0), make_trace_id(1)]
    state = build_state_for(views[1]).fields
    assert "Question 1" in str(state["request"])
    assert "Answer 1" in str(state["final_answer"])
    assert [(call["arguments"], call["result"]) for call in state["tool_calls"]] == [({"order": "R-1"}, {"paid": True})]
    other_importer = "braintrust" if importer == "langfuse" else "langfuse"
    for options in [], ["--importer", other_importer]:
        result = cli("check", "q.json", "--sessions", "t.jsonl", *options)
        assert result.status == 2
        [message] = result.err.splitlines()
        assert f"add --importer {importer}." in message


@pytest.mark.parametrize(
    "text", ["a,b\n1,2\n", json.dumps([CHAT]), json.dumps([CHAT], indent=1), "[]", '{"a": 1}\n' * 3]
)
@pytest.mark.parametrize("options", [[], ["--importer", "mlflow"], ["--importer", "braintrust"]])
def test_unsupported_file_format_causes_a_single_error(text, options, cli):
    Path("t.jsonl").write_text(text)
    result = cli("check", "q.json", "--sessions", "t.jsonl", *options)
    assert result.status == 2
    [message] = result.err.splitlines()
    assert "--importer" in message


def test_every_command_accepts_an_export(cli, jev, monkeypatch):
    jev.answers = {"polite": 0.01}
    write_jsonl("t.jsonl", build_export("langfuse", 3))
    assert cli(*RUN, *LANGFUSE).json["sessions"]["judged"] == 3
    Path("moved.json").write_text(json.dumps(build_export("langfuse", 3)[::-1], indent=1), encoding="utf-8-sig")
    assert cli(*RUN, "--sessions", "moved.json", "--importer", "langfuse").json["sessions"]["judged"] == 0
    assert cli("export", *LANGFUSE, "--since", "2026-03-01T01:00", "--out", "s.jsonl", "--json").json["sessions"] == 2
    assert "Answer 1" in cli("show", "r.jsonl", make_trace_id(1), *LANGFUSE).out
    for command in ["report", "r.jsonl"], ["compare", "r.jsonl", "r.jsonl"]:
        assert cli(*command, "--html", "p.html", *LANGFUSE).status == 0
        assert "Answer 1" in Path("p.html").read_text()
    monkeypatch.setattr("sys.stdin", io.StringIO())
    assert "Answer 2" in cli("label", "q.json", make_trace_id(2), "--labels", "l.csv", *LANGFUSE).out


def test_suggested_show_command_includes_the_importer_and_its_params(cli, jev):
    write_jsonl("t.jsonl", [*build_export("langfuse", 1), {"id": "empty", "observations": []}])
    jev.answers = {"polite": 0.01}
    source = *LANGFUSE, "--importer-params", '{"source_instance": "shop"}'
    cli(*RUN, *source)
    report = cli("report", "r.jsonl", "--html", "p.html", *source).out
    [command] = [line for line in report.splitlines() if line.strip().startswith("kitaru-jev show")]
    assert "Answer 0" in cli(*shlex.split(command)[1:]).out


def test_rejected_and_skipped_traces_count_as_errors_in_a_gate(cli, jev):
    jev.answers = {"polite": 0.99}
    valid, invalid = build_export("langfuse", 2)
    invalid["observations"].append(invalid["observations"][0])
    valid["name"] = "a\u2028b"
    traces = [valid, invalid, {"id": "ann@example.com", "observations": []}]
    Path("t.jsonl").write_text("\n".join(json.dumps(trace, ensure_ascii=False) for trace in traces), encoding="utf-8")
    result = cli(*RUN, *LANGFUSE)
    assert result.status == 1
    assert result.json["sessions"]["judged"] == 1
    assert result.json["sessions"]["failed"] == 2
    assert "ann@" not in result.out + Path("r.jsonl").read_text()
    assert cli("report", "r.jsonl", "--min-pass-rate", "0.5").status == 1
    write_jsonl("t.jsonl", build_export("langfuse", 2))
    assert cli(*RUN, *LANGFUSE, "--append").status == 0
    assert "rejected trace" not in Path("r.jsonl").read_text()


@pytest.mark.parametrize("traces", [[], [{"id": "empty", "observations": []}]])
def test_export_without_sessions_removes_stale_results(traces, cli, jev):
    write_jsonl("t.jsonl", build_export("langfuse", 1))
    assert cli(*RUN, *LANGFUSE).status == 0
    write_jsonl("t.jsonl", traces)
    assert cli(*RUN, *LANGFUSE).status == 2
    assert not Path("r.jsonl").exists()


def test_importer_error_omits_the_input_value(cli):
    [record] = build_export("jsonl", 1)
    write_jsonl("t.jsonl", [record, record | {"password": "hunter2-hunter2"}])
    result = cli("check", "q.json", "--sessions", "t.jsonl", "--importer", "jsonl")
    assert result.status == 1
    assert "Extra inputs" in result.out
    assert "hunter2" not in result.out


def test_oversized_export_is_rejected(cli):
    with Path("t.jsonl").open("wb") as file:
        file.truncate(MAX_EXPORT_BYTES + 1)
    assert "at most 100 MB" in cli("check", "q.json", *LANGFUSE).err


def test_importer_params_are_read_from_a_file(cli):
    traces = build_export("langfuse", 2)
    for trace in traces:
        trace["observations"][0]["metadata"] = {"ticket": "T-1"}
    write_jsonl("t.jsonl", traces)
    path = write_json("p.json", {"join_on": "metadata.ticket"})
    [session] = cli("check", "q.json", *LANGFUSE, "--importer-params", path, "--json").json["sessions"]
    assert session["state"]["request"] == ["Question 0", "Question 1"]


@pytest.mark.parametrize(
    "options", [[*LANGFUSE, "--importer-params", "{x"], LANGFUSE[2:], [*LANGFUSE[:2], "--importer-params", "{}"]]
)
def test_invalid_importer_options_are_rejected(cli, options):
    write_jsonl("t.jsonl", build_export("langfuse", 1))
    result = cli("check", "q.json", *options)
    assert result.status == 2
    assert "--importer" in result.err


def test_states_equal_those_of_a_server_import(cli, kitaru):
    quickstart = SHARED / "sessions/raw/quickstart-langfuse-traces.jsonl"
    traces = build_export("langfuse", 2) + (read_jsonl(quickstart) if quickstart.exists() else [])
    path = Path(write_jsonl("t.jsonl", traces)).resolve()
    agent = kitaru.run(kitaru.client.agents.create(AgentCreateRequest(name=kitaru.name)))
    kitaru.run(kitaru.client.agents.create_version(agent.id, AgentVersionCreateRequest()))
    kitaru.workers.append(kitaru.throwaway.start_worker("--claim", "importer"))
    options = "--importer", "kitaru/langfuse@latest", "--params", '{"source_instance": "shop"}', "--wait"
    kitaru.run_command("session", "import", path, "--agent", f"{kitaru.name}@1", *options)
    write_json("q.json", PARAMS | {"state": "full"})
    file_states, server_states = (
        sorted(json.dumps(session["state"]) for session in cli("check", "q.json", *source, "--json").json["sessions"])
        for source in (LANGFUSE, ("--agent", kitaru.name))
    )
    assert len(file_states) == len(traces)
    assert file_states == server_states


@pytest.mark.parametrize("importer", sorted(CONVERTERS.keys() - {"jsonl"}))
def test_trace_without_a_root_span_uses_the_last_model_reply(cli, importer):
    _, *child_spans = iter_spans(0, "Where is it?", "On its way.")
    path = write_jsonl("t.jsonl", CONVERTERS[importer](make_trace_id(0), child_spans))
    [session] = cli("check", "q.json", "--sessions", path, "--importer", importer, "--json").json["sessions"]
    assert session["state"]["request"] == "Where is it?"
    assert session["state"]["final_answer"] == "On its way."
