"""`kitaru-jev show` with cohorts and the dashboard of a real Kitaru."""

import sys
import uuid
from pathlib import Path

import pytest
from kitaru.api_models.v1.account import UserUpdateRequest
from kitaru.api_models.v1.agent_version import AgentVersionCreateRequest, RunSpec
from kitaru.api_models.v1.annotation import ManualAnnotationCreateRequest
from kitaru.api_models.v1.cohort import CohortCreateRequest
from kitaru.api_models.v1.experiment import ExperimentCreateRequest
from kitaru.api_models.v1.plugin import EvaluatorConfig
from playwright.sync_api import expect, sync_playwright
from support import (
    NOUL,
    PARAMS,
    ROOT,
    make_assistant_message,
    make_sessions,
    make_user_message,
    write_json,
    write_sessions,
)

from kitaru_jev.state.locations import get_recorded_value
from kitaru_jev.storage.sessions.readers import fetch_sessions, read_session_files
from kitaru_jev.testing import make_session

FAKE_TOKEN = "ghp_" + "t9Xk2mQv7Lp0" * 3
AGENT_SCRIPT = """
import os, uuid
from kitaru_pydantic_ai import KitaruAgent
from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel

KitaruAgent(Agent(TestModel(custom_output_text="Replayed")), agent_id=uuid.UUID(os.environ["AGENT"])).run_sync("Hi")
"""


@pytest.fixture
def record_and_evaluate(cli, kitaru, jev):
    def store_rows(sessions, params):
        ids = kitaru.record_sessions(sessions)
        result = cli("run", write_json("p.json", params), "--agent", kitaru.name, "--evaluator", kitaru.name)
        assert result.status == 0, result.out + result.err
        return ids

    return store_rows


