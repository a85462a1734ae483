"""Compare a question's calibration record with its current params and the model that answers it."""

import hashlib
import json
from typing import NamedTuple

from kitaru_jev.params.calibration import DIGEST_LENGTH
from kitaru_jev.params.model_names import STAND_IN_MODEL, is_pinned, is_same_model
from kitaru_jev.params.questions import Noul
from kitaru_jev.verdicts.rubric import Rubric


class StaleCalibration(NamedTuple):
    """What changed since `question` was calibrated. `models` is the calibrated model and the current one."""

    question: str
    settings: tuple[str, ...]
    models: tuple[str, str] | None

    def describe(self) -> str:
        changes = [*self.settings, *(["model (from {} to {})".format(*self.models)] if self.models else [])]
        return (
            f"the {' and the '.join(changes)} changed after calibration, so the thresholds bound no error rate. "
            "Undo the change, or judge the labelled sessions with these params and run `kitaru-jev calibrate --out`"
        )


def compute_setting_digests(rubric: Rubric, name: str) -> dict[str, str]:
    """Return the `wording` and `state_options` of a record. Params files store them, so they must never change."""
    settings = {"wording": rubric.get_question_wording(name), "state_options": rubric.get_state_options()}
    return {
        key: hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:DIGEST_LENGTH]
        for key, value in settings.items()
    }


def get_thresholds(rubric: Rubric, name: str) -> dict[str, float]:
    """Return the effective thresholds of the noul question `name`, as a record stores them."""
    question = rubric.get_question(name)
    assert isinstance(question, Noul)
    low, high = question.get_hold_band()
    if rubric.get_case_unit(name).has_single_threshold:
        return {"threshold": float(high)}
    thresholds = {"pass_at": float(high), "fail_at": float(1 - low)}
    condition = rubric.get_question(question.applies_when or "")
    return thresholds | {"condition_decisive_at": condition.decisive_at} if isinstance(condition, Noul) else thresholds


def find_stale_calibration(rubric: Rubric, name: str, answering_model: str | None = None) -> StaleCalibration | None:
    """Return None unless `name` has a stale record. The pinned model applies if the stand-in, or nothing, answered."""
    if (record := rubric.params.calibration.get(name)) is None:
        return None
    digests = compute_setting_digests(rubric, name)
    settings = tuple(key.replace("_", " ") for key, digest in digests.items() if digest != getattr(record, key))
    model = answering_model
    if model is None or is_same_model(model, STAND_IN_MODEL):
        model = rubric.params.model if is_pinned(rubric.params.model) else None
    models = (record.model, model) if model and not is_same_model(model, record.model) else None
    return StaleCalibration(name, settings, models) if settings or models else None


def list_calibration_warnings(rubric: Rubric) -> list[tuple[str, str]]:
    """Return the name and a message for each question whose calibration would, or could, fail a gate."""
    warnings = []
    for name, record in rubric.params.calibration.items():
        if stale := find_stale_calibration(rubric, name):
            warnings.append((name, f"Every gate will fail: {stale.describe()}."))
        elif is_pinned(record.model) and not is_pinned(rubric.params.model):
            message = f'Every gate will fail unless the calibrated model answers. Set "model": "{record.model}".'
            warnings.append((name, message))
    return warnings
