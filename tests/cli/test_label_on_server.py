"""`kitaru-jev label --dashboard` on a real Kitaru."""

import io
import shlex
import uuid
from types import SimpleNamespace

import pytest
from kitaru.api_models.v1.account import UserUpdateRequest
from kitaru.api_models.v1.annotation import InvestigationAnswerCreateRequest
from kitaru.api_models.v1.investigation import (
    InvestigationCreateRequest,
    InvestigationUpdateRequest,
)
from kitaru.api_models.v1.session import SessionCreateRequest
from kitaru.api_models.v1.session_node import SessionNodeBatchRequest
from playwright.sync_api import expect, sync_playwright
from support import NOUL, PARAMS, make_sessions, read_jsonl, write_json, write_jsonl

from kitaru_jev.labels.splits import get_sampling_key
from kitaru_jev.testing import make_session

UNBLINDED_QUEUE = "--dashboard", "--allow-verdicts"


@pytest.fixture
def sampling_order(cli, kitaru, jev):
    """The ids of eight recorded sessions, each with a failing row."""
    jev.answers = {"polite": 0.1}
    ids = kitaru.record_sessions(make_sessions(8))
    assert cli("run", write_json("p.json", PARAMS), "--agent", kitaru.name, "--evaluator", kitaru.name).status == 0
    return sorted(map(str, ids), key=get_sampling_key)


def answer_investigation(kitaru, result, answers):
    """Answer the first sessions of the investigation whose URL is in `result`, and return all of its sessions."""

    async def submit_answers():
        investigation_id = uuid.UUID(result.out.split("/")[-2])
        entries = [entry async for entry in kitaru.client.investigations.iter_sessions(investigation_id)]
        for entry, answer in zip(entries, answers, strict=False):
            request = InvestigationAnswerCreateRequest(
                investigation_session_id=entry.id, question_key="polite", value=answer
            )
            await kitaru.client.annotations.create(request)
        return entries

    return kitaru.run(submit_answers())


def update_investigation(kitaru, result, **fields):
    investigation_id = uuid.UUID(result.out.split("/")[-2])
    kitaru.run(kitaru.client.investigations.update(investigation_id, InvestigationUpdateRequest(**fields)))


def create_imported_session(kitaru, agent_id):
    fields = {"origin": "imported", "status": "completed", "inputs": "Hi", "outputs": "Hello"}
    return kitaru.run(kitaru.client.sessions.create(SessionCreateRequest(agent_id=agent_id, **fields))).id


def write_node(kitaru, session_id, external_id="1"):
    node = {"external_id": external_id, "node_type": "tool_call", "name": "late", "status": "completed"}
    nodes = [node | {"attributes": {}, "inputs": {}, "outputs": "Done."}]
    kitaru.run(
        kitaru.client.sessions.ingest_nodes(session_id, SessionNodeBatchRequest.model_validate({"nodes": nodes}))
    )


def get_report(cli, kitaru, *options):
    return cli("report", "--agent", kitaru.name, *options, "--json").json["questions"]["polite"]


