"""The typed messages and parts that every dialect produces."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from kitaru_jev.text import is_blank, iter_strings
from kitaru_jev.transcript.source import Located, Source, find_lost_text, is_free_text

type Role = Literal["system", "user", "assistant", "tool", "unknown"]
type Part = TextPart | CallPart | ResultPart | MediaPart | ReasoningPart | UnknownPart | ExtraField

_MAX_LABEL_LENGTH = 200


class TextPart(NamedTuple):
    """Text or a structured value. If `is_mid_sentence`, the message's texts are joined without a separator."""

    value: Any
    source: Source
    is_mid_sentence: bool = False


class CallPart(NamedTuple):
    """A request to execute a tool. The streamed chunks of one call share an `index`.

    If `is_resumed`, the call was requested earlier with the same `id` and waited for approval.
    """

    id: Any
    name: Any
    arguments: Any
    source: Source
    index: Any = None
    is_resumed: bool = False


class ResultPart(NamedTuple):
    """A tool's return value. If `is_observation`, it was inserted into the prompt as plain text."""

    id: Any
    name: Any
    value: Any
    source: Source
    failed: bool = False
    is_observation: bool = False


class MediaPart(NamedTuple):
    """An image, audio, video or file. jev reads only text, so the content has `marker` instead."""

    kind: str
    label: Any
    source: Source

    @classmethod
    def from_modality(cls, modality: Any, label: Any, source: Source) -> MediaPart:
        return cls(modality if modality in ("image", "audio", "video") else "file", label, source)

    @property
    def marker(self) -> str:
        label = self.label
        has_label = isinstance(label, str) and 0 < len(label) <= _MAX_LABEL_LENGTH and not label.startswith("data:")
        return f"[{self.kind}: {label}]" if has_label else f"[{self.kind}]"


class ReasoningPart(NamedTuple):
    source: Source


class UnknownPart(NamedTuple):
    """A part that no dialect recognises. The content includes `value` unchanged."""

    value: Any
    source: Source


class ExtraField(NamedTuple):
    """A field of a message or part that is neither content nor in `IGNORED_FIELDS`."""

    name: str
    value: Any
    source: Source

    @classmethod
    def from_source(cls, source: Source) -> ExtraField:
        """Represent text that `find_lost_text` reported at `source`."""
        return cls(source.pointer.rpartition("/")[2], None, source)

    @property
    def has_free_text(self) -> bool:
        return any(map(is_free_text, iter_strings(self.value)))


class Message:
    """One message. `content` is text, a structured value, a list of both, or None. `raw` is its recorded form."""

    __slots__ = "calls", "content", "is_chunk", "is_from_user", "parts", "raw", "results", "role", "source", "speaker"

    def __init__(
        self, role: Role, parts: Sequence[Part], source: Source, speaker: Any = None, is_chunk: bool = False
    ) -> None:
        self.role, self.parts, self.source, self.speaker, self.is_chunk = role, parts, source, speaker, is_chunk
        self.calls = [part for part in parts if isinstance(part, CallPart)]
        # The field of a null result may be absent, so its source is the message.
        self.results = [p._replace(source=source) if p.value is None else p for p in parts if isinstance(p, ResultPart)]
        self.content = join_content(parts, include_extra_text=role == "user")
        self.raw: Located | None = None
        self.is_from_user = role == "user" and self.content is not None

    @classmethod
    def from_content(cls, role: Role, value: Any, source: Source) -> Message:
        return cls(role, [TextPart(value, source)], source)

    @property
    def content_source(self) -> Source:
        """The source of the only content part, or of the message if it has none or several."""
        content_parts = [part for part in self.parts if isinstance(part, TextPart | MediaPart | UnknownPart)]
        return content_parts[0].source if len(content_parts) == 1 else self.source

    @property
    def extra_fields(self) -> list[ExtraField]:
        return [part for part in self.parts if isinstance(part, ExtraField)]

    @property
    def omitted_parts(self) -> list[MediaPart | ExtraField]:
        """The parts that `content` does not include."""
        if self.raw and self.raw.value == {"role": self.role, "content": self.content}:
            return []
        omitted: list[MediaPart | ExtraField] = [part for part in self.parts if isinstance(part, MediaPart)]
        omitted += (field for field in self.extra_fields if not (self.role == "user" and field.has_free_text))
        if self.role != "user" or self.raw is None:
            return omitted
        reported = {part.source[:2] for part in omitted}
        lost_sources = find_lost_text(self.raw, self.content, *(result.value for result in self.results))
        return omitted + [ExtraField.from_source(source) for source in lost_sources if not source.is_within(reported)]

    def is_duplicate_of(self, other: Message) -> bool:
        calls = [[(call.id, call.name, call.arguments) for call in message.calls] for message in (self, other)]
        return (self.role, self.content) == (other.role, other.content) and calls[0] == calls[1]


def join_content(parts: Sequence[Part], include_extra_text: bool = False) -> Any:
    """Join the texts and media markers of `parts` into a string, or into a list if any value is not a string."""
    if len(parts) == 1 and isinstance(parts[0], TextPart):
        return None if is_blank(parts[0].value) else parts[0].value
    values: list[Any] = []
    for part in parts:
        if isinstance(part, TextPart | UnknownPart):
            values.append(part.value)
        elif isinstance(part, MediaPart):
            values.append(part.marker)
        elif include_extra_text and isinstance(part, ExtraField) and part.has_free_text:
            values.append({part.name: part.value})
    if len(values) == 1 and not any(isinstance(part, UnknownPart) for part in parts):
        return None if is_blank(values[0]) else values[0]
    if not all(isinstance(value, str) for value in values):
        return [value for value in values if not is_blank(value)] or None
    is_mid_sentence = any(isinstance(part, TextPart) and part.is_mid_sentence for part in parts)
    text = "".join(values) if is_mid_sentence else _join_texts(values)
    return None if is_blank(text) else text


def _join_texts(texts: list[str]) -> str:
    """Concatenate `texts`, inserting a newline at each boundary that has no whitespace."""
    segments: list[str] = []
    for text in filter(None, texts):
        if segments and not segments[-1][-1].isspace() and not text[0].isspace():
            segments.append("\n")
        segments.append(text)
    return "".join(segments)
