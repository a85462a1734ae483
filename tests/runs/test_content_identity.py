"""A verdict counts only for the content that was judged, and every session counts."""

import json
import os
import threading
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
from kitaru.api_models.v1.annotation import ManualAnnotationCreateRequest
from kitaru.api_models.v1.session import SessionCreateRequest
from kitaru.api_models.v1.session_node import SessionNodeBatchRequest
from kitaru.api_models.v1.tag import TagCreateRequest, TagLinkCreateRequest
from support import NOUL, PARAMS, ROOT, make_sessions, read_jsonl, write_json, write_jsonl, write_sessions

from kitaru_jev import InputError, build_report, evaluate_sessions, load_results
from kitaru_jev.analysis.results.grouping import RowFilter
from kitaru_jev.analysis.results.loading import ExperimentRows
from kitaru_jev.storage.server.polling import SessionPoller
from kitaru_jev.storage.sessions.index import open_session_index
from kitaru_jev.storage.sessions.selection import NoSessionsError, Selection
from kitaru_jev.testing import Fault, make_session

GATE = "--min-pass-rate", 0.95, "--min-coverage", 0.95
RUDE_CHAT = {"inputs": "Where is my order?", "outputs": "Rude reply"}
OTHER_PARAMS = PARAMS | {"questions": {"kind": NOUL}}
SESSION_ID = uuid.UUID(int=1)


@pytest.fixture
def run(cli, jev):
    """Judge a file with a stand-in that fails whatever contains "Rude"."""
    jev.model = PARAMS["model"]
    jev.answers = lambda state, name, question: 0.05 if "Rude" in json.dumps(state) else 0.95

    def run_file(sessions_path, *options, out="r.jsonl", params=PARAMS):
        return cli("run", write_json("p.json", params), "--sessions", sessions_path, "--out", out, *options, "--json")

    return run_file


def write_log(reply, first_id=1):
    chats = [{"id": first_id + index, "inputs": f"Question {index}", "outputs": reply} for index in range(3)]
    return write_jsonl(f"{reply.lower()}.jsonl", chats)


def concatenate_files(*paths):
    Path("all.jsonl").write_text("".join(Path(path).read_text() for path in paths))
    return "all.jsonl"


def list_outcomes(*paths, **options):
    return sorted((record["question"], record["outcome"]) for record in load_results(paths, **options).to_records())


@pytest.mark.parametrize(
    ("nodes", "fields", "expected_judged", "expected_status"),
    [
        ([{}], {"name": "renamed", "metadata": {"channel": "email"}}, 0, 0),
        ([{}, {"tool_name": "Rude"}], {}, 1, 1),
        ([{}, {"node_type": "span"}], {}, 1, 0),
        ([{}], {"status": "failed"}, 1, 0),
        ([{}], {"metadata": {"dropped_nodes": 3}}, 1, 1),
        ([{"metadata": {"recording_truncated": True}}], {}, 1, 1),
        ([{"attributes": {"recording_incomplete": True}}], {}, 1, 1),
    ],
)
def test_changed_session_is_judged_again(cli, run, nodes, fields, expected_judged, expected_status):
    assert run(write_sessions("s.jsonl", [make_session("Hi", "Hello", [{}], id=SESSION_ID)])).status == 0
    summary = run(write_sessions("s.jsonl", [make_session("Hi", "Hello", nodes, id=SESSION_ID, **fields)])).json
    assert summary["sessions"]["judged"] == expected_judged
    assert cli("report", "r.jsonl", *GATE).status == expected_status


def test_masked_export_reuses_the_rows_of_its_original(cli, run):
    run(write_jsonl("s.jsonl", [{"id": 1, "inputs": "Use password=hunter2hunter2", "outputs": "Done."}]))
    cli("export", "--sessions", "s.jsonl", "--out", "exported.jsonl")
    assert run("exported.jsonl", "--append").json["sessions"]["skipped"] == 1


@pytest.mark.parametrize("params", [PARAMS, OTHER_PARAMS])
@pytest.mark.parametrize("is_concatenated", [False, True])
def test_readers_stop_on_one_id_with_two_contents(cli, run, params, is_concatenated):
    run(write_log("Rude"), out="first.jsonl")
    run(write_log("Polite"), out="second.jsonl", params=params)
    paths = [concatenate_files("first.jsonl", "second.jsonl")] if is_concatenated else ["first.jsonl", "second.jsonl"]
    for command in "report", "show":
        result = cli(command, *paths)
        assert result.status == 2
        assert ") has rows for two different contents" in result.err
        assert "give them unique ids" in result.err
    with pytest.raises(InputError, match=r"\(id \d\) has rows for two different contents"):
        build_report(paths)


