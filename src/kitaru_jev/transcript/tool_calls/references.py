"""Collect the tool calls in an exchange's messages. A model reply contains new calls, and later prompts repeat them."""

from collections import Counter, defaultdict
from typing import Any

from kitaru_jev.transcript.messages import CallPart, ExtraField, Message, ResultPart
from kitaru_jev.transcript.model import AFTER_STEPS, BEFORE_STEPS, PROMPT, REPLY, Position
from kitaru_jev.transcript.parsing.message_lists import slice_through_last_user
from kitaru_jev.transcript.recording import Exchange, Step
from kitaru_jev.transcript.source import to_canonical_json


class ToolCallReference:
    """A tool call as the messages record it. `step` is the first model call whose reply or prompt contains it.

    If `is_result_only`, no message contains the call, so it has no arguments and possibly no name.
    """

    def __init__(self, call: CallPart, step: Step | None, position: Position) -> None:
        self.call, self.step, self.position = call, step, position
        self.name = call.name if isinstance(call.name, str) else to_canonical_json(call.name) if call.name else ""
        self.arguments_json = to_canonical_json(call.arguments)
        self.result: ResultPart | None = None
        self.extra_fields: list[ExtraField] = []
        self.is_result_only = False
        # Whether the call follows the exchange's request, as opposed to being part of the earlier history.
        self.is_current = position[1] != BEFORE_STEPS

    def attach_result(self, result: ResultPart, message: Message) -> None:
        if self.result is None or (self.result.is_observation and not result.is_observation):
            self.result, self.extra_fields = result, message.extra_fields
        elif result.failed and not self.result.failed:  # only some instrumentation layers record the flag
            self.result = self.result._replace(failed=True)


def find_references(exchange: Exchange, initial_messages: list[Message]) -> list[ToolCallReference]:
    collector, number = _ReferenceCollector(include_earlier_turns=exchange.number == 0), exchange.number
    collector.scan_history(initial_messages, None, (number, BEFORE_STEPS, PROMPT))
    history_length = len(slice_through_last_user(initial_messages))
    for reference in collector.references:
        reference.is_current = reference.position[-1] >= history_length
    calls = [step for step in exchange.steps if step.is_model_call]
    if parsed := exchange.parsed_input:
        messages = slice_through_last_user(parsed.messages) if any(call.reply for call in calls) else parsed.messages
        collector.scan_history(messages, None, (number, BEFORE_STEPS, PROMPT))
    for previous, step in zip([None, *calls], calls, strict=False):
        if previous is None or step.prompt is not previous.prompt:
            collector.scan_history(step.prompt, step, (number, step.index, PROMPT))
        if previous is None or not _is_duplicate_call(previous, step):
            collector.scan_reply(step, (number, step.index, REPLY))
    output_messages = exchange.parsed_output.messages if exchange.parsed_output else []
    for history in (output_messages, exchange.unwrapped_output.history):
        collector.scan_history(history, None, (number, AFTER_STEPS, PROMPT))
    return collector.references


def _is_duplicate_call(previous: Step, step: Step) -> bool:
    """Return whether two instrumentations recorded one model call: equal prompt lengths, results and tool calls."""
    if not step.prompt or step.inputs.value is None or len(step.prompt) != len(previous.prompt):
        return False
    pair = previous, step
    calls = [[(c.id, c.name, to_canonical_json(c.arguments)) for m in s.reply for c in m.calls] for s in pair]
    results = [[(result.id, result.value) for result in s.prompt[-1].results] for s in pair]
    return calls[0] == calls[1] and results[0] == results[1]


class _Scan:
    """The state of one pass over a message list. `pending` has the latest calls that have no result yet."""

    def __init__(self, is_reply: bool = False) -> None:
        self.is_reply = is_reply
        # Occurrences of each call or result key in a history. Unused for a reply, in which every call is new.
        self.key_counts: Counter[Any] = Counter()
        self.pending: dict[ToolCallReference, CallPart] = {}
        self.pending_by_id: defaultdict[str, list[ToolCallReference]] = defaultdict(list)
        self.is_collecting_calls = False


