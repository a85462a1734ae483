"""Merge the params that each question's rows store into one rubric."""

from collections.abc import Sequence
from typing import Any

from kitaru_jev.analysis.results.grouping import find_wording_differences, have_same_thresholds
from kitaru_jev.analysis.results.model import QuestionResults
from kitaru_jev.errors import InputError
from kitaru_jev.params.model_names import is_pinned, is_same_model
from kitaru_jev.verdicts.rubric import Rubric


def merge_rubrics(questions: Sequence[QuestionResults], model: str) -> Rubric:
    """Return a rubric that pins `model` and asks each of `questions` as its rows did, or raise InputError."""
    rubrics: dict[str, Rubric] = {}
    records = {}
    for results in (results for results in questions if results.unit.has_own_row):
        if (rubric := results.rubric) is None:
            raise _build_merge_error(results.name, "its rows store no params")
        if rubric.entrypoint != next(iter(rubrics.values()), rubric).entrypoint:
            raise _build_merge_error(results.name, "findings and session questions have separate params")
        other_model = results.model or (rubric.params.model if is_pinned(rubric.params.model) else None)
        if other_model and not is_same_model(other_model, model):
            raise _build_merge_error(results.name, f"its model is {other_model}, not {model}")
        rubrics[results.name] = rubric
        record = results.calibration
        records[results.question_name] = record and record.dump_with_filter()
    # A rubric may include an earlier wording of a question that was judged again, so each row's own params come last.
    params: dict[str, Any] = {}
    fragments = [rubric.get_row_params(name) for name, rubric in rubrics.items()]
    for fragment in [rubric.dump_params() for rubric in dict.fromkeys(rubrics.values())] + fragments:
        for key, value in fragment.items():
            previous = params.get(key)
            params[key] = previous | value if isinstance(previous, dict) and isinstance(value, dict) else value
    calibration = {name: record for name, record in (params.get("calibration", {}) | records).items() if record}
    params |= {"model": model, "calibration": calibration}
    try:
        merged = type(next(iter(rubrics.values())))(params)
    except InputError as error:
        raise _build_merge_error(list(rubrics)[-1], f"the result is invalid ({str(error).rstrip('.')})") from None
    for name, rubric in rubrics.items():
        differences = ", ".join(find_wording_differences(rubric, merged, name))
        if differences or not have_same_thresholds(rubric, merged, name):
            raise _build_merge_error(name, f"they differ in {differences or 'thresholds'}")
    return merged


def _build_merge_error(name: str, reason: str) -> InputError:
    return InputError(
        f"Cannot write one params file for {name!r} and the other questions of the results: {reason}. "
        "Give the params to calibrate with --params."
    )