def test_unique_ids_and_repeated_results_are_counted_once_each(run):
    run(write_log("Rude"), out="first.jsonl")
    run(write_log("Polite", first_id=4), out="second.jsonl")
    outcomes = list_outcomes(concatenate_files("first.jsonl", "second.jsonl", "first.jsonl"))
    assert outcomes == [("polite", "failed")] * 3 + [("polite", "passed")] * 3


def test_unjudged_log_is_not_hidden_by_another_with_its_ids(cli, run, jev):
    jev.outage = Fault(401)
    run(write_log("Rude"), out="first.jsonl")
    jev.outage = None
    run(write_log("Polite"), out="second.jsonl")
    run("rude.jsonl", out="retry.jsonl")
    assert cli("report", "first.jsonl", "second.jsonl").status == 2
    assert list_outcomes("first.jsonl", "retry.jsonl") == [("polite", "failed")] * 3


@pytest.mark.parametrize(
    ("changes", "expected_status"),
    [
        ({}, 2),
        ({"package_version": "0.1.0"}, 0),
        ({"evaluator_name": "typesafe-judge", "evaluator_version": 1}, 0),
    ],
)
def test_rows_without_a_digest_conflict_only_if_their_fingerprints_prove_it(cli, run, changes, expected_status):
    run(write_log("Rude"), out="first.jsonl")
    run(write_log("Polite"), out="second.jsonl")
    lines = [line | changes for line in read_jsonl("first.jsonl")] + read_jsonl("second.jsonl")
    for line in lines:
        del line["session"]["digest"]
    assert cli("report", write_jsonl("all.jsonl", lines)).status == expected_status


def test_rows_without_a_digest_from_another_host_do_not_conflict(cli):
    lines = read_jsonl(ROOT / "tests/released/0.2/results.jsonl")
    copies = [line | {"fingerprint": "another host"} for line in lines]
    assert cli("report", write_jsonl("all.jsonl", lines + copies)).status == 0


def test_compare_pairs_two_releases_under_the_same_ids(cli, run):
    reworded = PARAMS | {"questions": {"polite": NOUL | {"instructions": "Is `final_answer` courteous?"}}}
    run(write_log("Polite"), out="before.jsonl")
    run(write_log("Rude"), out="after.jsonl")
    run("rude.jsonl", out="reworded.jsonl", params=reworded)
    wordings = "--params", write_json("before.json", PARAMS), "--after-params", write_json("after.json", reworded)
    both = concatenate_files("before.jsonl", "reworded.jsonl")
    for arguments in ("before.jsonl", "after.jsonl"), ("before.jsonl", "reworded.jsonl", *wordings), (both, *wordings):
        assert cli("compare", *arguments, "--json").json["questions"]["polite"]["broken"] == 3


@pytest.mark.parametrize("is_pipe", [False, True])
def test_append_stops_before_it_changes_or_sends_anything(run, jev, is_pipe):
    def append_chats(chats):
        if not is_pipe:
            return run(write_jsonl("s.jsonl", chats), "--append")
        os.mkfifo(path := f"pipe-{len(chats)}")
        threading.Thread(target=write_jsonl, args=(path, chats), daemon=True).start()
        return run(path, "--append")

    run(write_log("Rude"))
    content, new_chat = Path("r.jsonl").read_bytes(), {"id": 9, "inputs": "Hi", "outputs": "Hello"}
    result = append_chats([new_chat, *read_jsonl(write_log("Polite"))])
    assert result.status == 2
    assert "(id 1). Give each session a unique id, use another --out, or add --force" in result.err
    assert len(jev.requests) == 3
    assert Path("r.jsonl").read_bytes() == content
    assert list(Path().glob("r.jsonl.*")) == []
    assert append_chats([new_chat, read_jsonl("rude.jsonl")[0]]).json["sessions"]["judged"] == 1
    assert list_outcomes("r.jsonl") == [("polite", "failed")] * 3 + [("polite", "passed")]


def test_append_of_dicts_stops_unless_forced(run):
    run(write_log("Rude"))
    chats = read_jsonl(write_log("Polite"))
    with pytest.raises(InputError, match="has rows for other content"):
        evaluate_sessions(PARAMS, chats, "r.jsonl", append=True)
    evaluate_sessions(PARAMS, chats, "r.jsonl", append=True, force=True)
    assert list_outcomes("r.jsonl") == [("polite", "passed")] * 3