class _ReferenceCollector:
    def __init__(self, include_earlier_turns: bool) -> None:
        self.references: list[ToolCallReference] = []
        self._include_earlier_turns = include_earlier_turns
        self._by_key: defaultdict[object, list[ToolCallReference]] = defaultdict(list)
        self._by_id: defaultdict[str, list[ToolCallReference]] = defaultdict(list)
        self._history: list[Message] = []
        self._history_scan = _Scan()
        self._latest_references: list[ToolCallReference] = []
        self._orphan_result_counts: Counter[tuple[str, str]] = Counter()

    def scan_history(self, messages: list[Message], step: Step | None, position: Position) -> None:
        """Scan `messages`, or only the new suffix if the previous history is their prefix."""
        start = 0 if self._include_earlier_turns else len(slice_through_last_user(messages))
        previous, self._history = self._history, messages
        matches = (new is old or new.role == old.role == "system" for new, old in zip(messages, previous, strict=False))
        if start < len(previous) <= len(messages) and all(matches):
            start = len(previous)
        else:
            self._history_scan = _Scan()
        self._scan_suffix(messages, start, step, position, self._history_scan)

    def scan_reply(self, step: Step, position: Position) -> None:
        previous_count = len(self.references)
        self._scan_suffix(step.reply, 0, step, position, _Scan(is_reply=True))
        self._latest_references = self.references[previous_count:] or self._latest_references

    def _scan_suffix(self, messages: list[Message], start: int, step: Step | None, base: Position, scan: _Scan) -> None:
        if start >= len(messages):
            return
        result_ids = {str(result.id) for message in messages[start:] for result in message.results}
        for index, message in enumerate(messages[start:], start):
            is_model_turn = message.calls or (message.role == "assistant" and not message.results)
            if message.is_from_user or (is_model_turn and not scan.is_collecting_calls):
                scan.pending.clear()
                scan.pending_by_id.clear()
            scan.is_collecting_calls = not message.results and (scan.is_collecting_calls or bool(message.calls))
            for call in message.calls:
                if call.name:
                    reference = self._find_reference(call, scan) or self._add_reference(call, step, (*base, index))
                    scan.pending[reference] = call
                    scan.pending_by_id[str(call.id)].append(reference)
            for result in message.results:
                if result.is_observation and scan.is_reply:  # the model hallucinated it
                    continue
                if target := self._find_pending_call(result, scan, result_ids):
                    del scan.pending[target]
                    target.attach_result(result, message)
                elif target := self._resolve_orphan_result(result, scan, step, (*base, index)):
                    target.attach_result(result, message)

    def _find_reference(self, call: CallPart, scan: _Scan) -> ToolCallReference | None:
        """Return the reference that `call` repeats: the nth call with a key in a history is the nth one collected."""
        latest = same_id[-1] if (same_id := self._by_id.get(str(call.id))) else None
        if latest and call.is_resumed:
            return latest
        if scan.is_reply:
            # A stream recorder may log a call without arguments when it starts, and again when it is complete.
            if latest and latest.call.name == call.name and latest.call.arguments is latest.result is None:
                latest.call, latest.arguments_json = call, to_canonical_json(call.arguments)
                return latest
            return None
        keys, counts = _get_call_keys(call, to_canonical_json(call.arguments)), scan.key_counts
        counts.update(keys)
        return next((self._by_key[key][counts[key] - 1] for key in keys if counts[key] <= len(self._by_key[key])), None)

    def _add_reference(self, call: CallPart, step: Step | None, position: Position) -> ToolCallReference:
        reference = ToolCallReference(call, step, position)
        self.references.append(reference)
        for key in _get_call_keys(call, reference.arguments_json):
            self._by_key[key].append(reference)
        if call.id:
            self._by_id[str(call.id)].append(reference)
        return reference

    def _find_pending_call(self, result: ResultPart, scan: _Scan, result_ids: set[str]) -> ToolCallReference | None:
        """Match `result` by id. If the recorder dropped or rewrote the ids, use the first compatible pending call."""
        pending = scan.pending
        same_id = [ref for ref in scan.pending_by_id[str(result.id)] if ref in pending] if result.id else []
        if same_id:
            return next((ref for ref in same_id if result.name in (None, pending[ref].name)), same_id[0])
        if str(result.id) in self._by_id:
            return None
        unmatched = (ref for ref, call in pending.items() if not call.id or str(call.id) not in result_ids)
        return next((ref for ref in unmatched if result.name in (None, pending[ref].name)), None)

    def _resolve_orphan_result(
        self, result: ResultPart, scan: _Scan, step: Step | None, position: Position
    ) -> ToolCallReference | None:
        """Find or add a reference for a `result` with no pending call, as when a recorder logs only new messages."""
        if same_id := self._by_id.get(str(result.id)):
            return next((reference for reference in reversed(same_id) if reference.result is None), None)
        key = str(result.id), str(result.value)
        if not scan.is_reply:
            scan.key_counts[key] += 1
            if scan.key_counts[key] <= self._orphan_result_counts[key]:
                return None
        self._orphan_result_counts[key] += 1
        for reference in self._latest_references:
            if reference.result is None and result.name in (None, reference.call.name):
                return reference
        if any(reference.result and reference.result.value == result.value for reference in self._latest_references):
            return None
        reference = self._add_reference(CallPart(result.id, result.name, None, result.source), step, position)
        reference.is_result_only = True
        return reference


def _get_call_keys(call: CallPart, arguments_json: str) -> list[tuple[str, ...]]:
    """Return the lookup keys of `call`, most specific first."""
    name, call_id = str(call.name).strip("'"), str(call.id)  # a recorder may have stored the name's repr
    arguments_key = name, "", arguments_json
    return [(name, call_id, arguments_json), arguments_key, (name, call_id, "")] if call.id else [arguments_key]