def test_true_failure_rate_uses_only_answers_from_a_random_sample(cli, kitaru, sampling_order, monkeypatch):
    answer_investigation(kitaru, cli("show", "--agent", kitaru.name, "--dashboard"), ["no"] * 8)
    answer_investigation(kitaru, cli("label", "p.json", *sampling_order[:3], *UNBLINDED_QUEUE), ["no"] * 3)
    unblinded = cli("label", "p.json", "--agent", kitaru.name, *UNBLINDED_QUEUE, "--sample", 2)
    answer_investigation(kitaru, unblinded, ["no"] * 2)
    report = get_report(cli, kitaru)
    assert (report["correct_failures"], len(report["labels_selected_by_verdict"])) == (0, 8)
    assert report["true_failure_rate"] is None

    command = "label", "p.json", "--agent", kitaru.name, "--dashboard", "--count-unblinded", "--sample", 5
    entries = answer_investigation(kitaru, cli(*command), ["No, it is curt", "No idea", "no"])
    assert [str(entry.session_id) for entry in entries] == sampling_order[:5]
    assert [(entry.verdict, entry.questions[0].highlights) for entry in entries] == [(None, [])] * 5
    true_rate = get_report(cli, kitaru)["true_failure_rate"]
    assert (true_rate["labelled"], true_rate["uncertain"]) == (3, 1)
    assert [str(entry.session_id) for entry in answer_investigation(kitaru, cli(*command), [])] == sampling_order[3:5]
    assert len(answer_investigation(kitaru, cli(*command, "--labeller", "Second"), ["Yes, it says thanks"])) == 5
    report = get_report(cli, kitaru)
    assert report["agreement"]["total"] == 1
    assert report["true_failure_rate"]["uncertain"] == 2

    monkeypatch.setattr("sys.stdin", io.StringIO("nn"))
    output = cli("label", "p.json", "--agent", kitaru.name, "--labels", "labels.csv", "--conflicts").out
    assert "Yes, it says thanks (second, in Kitaru)" in output
    assert "No idea" in output
    report = get_report(cli, kitaru, "--labels", "labels.csv")
    assert report["correct_failures"] == 3
    assert report["true_failure_rate"]["uncertain"] == 0


def test_dashboard_queue_is_refused_only_for_sessions_with_stored_verdicts(cli, kitaru, sampling_order):
    result = cli("label", "p.json", "--agent", kitaru.name, "--dashboard")
    assert result.status == 2
    assert "--allow-verdicts" in result.err
    [session_id] = kitaru.record_sessions([make_session("Hi", "Hello")], f"{kitaru.name}-unjudged")
    assert cli("label", "p.json", session_id, "--dashboard").status == 0


def test_answer_given_after_its_session_was_judged_enters_no_rate(cli, kitaru, jev):
    jev.answers = {"polite": 0.1}
    kitaru.record_sessions(make_sessions(2))
    command = "label", write_json("p.json", PARAMS), "--agent", kitaru.name, "--dashboard"
    answer_investigation(kitaru, cli(*command), ["no"])
    second_queue = cli(*command)
    assert cli("run", "p.json", "--agent", kitaru.name, "--evaluator", kitaru.name).status == 0
    [entry] = answer_investigation(kitaru, second_queue, ["no"])
    report = get_report(cli, kitaru)
    assert report["correct_failures"] == 1
    assert report["labels_answered_after_judging"] == [str(entry.session_id)]
    assert report["labels_selected_by_verdict"] == []
    output = " ".join(cli("report", "--agent", kitaru.name).out.split())
    assert "Labels answered after the session was judged, in no rate: 1." in output
    assert "selected by verdict" not in output
    assert second_queue.out.split("/")[-2] in output

    update_investigation(kitaru, second_queue, name="kitaru-jev-random-unblinded-1")
    assert get_report(cli, kitaru)["true_failure_rate"]["labelled"] == 2


def test_queue_keeps_its_selection_and_labeller_unless_renamed_to_a_known_prefix(cli, kitaru, sampling_order):
    command = "label", "p.json", "--agent", kitaru.name, "--dashboard", "--count-unblinded", "--sample", 2
    random_queue = cli(*command, "--labeller", "a; b")
    picked_queue = cli("label", "p.json", sampling_order[-1], *UNBLINDED_QUEUE)
    for queue in random_queue, picked_queue:
        answer_investigation(kitaru, queue, ["no"] * 2)
        update_investigation(kitaru, queue, name=f"review-{uuid.uuid4()}", description="Please finish by Friday")
    report = get_report(cli, kitaru)
    assert report["true_failure_rate"]["labelled"] == 2
    assert report["labels_selected_by_verdict"] == sampling_order[-1:]
    assert "All of these sessions are answered" in cli(*command, "--labeller", "a; b").out

    update_investigation(kitaru, picked_queue, name="kitaru-jev-independent-1")
    assert get_report(cli, kitaru)["correct_failures"] == 3