def test_grown_session_is_replaced_and_its_other_questions_become_unjudged(cli, run):
    run(write_sessions("s.jsonl", [make_session("Hi", "Hello", id=SESSION_ID)]))
    run("s.jsonl", "--append", params=OTHER_PARAMS)
    assert list_outcomes("r.jsonl") == [("kind", "passed"), ("polite", "passed")]
    write_sessions("s.jsonl", [make_session("Hi", "Hello", [{"tool_name": "Rude"}], id=SESSION_ID)])
    assert run("s.jsonl", "--append").status == 0
    assert list_outcomes("r.jsonl") == [("kind", "errors"), ("polite", "failed")]
    assert "changed after it was judged" in cli("show", "r.jsonl", "--outcome", "errors").out
    assert len(read_jsonl("r.jsonl.replaced")) == 2
    run("s.jsonl", "--append", params=OTHER_PARAMS)
    assert list_outcomes("r.jsonl") == [("kind", "failed"), ("polite", "failed")]


@pytest.mark.parametrize(("fields", "expected_count", "expected_status"), [({}, 30, 1), ({"id": 1}, 1, 0)])
def test_each_line_without_an_id_is_a_session(cli, run, jev, fields, expected_count, expected_status):
    polite_chats = [{"inputs": f"Question {index}", "outputs": "Hello"} for index in range(20)]
    run(write_jsonl("distinct.jsonl", [RUDE_CHAT | fields, *polite_chats]), out="distinct-results.jsonl")
    expected_tokens = run("distinct.jsonl", "--force", out="distinct-results.jsonl").json["input_tokens"]
    jev.requests.clear()
    # The first copies are in flight together, and the others follow after the response.
    write_jsonl("s.jsonl", [RUDE_CHAT | fields] * 15 + polite_chats + [RUDE_CHAT | fields] * 15)
    summary = run("s.jsonl", "--concurrency", 4).json
    assert summary["questions"]["polite"]["failed"] == expected_count
    assert summary["input_tokens"] == expected_tokens
    assert len(jev.requests) == 21
    assert cli("report", "r.jsonl", *GATE).status == expected_status
    assert run("s.jsonl").json["sessions"]["skipped"] == 20 + expected_count


def test_copies_in_flight_share_an_error_and_a_later_copy_retries(run, jev):
    jev.faults, jev.latency = [Fault(400)], 0.1
    summary = run(write_jsonl("s.jsonl", [RUDE_CHAT] * 5), "--concurrency", 2).json
    assert summary["sessions"]["failed"] == 2
    assert summary["sessions"]["judged"] == 3
    assert len(jev.requests) == 2


def test_copies_have_the_same_ids_on_every_path(cli, run):
    # Stored labels refer to these ids. The first is that of release 0.2.
    expected_ids = [
        "4d07275f-3398-5f5d-a367-03aaee7e46ff",
        "dd3ea789-ddb5-5a5a-a01c-1c9d03c9cdb1",
        "d004695e-66a5-5c89-ad61-c3480d95e422",
    ]
    paths = write_jsonl("first.jsonl", [RUDE_CHAT] * 2), write_jsonl("second.jsonl", [RUDE_CHAT])
    sessions = "--sessions", *paths, "./first.jsonl", Path("second.jsonl").resolve()
    cli("run", write_json("p.json", PARAMS), *sessions, "--out", "r.jsonl")
    assert sorted(line["session_id"] for line in read_jsonl("r.jsonl")) == sorted(expected_ids)
    cli("export", *sessions, "--out", "exported.jsonl")
    assert [line["session"]["id"] for line in read_jsonl("exported.jsonl")] == expected_ids
    assert "│ Rude reply" in cli("show", "r.jsonl", expected_ids[2], *sessions).out
    with open_session_index(list(map(Path, paths)), read_metadata=False) as index:
        assert sorted(str(index.read(session_id).session.id) for session_id in index.ids) == sorted(expected_ids)
    for items in [RUDE_CHAT] * 3, [RUDE_CHAT, "first.jsonl"]:
        records = evaluate_sessions(PARAMS, items).to_records()
        assert sorted(record["session_id"] for record in records) == sorted(expected_ids)


def test_findings_of_identical_lines_share_requests_and_colliding_ids_stop(cli, jev):
    chat = {"inputs": "Review it", "outputs": {"findings": [{"claim": "It leaks."}]}}
    run = "run", write_json("p.json", {"findings": "/findings"}), "--json", "--sessions"
    expected_tokens = cli(*run, write_jsonl("s.jsonl", [chat])).json["input_tokens"]
    summary = cli(*run, write_jsonl("s.jsonl", [chat] * 3)).json
    assert summary["sessions"]["judged"] == 3
    assert summary["input_tokens"] == expected_tokens > 0
    for name in "first", "second":
        cli(*run, write_jsonl("s.jsonl", [chat | {"id": 1, "inputs": name}]), "--out", f"{name}.jsonl")
    assert cli("report", "first.jsonl").status == 0
    assert "two different contents" in cli("report", concatenate_files("first.jsonl", "second.jsonl")).err


