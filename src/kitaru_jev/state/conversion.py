"""Convert a caller's Python objects to JSON data. An unsupported type is an error, never a repr."""

import base64
import dataclasses
import json
import math
import os
import sys
from collections.abc import Awaitable, Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from decimal import Decimal
from enum import Enum
from types import SimpleNamespace
from typing import Any

from kitaru.task.evaluator import SessionView
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from kitaru_jev.errors import InputError
from kitaru_jev.text import to_single_line


class _NotSerializableError(Exception):
    """`path` accumulates the keys that lead to the value, innermost first."""

    def __init__(self, problem: str) -> None:
        self.problem, self.path = problem, list[object]()


class _TooDeepError(InputError):
    pass


def to_jsonable(value: Any, name: str = "The value", *, skip_unknown: bool = False) -> Any:
    """Convert `value`, called `name` in errors, to JSON data. NaN, NaT and NA become None.

    With `skip_unknown`, unsupported values become None too, for data that is searched but never sent.
    """
    try:
        return _convert_value(value, skip_unknown)
    except _NotSerializableError as error:
        location = name + "".join(f"[{key!r}]" for key in reversed(error.path))
        raise InputError(to_single_line(f"{location} {error.problem}")) from None
    except RecursionError:
        if skip_unknown:
            return None
        raise _TooDeepError(f"{name} is nested too deeply or has a circular reference. Flatten it.") from None


def normalize_session(view: SessionView) -> SessionView:
    """Apply `to_jsonable` to the inputs and outputs in `view`, which a caller may have built from any objects."""

    def convert_payloads(model: BaseModel, name: str) -> BaseModel:
        keys = "inputs", "outputs"
        return model.model_copy(update={key: to_jsonable(getattr(model, key), f"{name}.{key}") for key in keys})

    try:
        session = convert_payloads(view.session, "session")
        nodes = [convert_payloads(node, f"nodes[{index}]") for index, node in enumerate(view.nodes)]
    except _TooDeepError:
        return view  # `build_state` reports the depth, in `unavailable` rows
    return view.model_copy(update={"session": session, "nodes": nodes})


def _convert_value(value: Any, skip_unknown: bool) -> Any:
    value_type = type(value)
    if value is None or value_type in (str, int, bool):
        return value
    if value_type is float:
        return None if math.isnan(value) else value
    try:
        if value_type not in (dict, list):
            return _convert_value(_simplify_value(value), skip_unknown)
        items = []
        for key, item in value.items() if value_type is dict else enumerate(value):
            try:
                items.append(_convert_value(item, skip_unknown))
            except _NotSerializableError as error:
                error.path.append(key)
                raise
        return dict(zip(_convert_keys(value), items, strict=True)) if value_type is dict else items
    except _NotSerializableError:
        if skip_unknown:
            return None
        raise


def _convert_keys(keys: Iterable[Any]) -> list[str]:
    string_keys: dict[str, None] = {}
    for key in keys:
        converted_key = _convert_value(key, skip_unknown=False)
        is_container = isinstance(converted_key, list | dict)
        text = json.dumps(converted_key, ensure_ascii=False) if is_container else str(converted_key)
        if text in string_keys:
            raise _NotSerializableError(f"has the duplicate key {text!r}. Rename one.")
        string_keys[text] = None
    return list(string_keys)


def _is_library_instance(value: object, module: str, *classes: str) -> bool:
    """Check `value` against `classes` without importing `module`, which is loaded if an instance exists."""
    return isinstance(value, tuple(getattr(sys.modules.get(module), name, ()) for name in classes))


def _simplify_value(value: Any) -> Any:
    """Convert `value` by one step towards JSON data. The caller recurses on the result."""
    if isinstance(value, Enum):
        return value.value
    if _is_library_instance(value, "numpy", "ndarray", "generic"):
        return _convert_numpy(value)
    is_decimal_nan = isinstance(value, Decimal) and value.is_nan()
    if is_decimal_nan or _is_library_instance(value, "pandas.api.typing", "NAType", "NaTType"):
        return None
    if _is_library_instance(value, "pandas", "DataFrame", "Series"):
        return _convert_pandas(value)
    is_index = _is_library_instance(value, "pandas", "Index")
    if is_index or _is_library_instance(value, "pandas.api.extensions", "ExtensionArray"):
        return value.tolist()
    if _is_library_instance(value, "pandas", "Period", "Interval"):
        return str(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return _convert_bytes(bytes(value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, BaseModel):
        return value.model_dump(by_alias=True, warnings=False)
    if isinstance(value, Mapping):
        return dict(value)
    if (fields := _get_field_names(value)) is not None:
        return {name: getattr(value, name) for name in fields}
    if isinstance(value, Set):  # sorted, because iteration order differs between processes
        return sorted((_convert_value(item, skip_unknown=False) for item in value), key=json.dumps)
    if isinstance(value, Sequence | ValuesView) and not _is_library_instance(value, "collections", "UserString"):
        return list(value)
    return _convert_standard_type(value)


def _get_field_names(value: Any) -> Iterable[str] | None:
    if isinstance(value, type):
        return None
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    if isinstance(value, SimpleNamespace) or _is_library_instance(value, "pydantic.v1", "BaseModel"):
        return list(vars(value))
    return getattr(value, "_fields", None) if isinstance(value, tuple) else None


def _convert_bytes(data: bytes) -> str:
    try:
        return data.decode()  # decoded text can be masked, and read by jev
    except UnicodeDecodeError:
        return base64.b64encode(data).decode()


def _convert_numpy(array: Any) -> Any:
    if names := array.dtype.names:
        return list(array) if array.ndim else {name: array[name] for name in names}
    # Without a cast, `tolist` returns nanosecond times as integers and leaves long doubles unconverted.
    python_type = {"M": "datetime64[us]", "m": "timedelta64[us]", "f": float, "c": complex}.get(array.dtype.kind)
    return (array.astype(python_type) if python_type else array).tolist()


def _convert_pandas(table: Any) -> Any:
    """Convert a DataFrame to a list of rows, and a Series to a list or dict. A default RangeIndex is dropped."""
    has_default_index = table.index.name is None and table.index.equals(sys.modules["pandas"].RangeIndex(len(table)))
    if table.ndim == 1 and (has_default_index or table.index.is_unique):
        return table.tolist() if has_default_index else dict(table.items())
    frame = table if has_default_index else table.reset_index(allow_duplicates=True)
    columns = _convert_keys(frame.columns)
    return [dict(zip(columns, row, strict=True)) for row in frame.itertuples(index=False, name=None)]


def _convert_standard_type(value: Any) -> Any:
    """Serialize dates, decimals, UUIDs, URLs and similar types with pydantic."""
    if isinstance(value, Awaitable):
        fix = "Is an `await` missing?"
    elif isinstance(value, Iterator):
        fix = "Collect its items into a string or a list."
    else:
        try:
            return to_jsonable_python(value)
        except ValueError, TypeError:
            fix = "Pass a string, list or dict instead."
    raise _NotSerializableError(f"is of type {type(value).__qualname__}, which cannot be converted to JSON. {fix}")