def test_queue_of_release_0_2_counts_by_its_name_and_description(cli, kitaru, sampling_order):
    request = InvestigationCreateRequest(
        agent_id=kitaru.run(kitaru.client.sessions.get(uuid.UUID(sampling_order[0]))).agent_id,
        name="kitaru-jev-random-20260101-000000",
        description="Go in order. Labeller: first",
        sessions=[{"session_id": sampling_order[0], "questions": [{"key": "polite", "question": "Polite?"}]}],
    )
    investigation = kitaru.run(kitaru.client.investigations.create(request))
    answer_investigation(kitaru, SimpleNamespace(out=f"/{investigation.id}/review"), ["no"])
    assert get_report(cli, kitaru)["true_failure_rate"]["labelled"] == 1
    command = "label", "p.json", "--agent", kitaru.name, "--dashboard", "--sample", 1, "--labeller", "first"
    assert "All of these sessions are answered" in cli(*command).out


def test_answer_counts_for_the_content_that_its_labeller_saw(cli, kitaru, jev):
    jev.answers = {"polite": 0.1}
    [recorded_id] = kitaru.record_sessions(make_sessions(1))
    agent_id = kitaru.run(kitaru.client.sessions.get(recorded_id)).agent_id
    rewritten_id, changed_before_id, changed_after_id = (create_imported_session(kitaru, agent_id) for _ in range(3))
    write_node(kitaru, rewritten_id)
    queue = cli("label", write_json("p.json", PARAMS), "--agent", kitaru.name, "--dashboard")
    write_node(kitaru, changed_before_id)
    answer_investigation(kitaru, queue, ["no"] * 4)
    write_node(kitaru, rewritten_id)
    write_node(kitaru, changed_after_id)
    assert cli("run", "p.json", "--agent", kitaru.name, "--evaluator", kitaru.name, "--out", "r.jsonl").status == 0
    for source in ("--agent", kitaru.name), ("r.jsonl", "--kitaru-labels"):
        report = cli("report", *source, "--json").json["questions"]["polite"]
        # The sample ends at the changed session, whose position depends on the ids that the server assigned.
        assert report["correct_failures"] + len(report["labels_of_incomplete_sample"]) == 3
        assert report["labels_of_other_content"] == [str(changed_after_id)]


def test_results_file_of_a_server_run_suggests_kitaru_labels(cli, kitaru, sampling_order):
    assert cli("run", "p.json", "--agent", kitaru.name, "--evaluator", kitaru.name, "--out", "r.jsonl").status == 0
    assert "--kitaru-labels" in cli("report", "r.jsonl").out
    assert "--kitaru-labels" in cli("report", "r.jsonl", "--max-false-pass", 0.1, "--min-coverage", 0.5).err
    assert "--kitaru-labels" in cli("calibrate", "r.jsonl", "--max-false-pass", 0.1, "--max-false-fail", 0.1).err
    cli("export", "--agent", kitaru.name, "--out", "s.jsonl")
    cli("run", "p.json", "--sessions", "s.jsonl", "--out", "local.jsonl")
    for source in ["local.jsonl"], ["r.jsonl", "--kitaru-labels"], ["--agent", kitaru.name]:
        result = cli("report", *source)
        assert result.status == 0
        assert "--kitaru-labels" not in result.out


def test_answers_to_another_wording_stop_a_report_until_they_are_confirmed(cli, kitaru, jev, sampling_order):
    command = "label", "p.json", "--agent", kitaru.name, "--dashboard", "--count-unblinded", "--labeller", "first"
    queue = cli(*command)
    answer_investigation(kitaru, queue, ["No, it is curt", "fail"])
    assert get_report(cli, kitaru)["correct_failures"] == 2
    flipped = NOUL | {"instructions": "Is `final_answer` rude?", "pass_when": "no"}
    jev.answers = {"polite": 0.9}
    write_json("p.json", PARAMS | {"questions": {"polite": flipped}})
    assert cli("run", "p.json", "--agent", kitaru.name, "--evaluator", kitaru.name).status == 0
    for _ in range(2):  # the second edit of the description removes the confirmation
        update_investigation(kitaru, queue, description="Please finish by Friday")
        result = cli("report", "--agent", kitaru.name, "--params", "p.json")
        assert result.status == 2
        assert NOUL["instructions"] in result.err
        assert "For kitaru-jev" not in result.err
        assert "confirmed 2 labels" in cli(*shlex.split(result.err.splitlines()[-1])[1:]).out
        assert get_report(cli, kitaru, "--params", "p.json")["correct_failures"] == 2
    assert len(answer_investigation(kitaru, cli(*command), [])) == 6


