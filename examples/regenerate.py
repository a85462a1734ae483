"""Regenerate the JSON Schemas and example files that are derived from the package. A test checks they are current."""

import json
from pathlib import Path

from kitaru_jev.findings.params import FindingsParams
from kitaru_jev.params.model import Params
from kitaru_jev.testing import returns_desk


def build_derived_files():
    documents = {
        "params.schema.json": Params.model_json_schema(),
        "findings.schema.json": FindingsParams.model_json_schema(),
        "examples/questions.json": {"$schema": "../params.schema.json", **returns_desk.PARAMS},
    }
    sessions = "".join(view.model_dump_json(exclude_defaults=True) + "\n" for view in returns_desk.build_sessions())
    return {"examples/sessions.jsonl": sessions} | {
        name: json.dumps(data, indent=2) + "\n" for name, data in documents.items()
    }


if __name__ == "__main__":
    for name, text in build_derived_files().items():
        (Path(__file__).parents[1] / name).write_text(text)
