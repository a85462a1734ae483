"""The base class and field types of the params models, whose validation errors name the field and the fix."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self
lazy from difflib import get_close_matches

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    StringConstraints,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from kitaru_jev.errors import InputError
from kitaru_jev.text import escape_control_characters, is_blank, iter_strings, normalize_jsonb_number, sort_jsonb_keys

_NUL_OR_SURROGATE = re.compile(r"[\x00\ud800-\udfff]")

# The API accepts 64 nesting levels, counted from the root of the request.
_MAX_DEPTH = 58


def _reject_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("is not a number")
    return value


Threshold = Annotated[float, Field(gt=0.5, le=1), BeforeValidator(_reject_bool)]
Proportion = Annotated[float, Field(ge=0, le=1), BeforeValidator(_reject_bool)]
NonBlankText = Annotated[str, StringConstraints(pattern=r"\S")]


class ParamsModel(BaseModel):
    """A frozen model. A field's `description` is also appended to its error messages, as the fix."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _drop_null_values(cls, data: object) -> object:
        if not isinstance(data, Mapping):
            return data
        return {key: value for key, value in data.items() if value is not None}

    @classmethod
    def parse(cls, data: object) -> Self:
        """Validate `data`, or raise an InputError with one line per error."""
        try:
            parsed = cls.model_validate(data)
        except ValidationError as error:
            schema, details = cls.model_json_schema(), error.errors()
            # If one member of a union raised a specific error, the other members' "not valid" adds nothing.
            specific_paths = {detail["loc"][:4] for detail in details if detail["type"] == "value_error"}
            messages = [
                _format_error(detail, schema)
                for detail in details
                if detail["type"] == "value_error" or detail["loc"][:4] not in specific_paths
            ]
        else:
            messages = list(_iter_encoding_errors(parsed.dump_explicit_fields(), ""))
            if not messages:
                return parsed
        raise InputError(escape_control_characters("Invalid params: " + "\n".join(dict.fromkeys(messages))))

    def dump_explicit_fields(self) -> dict[str, Any]:
        """Return the fields that were set explicitly, as JSON data."""
        return self.model_dump(exclude_unset=True, exclude_none=True)


def _iter_encoding_errors(value: object, path: str) -> Iterator[str]:
    if isinstance(value, str) and _NUL_OR_SURROGATE.search(value):
        yield f"{path[1:]} contains a NUL or a lone surrogate, which Kitaru cannot store. Remove it."
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _iter_encoding_errors(key, path)
            yield from _iter_encoding_errors(item, f"{path}.{key}")


def _format_error(detail: ErrorDetails, schema: dict[str, Any]) -> str:
    path, prefix = [str(part) for part in detail["loc"]], ""
    message = str(detail["ctx"]["error"]) if detail["type"] == "value_error" else ""
    if len(path) > 1 and path[0].endswith("questions"):
        prefix = f"question {path[1]!r}: "
        if path[2:] == ["[key]"]:
            return f"{prefix}the id {message or 'must be a string'}."
        if len(path) == 2:
            return f'{prefix}type is missing or unknown. Use an object with type "noul", "choice" or "score".'
        schema, path = schema["$defs"][path[2].title()], path[3:]
    if not path:
        return prefix + (message or 'the top level must be an object such as {"questions": {...}}.')
    field, properties = path[0], schema["properties"]
    if field not in properties:
        return prefix + _format_unknown_field(field, list(properties), schema["title"].lower() if prefix else "")
    message = message or ("is missing" if detail["type"] == "missing" and len(path) == 1 else "is not valid")
    subject = ".".join(path[:3]) if field == "calibration" else field
    return f"{prefix}{subject} {message}. {properties[field]['description']}"


def _format_unknown_field(name: str, valid_names: list[str], question_type: str) -> str:
    qualifier = f" of a {question_type} question" if question_type else ""
    hint = "".join(f"Did you mean {match}? " for match in get_close_matches(name, valid_names, n=1, cutoff=0.75))
    return f"{name} is not a field{qualifier}. {hint}Remove it, or use one of: {', '.join(valid_names)}."


def _validate_structured_content(content: Any) -> Any:
    if all(map(is_blank, iter_strings(content))):
        raise ValueError("contains no text")
    return _normalize_as_jsonb(content)


# A question's `instructions` or a criterion is a string, or a JSON object or array with strings.
StructuredContent = Annotated[dict[str, JsonValue] | list[JsonValue], AfterValidator(_validate_structured_content)]
Content = NonBlankText | StructuredContent


def iter_content_texts(content: object) -> Iterator[str]:
    """Yield every string in `content`, including keys."""
    if isinstance(content, str):
        yield content
    elif isinstance(content, dict | list | tuple):
        for item in content.items() if isinstance(content, dict) else content:
            yield from iter_content_texts(item)


def format_content(content: Content | None) -> str:
    """Return a string unchanged, structured content as JSON, and None as an empty string."""
    return json.dumps(content, ensure_ascii=False) if isinstance(content, dict | list) else content or ""


def _normalize_as_jsonb(value: Any, depth: int = 0) -> Any:
    """Normalize key order and numbers as Kitaru's database does, so that file and server runs send the same bytes."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"is nested more than {_MAX_DEPTH} levels deep")
    if isinstance(value, dict):
        return {key: _normalize_as_jsonb(value[key], depth + 1) for key in sort_jsonb_keys(value)}
    if isinstance(value, list):
        return [_normalize_as_jsonb(item, depth + 1) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"contains {value}, which JSON cannot represent")
    return normalize_jsonb_number(value) if isinstance(value, float) else value
