"""Normalize and compare model names."""

import re

STAND_IN_MODEL = "stand-in"
# Matched in stored rows to recognise the stand-in's token limit.
STAND_IN_LIMIT_MESSAGE = "The stand-in reads no more tokens"
_DATE_SUFFIX = re.compile(r"[-@_]20\d\d-?\d\d-?\d\d$")


def is_pinned(model: str | None) -> bool:
    """Return whether `model` includes a version. An alias such as `jev-latest` can resolve to another model later."""
    name = normalize_model_name(model or "")
    return bool(re.search(r"\d", name)) and not name.endswith("latest")


def is_same_model(first: str | None, second: str | None) -> bool:
    return normalize_model_name(first or "") == normalize_model_name(second or "")


def normalize_model_name(model: str) -> str:
    """Strip a gateway's prefix and date: `typesafe/jev-1.13-20260917` and `jev-1.13.0` both become `jev-1.13`."""
    name = _DATE_SUFFIX.sub("", model.strip().lower().rpartition("/")[2])
    return re.sub(r"(\.\d+)\.0$", r"\1", name)
