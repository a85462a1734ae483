"""The exceptions that this package raises."""

__all__ = ["InputError", "JevError", "ServerError", "SetupError", "TooLargeError"]

MAX_REQUEST_BYTES = 32 * 1024 * 1024
# These two strings are stored in the explanations of `unavailable` rows.
REDUCE_STATE_HINT = "Send less with `state`, `include` or `tools`"
OVERSIZED_STATE_MESSAGE = f"The state is over the API's 32 MiB, so it was not sent. {REDUCE_STATE_HINT}."
# Appended to a SetupError's message: Kitaru stores only the text of a task's error, and truncates it from the start.
SETUP_MARKER = "[jev setup]"


class InputError(ValueError):
    """Params, a file or an argument is invalid."""


class RewordedError(InputError):
    """Labels answered another wording of their question. `command` confirms that they still apply."""

    def __init__(self, message: str, command: str) -> None:
        super().__init__(message, command)
        self.message, self.command = message, command

    def __str__(self) -> str:
        return f"{self.message}\n  `{self.command}`"


class JevError(Exception):
    """jev returned no usable answer."""


class TooLargeError(JevError):
    """The state exceeds a limit of the API. Not retryable."""


class RefusedError(JevError):
    """The server rejected the questions, or its answers to them cannot be parsed."""


class SetupError(JevError):
    """Every request will fail until the API key, credit, rate limit, model or base URL changes."""

    def __str__(self) -> str:
        message = super().__str__()
        return message if message.endswith(SETUP_MARKER) else f"{message} {SETUP_MARKER}"


class RateLimitError(SetupError):
    """A request was rate-limited until its deadline."""


class TooManyChoicesError(SetupError, RefusedError):
    """The request exceeds the server's limit on questions or options. It may succeed without the `locate` questions."""


class ServerError(Exception):
    """The Kitaru server is unreachable or rejected a request."""