def test_labels_count_for_an_export_and_until_the_session_gets_more_nodes(cli, kitaru, jev, monkeypatch):
    jev.answers, selection = {"polite": 0.1}, ("--agent", kitaru.name)
    [recorded_id] = kitaru.record_sessions([make_session("Hi", "password=t9Xk2mQv")])
    agent_id = kitaru.run(kitaru.client.sessions.get(recorded_id)).agent_id
    changed_id = create_imported_session(kitaru, agent_id)
    answer_investigation(kitaru, cli("label", write_json("p.json", PARAMS), *selection, "--dashboard"), ["no"] * 2)
    monkeypatch.setattr("sys.stdin", io.StringIO("nn"))
    label_command = "label", "p.json", *selection, "--labels", "labels.csv", "--no-split"
    assert "Saved 2 labels" in cli(*label_command).out
    cli("export", *selection, "--out", "s.jsonl")
    cli("run", "p.json", "--sessions", "s.jsonl", "--out", "r.jsonl")
    assert (
        cli("report", "r.jsonl", "--labels", "labels.csv", "--json").json["questions"]["polite"]["correct_failures"]
        == 2
    )

    write_node(kitaru, changed_id)
    assert cli("run", "p.json", *selection, "--evaluator", kitaru.name).status == 0
    for options in (), ("--labels", "labels.csv", "--no-kitaru-labels"):
        report = get_report(cli, kitaru, *options)
        assert report["labels_of_other_content"] == [str(changed_id)]
        # The sampling order of the two ids decides whether the sample ends before the unchanged session.
        assert report["correct_failures"] + len(report["labels_of_incomplete_sample"]) == 1
    monkeypatch.setattr("sys.stdin", io.StringIO("nn"))
    assert "Saved 1 label " in cli(*label_command).out

    run_command = "run", "p.json", *selection, "--evaluator", kitaru.name, "--out", "server.jsonl"
    cli(*run_command)
    write_jsonl(
        "server.jsonl",
        [
            row | {"package_version": "0.2.0", "session": row["session"] | {"digest": None}}
            for row in read_jsonl("server.jsonl")
        ],
    )
    assert "no content digest for 2" in cli("report", "server.jsonl", "--labels", "labels.csv").out
    cli(*run_command)
    assert "no content digest" not in cli("report", "server.jsonl", "--labels", "labels.csv").out


def test_answer_entered_in_the_dashboard_counts_as_a_label(cli, kitaru, chromium_path, sampling_order):
    account = kitaru.run(kitaru.client.accounts.get_current())
    kitaru.run(kitaru.client.users.update(account.id, UserUpdateRequest(metadata={"finished_onboarding_survey": True})))
    result = cli("label", "p.json", "--agent", kitaru.name, "--dashboard", "--count-unblinded")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium_path) as browser:
        page = browser.new_page()
        page.route(lambda url: not url.startswith(kitaru.throwaway.url), lambda route: route.abort())
        page.goto(result.out.split()[-1])
        expect(page.get_by_text("Answer yes, no or uncertain.")).to_be_visible(timeout=30_000)
        with page.expect_response(lambda response: response.request.method == "POST" and "annot" in response.url):
            page.get_by_placeholder("Your answer").fill("No, it only gives a number")
            page.get_by_placeholder("Your answer").blur()
        # An investigation cannot hide stored verdicts, so the command warns about them.
        expect(page.get_by_text("VERDICTS", exact=True)).to_be_visible()
        assert "stored verdicts, which 8 of these sessions have" in result.err
    report = get_report(cli, kitaru)
    assert report["correct_failures"] == 1
    assert report["true_failure_rate"]["labelled"] == 1
