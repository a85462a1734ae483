"""The `Transcript` type: the events of a session, independent of the recorder's format."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kitaru_jev.transcript.messages import Role
from kitaru_jev.transcript.source import Source

type Event = Utterance | ToolCall
# Sort key of an event: exchange number, step index, phase (PROMPT or REPLY), message index.
type Position = tuple[float, ...]
BEFORE_STEPS, AFTER_STEPS = -1, float("inf")
PROMPT, REPLY = range(2)

# The `rule` of an `ExtractedValue` that no rule produced.
NOT_RECORDED = "none was recorded"


class Utterance(NamedTuple):
    """The content of one message. Role `system` marks a handoff, and `content` is then the new agent's prompt."""

    role: Role
    content: Any
    source: Source


class ToolCall(NamedTuple):
    """One tool call. `error` is set if it failed or has no recorded result, and `agent` if a sub-agent made it."""

    tool: str
    arguments: Any
    result: Any
    error: str | None
    agent: str | None
    source: Source


class Turn(NamedTuple):
    """A user message and the events that follow it. Turn 0 holds the events before the first user message."""

    number: int
    events: Sequence[Event]


class ExtractedValue(NamedTuple):
    """A value with the name of the `rule` that selected it."""

    value: Any
    source: Source
    rule: str


class ModelCall(NamedTuple):
    model: str | None
    input: Any
    output: Any


class TranscriptNote(NamedTuple):
    description: str
    source: Source


class Transcript(NamedTuple):
    """A parsed session. `gaps` lists what the recorder dropped, and `left_out` what was recorded but is in no event.

    `unrecognised` lists the values that matched no dialect; each is included unchanged or is also in `left_out`.
    """

    turns: Sequence[Turn]
    request: ExtractedValue
    answer: ExtractedValue
    system_prompt: ExtractedValue
    model_calls: Sequence[ModelCall]
    gaps: Sequence[TranscriptNote]
    system_prompt_gaps: Sequence[TranscriptNote]
    left_out: Sequence[TranscriptNote]
    unrecognised: Sequence[TranscriptNote]
