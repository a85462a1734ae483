"""Conversion of Python, NumPy and pandas objects to JSON data."""

import asyncio
import enum
import json
import math
import uuid
from collections import deque
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import PurePosixPath
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel, SecretStr
from support import PARAMS, read_jsonl, write_json, write_jsonl

from kitaru_jev import InputError, evaluate
from kitaru_jev.openevals import create_findings_evaluator, create_jev_evaluator
from kitaru_jev.state import to_jsonable
from kitaru_jev.testing import StubJudge, make_session


@dataclass(slots=True)
class ItemDataclass:
    item: Any


class ItemModel(BaseModel):
    item: Any


class ItemTuple(NamedTuple):
    item: Any


class Colour(enum.Enum):
    RED = "red"


class Handle:
    pass


CONVERSIONS = [
    (np.bool_(False), False),
    (np.int64(3), 3),
    (np.float32(0.5), 0.5),
    (np.longdouble(1.5), 1.5),
    (np.str_("text"), "text"),
    (np.arange(2000), list(range(2000))),
    (np.array([[1, np.nan]]), [[1.0, None]]),
    (np.ma.array([1, 2], mask=[False, True]), [1, None]),
    (np.array(["2026-03-01T09:30"], "datetime64[ns]"), ["2026-03-01T09:30:00"]),
    (np.array([(1, "a")], [("n", int), ("s", "U1")]), [{"n": 1, "s": "a"}]),
    (pd.DataFrame({"n": range(100), "x": 0.5}), [{"n": n, "x": 0.5} for n in range(100)]),
    (pd.DataFrame({"paid": [True, pd.NA]}, ["A", "B"]), [{"index": "A", "paid": True}, {"index": "B", "paid": None}]),
    (pd.DataFrame({"at": pd.to_datetime(["2026-03-01", None])}), [{"at": "2026-03-01T00:00:00"}, {"at": None}]),
    (pd.Series([1, None], dtype="Int64"), [1, None]),
    (pd.Series({200: 7, 404: 1}), {"200": 7, "404": 1}),
    (pd.Series([1, 2], ["a", "a"], name="n"), [{"index": "a", "n": 1}, {"index": "a", "n": 2}]),
    (pd.Series(["a", "b", "a"], dtype="category").unique(), ["a", "b"]),
    (pd.Period("2026-03"), "2026-03"),
    ({"pear", "apple", "fig"}, ["apple", "fig", "pear"]),
    (deque([range(2)]), [[0, 1]]),
    (SimpleNamespace(a=1), {"a": 1}),
    (date(2026, 3, 1), "2026-03-01"),
    (datetime(2026, 3, 1, tzinfo=UTC), "2026-03-01T00:00:00Z"),
    ("café".encode(), "café"),
    (b"\xff\x00", "/wA="),
    (PurePosixPath("/a/b"), "/a/b"),
    (Colour.RED, "red"),
    ({Colour.RED: 1, (1, "a"): 2}, {"red": 1, '[1, "a"]': 2}),
    (Decimal("1.10"), "1.10"),
    (uuid.UUID(int=1), str(uuid.UUID(int=1))),
    (SecretStr("hunter2"), "**********"),
]
MISSING_VALUES = [math.nan, np.float32("nan"), np.datetime64("NaT", "ns"), pd.NaT, pd.NA, Decimal("NaN"), np.ma.masked]


@pytest.mark.parametrize(("value", "expected"), CONVERSIONS + [(value, None) for value in MISSING_VALUES])
def test_supported_types_are_converted_inside_any_container(value, expected):
    for container_type in (dict, ItemDataclass, ItemModel, ItemTuple):
        assert json.dumps(to_jsonable(container_type(item=value))) == json.dumps({"item": expected})


@pytest.mark.parametrize("missing", MISSING_VALUES)
def test_nan_and_na_outputs_count_as_a_missing_answer(missing):
    [result] = create_jev_evaluator(StubJudge({"polite": 0.99}), PARAMS)(inputs="Hi", outputs=missing)
    assert result["score"] is None
    assert "final_answer is missing" in result["comment"]


def test_nan_output_in_a_session_or_sessions_file_is_held(cli, jev):
    jev.answers, session = {"polite": 0.99}, make_session("Hi", math.nan)
    line = json.loads(session.model_dump_json())
    line["session"]["outputs"] = math.nan
    cli("run", write_json("p.json", PARAMS), "--sessions", write_jsonl("s.jsonl", [line]), "--out", "r.jsonl")
    assert read_jsonl("r.jsonl")[0]["passed"] is None
    assert evaluate(session, **PARAMS)[0].passed is None


def test_unsupported_value_is_rejected_with_its_type_and_path_before_any_request():
    judge, coroutine, circular = StubJudge(), asyncio.sleep(0), []
    circular.append(circular)
    for outputs, message in (
        ((word for word in "ab"), "outputs is of type generator"),
        (
            {"reply": coroutine},
            "outputs['reply'] is of type coroutine, which cannot be converted to JSON. Is an `await`",
        ),
        ([0, ItemDataclass(Handle())], "outputs[1]['item'] is of type Handle"),
        (ItemModel(item=[Handle()]), "outputs['item'][0] is of type Handle"),
        (pd.DataFrame({"a": [Handle()]}), "outputs[0]['a'] is of type Handle"),
        (TimeoutError("slow"), "outputs is of type TimeoutError"),
        (ItemDataclass, "outputs is of type type"),
        ({"a": {1: "x", "1": "y"}}, "outputs['a'] has the duplicate key '1'"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "outputs has the duplicate key 'a'"),
        (circular, "outputs is nested too deeply or has a circular reference"),
    ):
        with pytest.raises(InputError) as raised:
            create_jev_evaluator(judge, PARAMS)(outputs=outputs)
        assert str(raised.value).startswith(message)
    coroutine.close()
    assert judge.calls == []


def test_unsent_inputs_may_have_unsupported_types():
    judge, finding = StubJudge(), {"claim": "Slow", "evidence_ids": ["E1"]}
    evaluator = create_findings_evaluator(judge)
    evaluator(inputs={"database": Handle(), "evidence": {"E1": np.array([9])}}, outputs=pd.DataFrame([finding]))
    assert judge.calls[0][0]["evidence"] == [{"id": "E1", "content": [9]}]
    with pytest.raises(InputError, match=r"inputs\['evidence'\]\['E1'\] is of type Handle"):
        evaluator(inputs={"evidence": {"E1": Handle()}}, outputs=[finding])


def test_session_built_from_python_objects_is_converted_and_masked(jev):
    call = {"tool_name": "read", "inputs": ({"password": "correct-horse-7"},), "outputs": pd.DataFrame({"n": [1]})}
    evaluate(make_session("Hi", np.bool_(False), [call]), **PARAMS)
    state = jev.requests[0].json["state"]
    assert state["final_answer"] is False
    assert state["tool_calls"][0]["result"] == [{"n": 1}]
    assert b"correct-horse" not in jev.requests[0].body
    with pytest.raises(InputError, match=r"nodes\[0\].outputs is of type Handle"):
        evaluate(make_session("Hi", "Hello", [call | {"outputs": Handle()}]), **PARAMS)
