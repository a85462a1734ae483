"""Parse a recording in any supported format into a typed `Transcript`."""

from kitaru_jev.transcript.build import build_transcript, extract_reply, get_last_input, parse_chat_message
from kitaru_jev.transcript.messages import CallPart, Message, TextPart
from kitaru_jev.transcript.model import ToolCall, Transcript, TranscriptNote, Utterance
from kitaru_jev.transcript.recording import Recording
from kitaru_jev.transcript.source import Source

__all__ = [
    "CallPart",
    "Message",
    "Recording",
    "Source",
    "TextPart",
    "ToolCall",
    "Transcript",
    "TranscriptNote",
    "Utterance",
    "build_transcript",
    "extract_reply",
    "get_last_input",
    "parse_chat_message",
]
