"""The evaluators accept the calls that openevals' protocols allow."""

import inspect

import pytest
from openevals.types import SimpleAsyncEvaluator, SimpleEvaluator
from support import PARAMS

from kitaru_jev import openevals
from kitaru_jev.testing import StubJudge


@pytest.mark.parametrize("name", ["jev", "findings", "detection", "report"])
@pytest.mark.parametrize(("prefix", "protocol"), [("create", SimpleEvaluator), ("create_async", SimpleAsyncEvaluator)])
def test_evaluator_signature_matches_the_protocol(name, prefix, protocol):
    factory_arguments = [PARAMS] if name == "jev" else []
    evaluator = getattr(openevals, f"{prefix}_{name}_evaluator")(StubJudge(), *factory_arguments)
    assert inspect.iscoroutinefunction(evaluator) == inspect.iscoroutinefunction(protocol.__call__)
    _, *keywords, _ = inspect.signature(protocol.__call__).parameters.values()  # without `self` and `**kwargs`
    required_names = [keyword.name for keyword in keywords if keyword.default is keyword.empty]
    for names in (required_names, [*(keyword.name for keyword in keywords), "other_keyword"]):
        inspect.signature(evaluator).bind(**dict.fromkeys(names))  # raises TypeError on a mismatch