def test_sessions_and_results_files_are_told_apart(cli, run):
    run(write_log("Rude"))
    result = run("r.jsonl", out="other.jsonl")
    assert result.status == 2
    assert result.err.count("It is a results file") == 1
    for path in "rude.jsonl", write_sessions("s.jsonl", make_sessions(1)):
        assert f"{path} is a sessions file, not a results file" in cli("report", path).err


def test_server_row_is_unjudged_after_nodes_arrive_but_not_after_a_tag_or_annotation(cli, kitaru, run):
    client, selection = kitaru.client, ("--agent", kitaru.name, "--params", write_json("p.json", PARAMS))
    [recorded_id] = kitaru.record_sessions(make_sessions(1))
    agent_id = kitaru.run(client.sessions.get(recorded_id)).agent_id
    fields = {"origin": "imported", "status": "completed", "inputs": "Hi", "outputs": "Hello"}
    imported_id = kitaru.run(client.sessions.create(SessionCreateRequest(agent_id=agent_id, **fields))).id
    judge = "run", "p.json", "--agent", kitaru.name, "--evaluator", kitaru.name, "--json"
    assert cli(*judge).status == 0
    tag = kitaru.run(client.tags.create(TagCreateRequest(name=kitaru.name)))
    for session_id in recorded_id, imported_id:
        link = TagLinkCreateRequest(resource_type="session", resource_id=session_id)
        kitaru.run(client.tags.create_link(tag.id, link))
        kitaru.run(client.annotations.create(ManualAnnotationCreateRequest(session_id=session_id, value="Seen")))
    assert cli("report", *selection, *GATE).status == 0

    node = {"external_id": "1", "node_type": "tool_call", "name": "Rude", "status": "completed", "attributes": {}}
    batch = SessionNodeBatchRequest.model_validate({"nodes": [node | {"inputs": {}, "outputs": "Done."}]})
    kitaru.run(client.sessions.ingest_nodes(imported_id, batch))
    report = cli("report", *selection, *GATE)
    assert report.status == 1
    assert "changed after it was judged. Judge it again with `kitaru-jev run`" in report.out
    assert cli("show", "--agent", kitaru.name, "--outcome", "errors", "--ids").out == f"{imported_id}\n"

    listing = kitaru.run(kitaru.select_sessions(Selection(agent=kitaru.name)))
    replays = [
        SimpleNamespace(
            result_session_id=imported_id, baseline_session_id=recorded_id, evaluators=[SimpleNamespace(params=PARAMS)]
        )
    ]
    experiment = ExperimentRows(
        uuid.uuid4(), replays, {each.id: each for each in listing}, kitaru.list_rows([imported_id])
    )
    assert "Run the experiment again" in experiment.group(RowFilter())[0].cases[0].error

    assert cli(*judge).json["sessions"]["judged"] == 1
    assert cli("show", "--agent", kitaru.name, "--outcome", "failed", "--ids").out == f"{imported_id}\n"


def test_latest_is_not_found_after_that_version_is_deleted(cli, kitaru, run):
    client, name, params = kitaru.client, kitaru.name, write_json("p.json", PARAMS)
    [unversioned_id] = kitaru.record_sessions(make_sessions(1))
    kitaru.record_version(unversioned_id, [make_session("Hi", "Rude")])
    save_cohort = "show", "--agent", name, "--save-cohort", name, "--json"
    judge = "run", params, "--agent", name, "--evaluator", name
    cli(*judge)
    assert cli(*save_cohort).json["cohort"]["version"] == 1
    kitaru.record_version(unversioned_id, make_sessions(1))
    [newest_id] = kitaru.record_version(unversioned_id, make_sessions(1))
    cli(*judge)
    assert cli(*save_cohort, "--outcome", "passed").json["cohort"]["version"] == 2
    gate = "report", "--params", params, "--min-pass-rate", 0.5
    for selection in ("--agent", f"{name}@latest"), ("--agent", name), ("--cohort", name):
        assert cli(*gate, *selection).status == 0

    kitaru.run(client.agent_versions.delete(kitaru.run(client.sessions.get(newest_id)).agent_version_id))
    cohort_filter = kitaru.run(kitaru.build_conditions(Selection(cohort=name)))[0]
    kitaru.run(client.cohort_versions.delete(cohort_filter.value))
    assert "version 3 was deleted. Available versions: [1, 2]" in cli(*gate, "--agent", f"{name}@latest").err
    assert "version 2 was deleted. Available versions: [1]" in cli(*gate, "--cohort", name).err
    assert cli(*gate, "--agent", name).status == 1
    assert cli(*gate, "--agent", f"{name}@2").status == 0
    with pytest.raises(NoSessionsError, match="version 3 was deleted"):
        kitaru.run(SessionPoller(kitaru, Selection(agent=f"{name}@latest")).poll([]))
    assert cli(*save_cohort).json["cohort"]["version"] == 3
