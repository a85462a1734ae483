"""Check the arguments of the public functions, and add notes for a Python caller to their errors."""

import inspect
import os
import re
from annotationlib import Format
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from numbers import Integral, Real
from typing import Any, cast
lazy from difflib import get_close_matches

from kitaru_jev.api.messages import CLI_EXTRA_MODULES, format_install_hint
from kitaru_jev.errors import InputError

# The accepted types, their description, and the keywords that take them.
_SCALAR_TYPES: list[tuple[Any, str, str]] = [
    (Real, "a number", "min_pass_rate min_coverage max_false_pass max_false_fail"),
    (Integral, "an integer", "max_broken concurrency transcripts"),
    (bool, "True or False", "all replays test kitaru_labels fail_on_regression append force worker progress"),
    (str, "a string", "tag agent cohort server model evaluator connection by pair_by importer"),
    (str | os.PathLike, "a path", "output_path out html"),
]
_TYPES_BY_KEYWORD = {name: (types, text) for types, text, names in _SCALAR_TYPES for name in names.split()}
_VARIADIC_KINDS = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
_NON_NULLABLE_KEYWORDS = {"concurrency", "transcripts"}
_KEYWORDS_BY_OPTION = {"no-worker": "worker", "out": "output_path"}


def public_function[F: Callable[..., Any]](options_type: Any) -> Callable[[F], F]:
    """Decorate a function whose `**options` are the keys of the TypedDict `options_type`."""

    def decorate(function: F) -> F:
        parameters = inspect.signature(function, annotation_format=Format.STRING).parameters.values()
        named = [parameter for parameter in parameters if parameter.kind not in _VARIADIC_KINDS]
        keywords = {*options_type.__optional_keys__, *(parameter.name for parameter in named)}
        required = _NON_NULLABLE_KEYWORDS | {
            parameter.name for parameter in named if parameter.default is parameter.empty
        }

        @wraps(function)
        def call_function(*args: Any, **kwargs: Any) -> Any:
            _check_keywords(function.__name__, kwargs, keywords, required)
            with annotate_errors(keywords):
                return function(*args, **kwargs)

        @wraps(function)
        async def await_function(*args: Any, **kwargs: Any) -> Any:
            _check_keywords(function.__name__, kwargs, keywords, required)
            with annotate_errors(keywords):
                return await function(*args, **kwargs)

        return cast(F, await_function if inspect.iscoroutinefunction(function) else call_function)

    return decorate


@contextmanager
def annotate_errors(keywords: Collection[str]) -> Iterator[None]:
    """Add a note that maps each option in a message to one of `keywords`, or that names the missing extra."""
    try:
        yield
    except InputError as error:
        options = re.findall(r"(?<![\w-])--([a-z][a-z-]*)", re.sub(r"`[^`]*`", "", str(error)))
        names = {option: (option.replace("-", "_"), _KEYWORDS_BY_OPTION.get(option)) for option in options}
        if pairs := [f"--{option} is `{name}`" for option in names for name in names[option] if name in keywords]:
            error.add_note(f"In Python, options are keyword arguments: {', '.join(pairs)}.")
        raise
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] in CLI_EXTRA_MODULES:
            error.add_note(f"This function needs the `cli` extra: {format_install_hint('cli')}.")
        raise


def _check_keywords(
    function_name: str, arguments: Mapping[str, Any], keywords: Collection[str], required: Collection[str]
) -> None:
    for name, value in arguments.items():
        if name not in keywords:
            matches = get_close_matches(_KEYWORDS_BY_OPTION.get(name, name), keywords, n=1)
            hint = "".join(f" Did you mean {match!r}?" for match in matches)
            raise TypeError(f"{function_name}() got an unexpected keyword argument {name!r}.{hint}")
        if name in _TYPES_BY_KEYWORD and (value is not None or name in required):
            types, description = _TYPES_BY_KEYWORD[name]
            if not isinstance(value, types) or isinstance(value, bool) != (types is bool):
                raise InputError(f"{name} must be {description}, not {type(value).__name__}.")