def test_saved_cohort_is_versioned_and_can_be_replayed(cli, kitaru, jev, record_and_evaluate, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    jev.answers = {"polite": lambda state: {"Answer 0": 0.1, "Answer 1": 0.5}.get(state["final_answer"], 0.9)}
    failed_id, held_id, _ = map(str, record_and_evaluate(make_sessions(3), PARAMS))
    client, run, name = kitaru.client, kitaru.run, kitaru.name
    show = "show", "--agent", name
    assert f"{kitaru.throwaway.url}/sessions/{failed_id}" in cli(*show).out
    assert "│ Answer 1" in cli("show", held_id).out
    replay_command = cli(*show, "--save-cohort", name).out.splitlines()[-1]
    assert cli(*show, "--save-cohort", name, "--json").json["cohort"]["version"] == 1
    assert cli(*show, "--outcome", "held", "--save-cohort", name, "--json").json["cohort"]["version"] == 2
    for cohort, expected_id in (f"{name}@1", failed_id), (f"{name}@2", held_id):
        assert cli("show", "--cohort", cohort, "--outcome=failed", "--outcome=held", "--ids").out == f"{expected_id}\n"

    agent_id = run(client.sessions.get(failed_id)).agent_id
    other_cohort = run(client.cohorts.create(CohortCreateRequest(name=f"{name}-other", agent_id=agent_id)))
    assert cli(*show, "--save-cohort", other_cohort.name).status == 2
    assert run(client.cohorts.get(other_cohort.id)).latest_version == 0
    assert cli(*show, "--save-cohort", "a b").status == 2

    Path("agent.py").write_text(AGENT_SCRIPT)
    spec = RunSpec(command=f"{sys.executable} agent.py", working_dir=str(Path.cwd()), env={"AGENT": str(agent_id)})
    version = run(client.agents.create_version(agent_id, AgentVersionCreateRequest(run_spec=spec))).version
    evaluators = [EvaluatorConfig(evaluator=name, params=PARAMS)]
    run(client.experiments.create(ExperimentCreateRequest(name=name, agent_id=agent_id, evaluators=evaluators)))
    kitaru.start_stock_worker("--claim", "agent")
    kitaru.start_resident_worker(env=jev.env)
    replay_command = replay_command.replace("EXPERIMENT", name).replace("AGENT@VERSION", f"{name}@{version}")
    kitaru.run_command(*replay_command.split()[1:], "--wait")
    [replay] = run(kitaru.list_replays("baseline_session_id", [failed_id]))
    assert "│ Replayed" in cli("show", replay.result_session_id).out


def test_sessions_missing_from_the_server_are_rejected(cli, kitaru, jev):
    jev.answers = {"polite": 0.1}
    sessions = write_sessions("s.jsonl", make_sessions(2))
    cli("run", write_json("p.json", PARAMS), "--sessions", sessions, "--out", "r.jsonl")
    for options in (["--dashboard"], ["--save-cohort", kitaru.name]):
        assert "lacks 2 of the 2 sessions" in cli("show", "r.jsonl", *options).err


def test_highlights_resolve_to_the_quoted_location_for_every_recorder(cli, kitaru, jev, record_and_evaluate):
    def choose_last_location(state, name, question):
        return list(question["criteria"])[-2] if ":where:" in name else 0.1

    async def list_entries(investigation_id):
        return [entry async for entry in kitaru.client.investigations.iter_sessions(uuid.UUID(investigation_id))]

    jev.answers = choose_last_location
    questions = {field: NOUL | {"locate": field} for field in ("final_answer", "tool_calls", "conversation")}
    recordings = list(read_session_files(sorted((ROOT / "tests/recordings").glob("*-*.json"))))
    ids = record_and_evaluate(recordings, {"state": "conversation", "questions": questions})
    output = cli("show", "--agent", kitaru.name, "--limit", len(ids)).out
    [investigation] = cli("show", "--agent", kitaru.name, "--dashboard", "--json").json["investigations"]
    assert investigation["sessions"] == len(ids)
    highlights = [
        (entry.session_id, question.key, highlight)
        for entry in kitaru.run(list_entries(investigation["id"]))
        for question in entry.questions
        for highlight in question.highlights
    ]
    assert len(highlights) == output.count("\n  ^ ") == output.count("  where: ") > 2.8 * len(ids)

    views, span_count = {view.session.id: view for view in fetch_sessions(kitaru, ids)}, 0
    for session_id, question, highlight in highlights:
        selector = highlight.selector
        value = get_recorded_value(selector.node_id, selector.path or "", views[session_id])
        assert value
        if selector.span:
            assert f'"{value[selector.span.start : selector.span.end]}"' in highlight.description
            span_count += 1
        elif question == "tool_calls":
            # Some recorders omit the tool's name from its node, which the refund's error then identifies.
            tool = highlight.description.split('"')[1].partition("(")[0]
            assert tool in str(value) or (tool == "issue_refund" and "declined" in value["error"])
    assert span_count > len(ids) / 2


def test_dashboard_pins_each_question_to_its_location(cli, kitaru, jev, chromium_path, record_and_evaluate):
    sentence = f"It arrives 🎁 with {FAKE_TOKEN} in 3 days."
    call = {"tool_name": "refund", "inputs": {"order": 7}, "error": "Declined"}
    text_session = make_session("Hi", f"Done 😀😀😀. {sentence} Bye.", [call])
    messages = [make_user_message("Hi"), make_assistant_message("Sure. Go away.")]
    nested_session = make_session({"messages": messages[:1]}, {"messages": messages})
    jev.answers = {
        "reply": lambda state: 0.01 if state["tool_calls"] else 0.1,
        "act": lambda state: 0.01 if state["tool_calls"] else 0.9,
        "reply:where:1": "sentence_2",
        "act:where:1": "call_1",
    }
    questions = {"act": NOUL | {"locate": "tool_calls"}, "reply": NOUL | {"locate": "final_answer"}}
    ids = record_and_evaluate([text_session, nested_session], {"questions": questions})
    account = kitaru.run(kitaru.client.accounts.get_current())
    kitaru.run(kitaru.client.users.update(account.id, UserUpdateRequest(metadata={"finished_onboarding_survey": True})))
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium_path) as browser:
        page = browser.new_page()
        page.route(lambda url: not url.startswith(kitaru.throwaway.url), lambda route: route.abort())
        page.goto(cli("show", "--agent", kitaru.name, "--dashboard").out.split()[-1])
        pinned = page.locator("[data-annot-pending]")
        expect(pinned.first).to_contain_text("refund", timeout=30_000)
        page.get_by_role("button", name="Skip").click()
        expect(page.get_by_text('"It arrives 🎁 with [masked')).to_be_visible(timeout=30_000)
        expect(pinned.first).to_have_attribute("data-annot-path", "/outputs")
        with page.expect_response(lambda response: response.request.method == "POST" and "annot" in response.url):
            page.get_by_placeholder("Your answer").fill("no")
            page.get_by_placeholder("Your answer").blur()
        page.get_by_role("button", name="Skip").click()
        expect(pinned.first).to_have_attribute("data-annot-path", "/outputs/messages/1", timeout=30_000)
        counts = cli("report", "--agent", kitaru.name, "--json").json["questions"]["reply"]
        assert (len(counts["labels_selected_by_verdict"]), counts["selected_disagreements"]) == (1, [])

        # The dashboard renders a span only for a manual annotation, so one is created with the highlight's selector.
        answer, *_ = kitaru.run(kitaru.list_annotations(ids))  # the dashboard may save one answer twice
        request = ManualAnnotationCreateRequest(session_id=ids[0], selector=answer.selector, value="Here")
        kitaru.run(kitaru.client.annotations.create(request))
        page.goto(cli("show", ids[0], "--json").json["sessions"][0]["url"])
        expect(page.locator("mark")).to_have_text(sentence, timeout=30_000)
