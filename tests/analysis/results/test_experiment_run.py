"""Gates on an experiment run of a real Kitaru."""

from pathlib import Path

from kitaru.api_models.v1.experiment_run import ExperimentRunCreateRequest
from support import PARAMS, make_sessions, wait_until, write_json

# If a file named `crash` exists, the agent deletes it and exits before its replay has a session.
AGENT = """
import os, uuid
try:
    os.remove("crash")
    raise SystemExit(1)
except FileNotFoundError:
    pass
from kitaru_pydantic_ai import KitaruAgent
from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel

KitaruAgent(Agent(TestModel(custom_output_text="Replayed")), agent_id=uuid.UUID(os.environ["AGENT"])).run_sync("Hi")
"""
STALE_RECORD = {
    "model": "jev-1.13.0", "wording": "0" * 12, "state_options": "0" * 12, "thresholds": {},
    "max_false_pass": 0.1, "max_false_fail": 0.1, "labelled_fail": 29, "labelled_pass": 29,
}  # fmt: skip


def test_experiment_run_is_gated_on_its_rows_and_counts_crashed_replays(cli, kitaru, jev):
    ids, client, run = kitaru.record_sessions(make_sessions(1)), kitaru.client, kitaru.run
    experiment, version, cohort_version = kitaru.create_experiment(ids, AGENT)
    kitaru.start_stock_worker("--claim", "agent")
    kitaru.start_resident_worker(env=jev.env)

    def judge_baseline(p_yes):
        jev.answers = {"polite": lambda state: 0.05 if state["final_answer"] == "Replayed" else p_yes}
        kitaru.wait_for_job(kitaru.submit_job(ids))

    def start_run(mode="if_missing"):
        request = ExperimentRunCreateRequest(
            cohort_version_id=cohort_version.id, agent_version_id=version.id, baseline_evaluation_mode=mode
        )
        experiment_run = run(client.experiments.start_run(experiment.id, request))
        wait_until(lambda: run(client.experiment_runs.get(experiment_run.id)).ended_at)
        return "--experiment-run", experiment_run.id, "--model", "stand-in", "--json"

    judge_baseline(0.95)
    reused_run = start_run()
    assert len(kitaru.list_rows(ids)) == 1
    judge_baseline(0.05)
    result = cli("compare", *reused_run, "--max-broken", 0)
    assert result.status == 1
    assert result.json["questions"]["polite"]["broken"] == 1
    assert cli("compare", *reused_run, "--max-broken", 1).status == 0
    assert [cli("report", *reused_run, "--min-pass-rate", rate).status for rate in (0, 1)] == [0, 1]
    stale_params = write_json("stale.json", PARAMS | {"calibration": {"polite": STALE_RECORD}})
    for command, *gate in ("compare", "--max-broken", 1), ("report", "--min-pass-rate", 0):
        assert "Gate calibration failed" in cli(command, *reused_run, *gate, "--params", stale_params).err

    judge_baseline(0.5)
    Path("crash").touch()
    crashed_run = start_run()
    result = cli("compare", *crashed_run, "--max-broken", 0)
    assert result.json["questions"]["polite"]["left_out"] == {"held -> absent": 1}
    assert (result.json["gates"][0]["gate"], result.json["gates"][0]["passed"]) == ("max-broken", False)
    assert cli("report", *crashed_run).json["questions"]["polite"]["sessions"]["errors"] == [f"replay of {ids[0]}"]

    Path("crash").touch()
    assert "did not judge its baselines" in cli("compare", *start_run("none")).err
