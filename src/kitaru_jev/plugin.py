"""The entry points that Kitaru calls. They also evaluate one session from Python."""

import atexit
import gc
import os
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

from kitaru.api_models.v1.evaluation import EvaluationResult
from kitaru.api_models.v1.task import EvaluationTaskDetails, TaskSpecResponse
from kitaru.client import KitaruAPIClient
from kitaru.task.evaluator import SessionView
from pydantic import BaseModel, ValidationError

from kitaru_jev.concurrency import run_sync
from kitaru_jev.errors import InputError
from kitaru_jev.jev import JevClient, request_scope
from kitaru_jev.jev.client import check_connection
from kitaru_jev.state import normalize_session, to_jsonable
from kitaru_jev.transcript import parse_chat_message
from kitaru_jev.verdicts.rubric import QuestionRubric, Rubric, judge_session
lazy from kitaru_jev.findings.rubric import FindingsRubric
lazy from kitaru_jev.importers.chat_log import parse_chat

__all__ = ["evaluate", "evaluate_findings"]

type SessionInput = SessionView | Mapping[str, Any] | Sequence[Any]
_TASK_VARIABLES = ("KITARU_TASK_ID", "KITARU_API_URL", "KITARU_API_TOKEN", "KITARU_TASK_RESULT_PATH")
_IMPORTED_AT = time.monotonic()


def evaluate(session: SessionInput, /, **params: Any) -> list[EvaluationResult]:
    """Judge one session with one request to jev, and return one row per question.

    `session` is a `SessionView` or its dict, a chat dict with `messages` or with `inputs` and `outputs`, or a list
    of messages.
    """
    example = 'evaluate({"messages": [{"role": "user", "content": "Hi"}, ...]}, questions={...})'
    if "params" in params:
        raise InputError("`evaluate` takes params as keywords. Call it as evaluate(session, **params).")
    return _judge_session(_parse_session(session, example), QuestionRubric(params))


def evaluate_findings(session: SessionInput, /, **params: Any) -> list[EvaluationResult]:
    """Grade the findings in the output of `session`, which is as for `evaluate`, and return one row per metric."""
    example = 'evaluate_findings({"inputs": "Review the app", "outputs": {"findings": [...]}})'
    return _judge_session(_parse_session(session, example), FindingsRubric(params))


def _judge_session(session: SessionView, rubric: Rubric) -> list[EvaluationResult]:
    if task := _get_stock_task():
        check_connection(task.connection)
    with request_scope(task.timeout) if task else nullcontext():
        return run_sync(judge_session(session, rubric, JevClient.from_env(os.environ)))


def _parse_session(session: object, example: str) -> SessionView:
    try:
        view = session if isinstance(session, SessionView) else SessionView.model_validate(_get_view_fields(session))
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}."
        raise InputError(f"`session` is invalid: {problem} A correct call: {example}") from None
    except InputError as error:
        raise InputError(f"`session` is invalid: {error} A correct call: {example}") from None
    return normalize_session(view)


def _get_view_fields(session: object) -> dict[str, Any]:
    if isinstance(session, Mapping | BaseModel) and {"session", "nodes"} <= (fields := dict(session)).keys():
        return {"session": fields["session"], "nodes": fields["nodes"]}
    if isinstance(session, list | tuple):
        chat = {"messages": to_jsonable(session, "session")}
        if not any(map(parse_chat_message, chat["messages"])):
            raise InputError("the list contains no chat message. For a list of sessions, use evaluate_sessions.")
    elif isinstance(session, Mapping):
        chat = to_jsonable(session, "session")
    else:
        raise InputError(f"expected a SessionView, a chat dict or a list of messages, not {type(session).__name__}.")
    fields = parse_chat(chat)
    return {"session": fields["session"], "nodes": fields["nodes"]}


class _StockTask(NamedTuple):
    """`timeout` is the remaining time in seconds."""

    connection: dict[str, str]
    timeout: float


def _get_stock_task() -> _StockTask | None:
    """Return the task for which a stock worker started this process, if any.

    The worker merges the connection's values into its own environment, so only the spec distinguishes the two.
    """
    if not all(name in os.environ for name in _TASK_VARIABLES):
        return None
    spec = _fetch_spec(*(os.environ[name] for name in _TASK_VARIABLES[:3]))
    if not isinstance(spec.details, EvaluationTaskDetails):
        return None
    if spec.details.plugin.entrypoint.startswith("kitaru_jev:"):
        atexit.register(gc.freeze)  # no user code is loaded, and the final collection is a tenth of a task's time
    return _StockTask(spec.env | spec.secret_env, spec.timeout_seconds - (time.monotonic() - _IMPORTED_AT))


@cache
def _fetch_spec(task_id: str, base_url: str, token: str) -> TaskSpecResponse:
    async def request_spec() -> TaskSpecResponse:
        async with KitaruAPIClient(base_url=base_url, api_key=token) as client:
            return await client.tasks.get_spec(uuid.UUID(task_id))

    return run_sync(request_spec())
