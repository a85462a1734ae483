"""Read and write params files, and select the rubric that they are for."""

import json
from pathlib import Path
from typing import Any

lazy import yaml

from kitaru_jev.params.loading import is_yaml, read_params_file
from kitaru_jev.params.model import Params
from kitaru_jev.storage.files.atomic import replace_atomically
from kitaru_jev.verdicts.rubric import QuestionRubric, Rubric
lazy from kitaru_jev.findings.params import FindingsParams
lazy from kitaru_jev.findings.rubric import FindingsRubric


def create_rubric(params: Any) -> Rubric:
    """Return a FindingsRubric if `params` has a key that only FindingsParams defines, else a QuestionRubric."""
    if not isinstance(params, dict) or ("questions" in params and "findings" not in params):
        return QuestionRubric(params)
    findings_keys = FindingsParams.model_fields.keys() - Params.model_fields.keys()
    return FindingsRubric(params) if findings_keys & params.keys() else QuestionRubric(params)


def load_rubric(path: Path) -> Rubric:
    return read_params_file(path, create_rubric)


def save_params(path: Path, params: dict[str, Any]) -> None:
    with replace_atomically(path) as file:
        if is_yaml(path):
            yaml.safe_dump(params, file, sort_keys=False, allow_unicode=True)
        else:
            file.write(json.dumps(params, indent=2, ensure_ascii=False) + "\n")
