"""The demo's steps: record sessions, register the evaluator, run a stock worker, and fetch the rows."""

import asyncio
import os
from collections.abc import Mapping
from unittest import mock

from kitaru.api_models.v1.account import UserUpdateRequest
from kitaru.api_models.v1.evaluation import EvaluationBatchCreateRequest
from kitaru.api_models.v1.plugin import EvaluatorConfig

from kitaru_jev.runs.registration import register_evaluator
from kitaru_jev.storage.files.results import Row
from kitaru_jev.storage.server.client import KitaruServer
from kitaru_jev.testing import returns_desk
from kitaru_jev.testing.sessions import record_sessions
from kitaru_jev.testing.throwaway import ThrowawayKitaru
from kitaru_jev.verdicts.rubric import QuestionRubric


def judge_returns_desk(
    kitaru: ThrowawayKitaru, typesafe_env: Mapping[str, str]
) -> tuple[list[tuple[str, Row]], list[str]]:
    """Return the stored rows as (session name, row) pairs, and the distinct errors of failed tasks."""
    # The API key stays in the worker's environment, because this server has no authentication.
    options = "--claim", "evaluator", "--selector", "kitaru/requires-credentials=typesafe"
    sessions = returns_desk.build_sessions()

    async def run_job(server: KitaruServer) -> tuple[list[tuple[str, Row]], list[str]]:
        client = server.client
        # Without this flag, the dashboard opens on an onboarding survey.
        account = await client.accounts.get_current()
        await client.users.update(account.id, UserUpdateRequest(metadata={"finished_onboarding_survey": True}))
        ids = await record_sessions(client, "returns-desk", sessions)
        names = {session_id: str(view.session.name) for session_id, view in zip(ids, sessions, strict=True)}
        evaluator = await register_evaluator(client, QuestionRubric.default_name, QuestionRubric.entrypoint)
        config = EvaluatorConfig(evaluator=evaluator.name, params=returns_desk.PARAMS)
        job = await client.evaluations.create(EvaluationBatchCreateRequest(input_session_ids=ids, evaluators=[config]))
        # `--job-id` keeps the worker from storing the stand-in's verdicts for the tasks of other jobs.
        worker = kitaru.start_worker(*options, "--job-id", str(job.id), env=typesafe_env)
        while (await client.jobs.get(job.id)).ended_at is None:
            if worker.poll():
                raise RuntimeError(f"The worker exited with status {worker.returncode}. Log:\n{kitaru.log[-2000:]}")
            await asyncio.sleep(0.2)
        rows = sorted(await server.list_evaluations(ids), key=lambda row: (ids.index(row.session_id), row.name))
        errors = {task.error: None async for task in client.jobs.iter_tasks(job.id) if task.error}
        return [(names[row.session_id], Row.from_evaluation(row)) for row in rows], list(errors)

    # Kitaru's client reads its URL, credentials and analytics setting only from environment variables.
    with mock.patch.dict(os.environ, kitaru.environment(), clear=True), KitaruServer() as server:
        return server.run(run_job(server))
