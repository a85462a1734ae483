"""Map the SDK's errors to this package's, with a message that names the cause and the fix."""

import json
import re

import typesafe_sdk as sdk

from kitaru_jev.errors import (
    REDUCE_STATE_HINT,
    SETUP_MARKER,
    JevError,
    RateLimitError,
    RefusedError,
    SetupError,
    TooLargeError,
    TooManyChoicesError,
)
from kitaru_jev.text import to_single_line

_LONG_CONTEXT_HINT = ', or read up to 262k with long_context "auto"'
MISSING_KEY_MESSAGE = (
    "No TypeSafe API key. Set TYPESAFE_API_KEY where the judging runs, or store it on the Kitaru server "
    "with `kitaru connection create typesafe --evaluator typesafe-judge --default`."
)
MISSING_CONNECTION_KEY_MESSAGE = (
    "The Kitaru connection sets TYPESAFE_BASE_URL but no TYPESAFE_API_KEY, and a worker's own key is never sent to "
    "a connection's address. Add the key to the connection; any word will do for a server that needs none."
)
# Kitaru stores only the text of a task's error, so these two phrases classify it.
_RATE_LIMIT_CAUSE = "TypeSafe's rate limit did not lift"
RERUN_HINT = "run the evaluation again"

_KEY_FIX = "Check TYPESAFE_API_KEY, in the environment or in the Kitaru connection."
_TRANSIENT_FIX = f"Retries did not help; {RERUN_HINT} later."
_UNKNOWN_MODEL_PATTERN = (
    r"unknown|invalid model|not a valid|not found|no such|unsupported|not supported|not exist|not recogni"
)
_CONTEXT_EXCEEDED_PATTERN = r"exceeds? (the )?(\w+ )?context"
_MAX_DETAIL_LENGTH = 300


def is_setup_error(task_error: str) -> bool:
    return SETUP_MARKER in task_error


def is_rate_limit_error(task_error: str) -> bool:
    return _RATE_LIMIT_CAUSE in task_error


def is_transient_error(task_error: str) -> bool:
    """Return whether the cause lies with the API or the network, and not with the session."""
    return RERUN_HINT in task_error.lower()


def map_sdk_error(error: sdk.TypeSafeError, key: str, *, long_context: bool) -> JevError:
    """Return the error to raise for `error`, with `key` masked in its message."""
    if isinstance(error, sdk.TypeSafeAPIResponseValidationError):
        field_path = _sanitize_detail(error.field_path, key) or "the top level"
        return RefusedError(f"The reply is not a TypeSafe answer (at {field_path}). Check TYPESAFE_BASE_URL.")
    if isinstance(error, sdk.TypeSafeAPIError):
        error_type, cause, fix = _classify_api_error(error, long_context)
        detail = _sanitize_detail(_extract_message(error.body), key)
        status = f"HTTP {error.status}: {detail}" if detail else f"HTTP {error.status}"
        return error_type(f"{cause} ({status}). {fix}")
    if isinstance(error, sdk.TypeSafeAPITimeoutError):
        return JevError(f"TypeSafe did not reply in time. {_TRANSIENT_FIX}")
    if isinstance(error, sdk.TypeSafeAPIConnectionError):
        fix = f"Check the network and TYPESAFE_BASE_URL, then {RERUN_HINT}."
        return JevError(f"TypeSafe could not be reached ({_sanitize_detail(str(error), key)}). {fix}")
    return JevError(f"The request could not be built: {_sanitize_detail(str(error), key)}")


def _classify_api_error(error: sdk.TypeSafeAPIError, long_context: bool) -> tuple[type[JevError], str, str]:
    """Return the error type, the cause and the fix."""
    # Gateways nest TypeSafe's error as text, so the error type is searched for in all of the body.
    status, body, message = error.status, json.dumps(error.body), _extract_message(error.body).lower()
    if status == 400 and "max_tokens_exceeded" in body:
        return (
            TooLargeError,
            "The session has more tokens than jev reads",
            f"{REDUCE_STATE_HINT}{'' if long_context else _LONG_CONTEXT_HINT}.",
        )
    if status == 400 and re.search(_CONTEXT_EXCEEDED_PATTERN, message):
        return TooLargeError, "The session has more tokens than this server's model reads", f"{REDUCE_STATE_HINT}."
    if status == 413 and re.search(r"too many (questions|\w* ?options)", message):
        cause = "The server takes fewer questions or options in a request"
        return TooManyChoicesError, cause, "Reduce their number in the params."
    if status == 413:
        return TooLargeError, "The request is too large for the server", f"{REDUCE_STATE_HINT}."
    if status == 401:
        return SetupError, "TypeSafe refused the API key", _KEY_FIX
    if status == 403 and "authentication_error" in body:
        return SetupError, "TypeSafe received no API key it accepts", _KEY_FIX
    if status == 403 and isinstance(error.body, str):
        fix = "Content such as a shell command or a system path triggers it: drop that field with `include`."
        return JevError, "A firewall in front of TypeSafe blocked this session", fix
    if status == 402:
        return SetupError, "The TypeSafe account has no credit", f"Add credit, then {RERUN_HINT}."
    if status in (400, 404) and "model" in message and re.search(_UNKNOWN_MODEL_PATTERN, message):
        return SetupError, "TypeSafe does not know the model", 'Set `model` to one it serves, such as "jev-1.13.0".'
    if status == 400 and "unicode" in message:
        return JevError, "TypeSafe found invalid Unicode in the request", "Remove it from the text."
    if status in (404, 405) or 300 <= status < 400:
        return SetupError, "There is no TypeSafe API at this address", "Check TYPESAFE_BASE_URL; it ends before /v1."
    if status == 422:
        return RefusedError, "The request does not fit the server's schema", "Check the questions it names."
    if status == 429:
        return RateLimitError, _RATE_LIMIT_CAUSE, f"{RERUN_HINT.capitalize()} later."
    if status == 529:
        return JevError, "TypeSafe is overloaded", _TRANSIENT_FIX
    if status == 503:
        return JevError, "The jev model is unavailable", _TRANSIENT_FIX
    if status >= 500 or status == 408:
        return JevError, "TypeSafe had a server error", _TRANSIENT_FIX
    return RefusedError, "TypeSafe refused the request", "Check the params, and what the key is allowed to do."


def _extract_message(body: object) -> str:
    """Return the message in an error `body`, without HTML pages or echoed request fields."""
    match body:
        case {"detail": list(issues)}:
            return "; ".join(
                f"{'.'.join(map(str, issue.get('loc') or ()))}: {issue.get('msg')}"
                for issue in issues
                if isinstance(issue, dict)
            )
        case {"detail": {"message": str(text)}} | {"error": {"message": str(text)}} | {"message": str(text)}:
            return text
        case {"detail": {"error_type": str(text)}} | {"detail": str(text)} | {"error": str(text)}:
            return text
    return ""


def _sanitize_detail(text: str, key: str) -> str:
    return to_single_line(text.replace(key, "[key]")).replace(SETUP_MARKER, "")[:_MAX_DETAIL_LENGTH].rstrip(".")
