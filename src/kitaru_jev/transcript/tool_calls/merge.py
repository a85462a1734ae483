"""Pair each tool execution in the nodes with the call that requested it, and merge both into `ToolCall` events."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any, NamedTuple

from kitaru.api_models.v1.session_node import NodeStatus, NodeType

from kitaru_jev.text import is_blank
from kitaru_jev.transcript.extraction.answer import is_answer_tool
from kitaru_jev.transcript.extraction.conversation import Conversation
from kitaru_jev.transcript.model import BEFORE_STEPS, REPLY, Position, ToolCall, TranscriptNote
from kitaru_jev.transcript.parsing.rules import NODE_CALL_ID
from kitaru_jev.transcript.parsing.wrappers import ToolResult, unwrap_arguments, unwrap_result
from kitaru_jev.transcript.recording import Exchange, Step
from kitaru_jev.transcript.source import Located, decode_json, to_canonical_json
from kitaru_jev.transcript.tool_calls.references import ToolCallReference, find_references

FAILED_ERROR = "The call failed."
NO_RESULT_ERROR = "No result was recorded, so the call may not have run."


def list_tool_calls(
    exchange: Exchange, conversation: Conversation, main_agent_name: str | None, left_out: list[TranscriptNote]
) -> list[tuple[Position, ToolCall]]:
    """Return each tool call of `exchange` once, and append to `left_out` the data that no call includes."""
    references = find_references(exchange, conversation.initial_messages)
    executions = find_executions(exchange.steps, references)
    node_positions = {execution.reference: _get_position(execution, exchange) for execution in executions}
    has_unpaired_nodes = None in node_positions
    calls, next_position, earliest_positions = [], None, _compute_earliest_positions(references, node_positions)
    for reference in reversed(references):
        if reference in node_positions:
            next_position = min(next_position or node_positions[reference], node_positions[reference])
        elif not reference.name and reference.result and (reference.result.is_observation or has_unpaired_nodes):
            left_out.append(TranscriptNote("a result whose call is not named", reference.result.source))
        else:
            # A call without a node sorts before the next call that has one.
            position = earliest_positions[reference]
            if next_position and next_position < position:
                position = *next_position[:2], -1
            calls.append((position, _convert_reference(reference, main_agent_name, left_out)))
    calls.reverse()
    calls += [(_get_position(e, exchange), _convert_execution(e, main_agent_name, left_out)) for e in executions]
    return [entry for entry in calls if not _is_answer_submission(entry[1], exchange, conversation.answer.value)]


class Execution:
    """One execution of a tool, recorded by `step` and its nested `layers`. `name` is "" if no node names the tool."""

    def __init__(self, step: Step) -> None:
        self.step, self.layers = step, [step]
        self.arguments, self.result = unwrap_arguments(step.inputs), unwrap_result(step.outputs)
        self.name = step.tool_name or str(self.result.tool or "")
        self.call_id = str(call_id.value) if (call_id := step.find_attribute(NODE_CALL_ID)) else step.node.external_id
        self.reference: ToolCallReference | None = None

    @cached_property
    def arguments_json(self) -> str:
        return to_canonical_json(self.arguments)

    @property
    def name_tokens(self) -> frozenset[str]:
        return _tokenize_name(self.name)

    @property
    def failed_layer(self) -> Step | None:
        return next((layer for layer in self.layers if layer.has_failed), None)

    @property
    def has_finished(self) -> bool:
        return self.result.value is not None or self.failed_layer is not None

    @property
    def is_request_node(self) -> bool:
        """Whether the node appears to record only the model's request for the call."""
        return not self.has_finished and self.step.parent is not None and self.step.parent.type == NodeType.LLM_CALL

    def merge_duplicate(self, other: Execution) -> None:
        self.layers += other.layers
        self.name = self.name or other.name
        if is_blank(self.arguments):
            self.arguments, self.arguments_json = other.arguments, other.arguments_json
        failed = self.result.failed or other.result.failed
        self.result = (other.result if self.result.value is None else self.result)._replace(failed=failed)


class PairingRule(NamedTuple):
    """Pairs on equal keys. `get_execution_keys` also receives the referenced tool names that match the execution's."""

    get_reference_key: Callable[[ToolCallReference], Hashable]
    get_execution_keys: Callable[[Execution, list[str]], Sequence[Hashable]]


# Applied in order. Equal arguments never pair different names: `find_order` and `issue_refund` take the same order id.
PAIRING_RULES = {
    "by id": PairingRule(
        lambda ref: (ref.name, str(ref.call.id)), lambda e, names: [(name, e.call_id) for name in (*names, "")]
    ),
    "by name and arguments": PairingRule(
        lambda ref: (ref.name, ref.arguments_json), lambda e, names: [(name, e.arguments_json) for name in names]
    ),
    "by arguments, for a node without a name": PairingRule(
        lambda ref: ref.is_current and ref.arguments_json, lambda e, _: [] if e.name else [e.arguments_json]
    ),
    # A call from an earlier turn with different arguments is a different call.
    "by name": PairingRule(
        lambda ref: (ref.name, ref.is_current),
        lambda e, names: [(n, current) for current in (True, False) for n in names if current or is_blank(e.arguments)],
    ),
    "in order, for a node without a name": PairingRule(
        lambda ref: ref.is_current and bool(ref.name), lambda e, _: [] if e.name else [True]
    ),
    "by result, for a result without a name": PairingRule(
        lambda ref: None if ref.name else _get_result_json(ref), lambda e, _: [to_canonical_json(e.result.value)]
    ),
}


def find_executions(steps: list[Step], references: list[ToolCallReference]) -> list[Execution]:
    """Return each execution in `steps` once, with `reference` set if one of `references` matches it."""
    executions = _merge_layers([Execution(step) for step in steps if step.is_tool_call])
    unpaired = [ref for ref in _pair_executions(executions, references) if ref.is_current and ref.name]
    executions = _merge_request_nodes(executions)
    # A tool that is traced as a plain function produces a span with the tool's name.
    if token_sets := {_tokenize_name(reference.name) for reference in unpaired} - {frozenset()}:
        excluded = {layer for execution in executions for layer in execution.layers}
        for reference in unpaired:  # a span that encloses the requesting model call is the agent's, whatever its name
            step = reference.step
            while step and step not in excluded:
                excluded.add(step)
                step = step.parent
        spans = (step for step in steps if step.type == NodeType.SPAN and step not in excluded)
        tool_spans = (span for span in spans if any(tokens <= _tokenize_name(span.name) for tokens in token_sets))
        candidates = _merge_layers([Execution(span) for span in tool_spans])
        _pair_executions(candidates, unpaired)
        executions += [execution for execution in candidates if execution.reference]
    return executions


def _compute_earliest_positions(
    references: list[ToolCallReference], node_positions: dict[ToolCallReference | None, Position]
) -> dict[ToolCallReference, Position]:
    """Position each call at its message, or after the nodes of the calls that precede it in that message."""
    earliest_positions = {}
    for position, group in groupby(references, lambda reference: reference.position):
        for reference in group:
            earliest_positions[reference] = position
            if reference in node_positions:
                position = max(position, (*node_positions[reference], 0))
    return earliest_positions


def _get_position(execution: Execution, exchange: Exchange) -> Position:
    """Use the node's position, or the reference's if the call is in the initial messages or has no real start time."""
    reference, step = execution.reference, execution.step
    # A recorder that logs a call retroactively gives it the start time of the root span.
    is_untimed = step.parent and step.parent.is_span and step.node.started_at == step.root.node.started_at
    if reference and (reference.position[1] == BEFORE_STEPS or (is_untimed and reference.step and not step.children)):
        return *reference.position, step.index
    return exchange.number, step.index, REPLY


def _is_answer_submission(call: ToolCall, exchange: Exchange, answer: Any) -> bool:
    # LangChain submits a structured response through a tool that is named after the schema.
    structured = answer.get("structured_response") if isinstance(answer, dict) else None
    is_answer = is_answer_tool(call.tool, exchange) or (structured is not None and call.arguments == structured)
    return is_answer and call.error in (None, NO_RESULT_ERROR)


def _convert_execution(execution: Execution, main_agent_name: str | None, left_out: list[TranscriptNote]) -> ToolCall:
    step, reference, result = execution.step, execution.reference, execution.result
    message_result = _get_message_result(reference, left_out if is_blank(result.value) else [])
    left_out += result.left_out
    value = result.value
    if message_result and _is_redundant(value, message_result.value):
        value = message_result.value
    error = (layer.node.error or "").strip() if (layer := execution.failed_layer) else None
    if layer or result.failed or (message_result and message_result.failed):
        error = error or FAILED_ERROR
    elif step.node.status == NodeStatus.IN_PROGRESS and value is None:
        error = NO_RESULT_ERROR
    name = reference.name if reference and reference.name else execution.name or step.name
    agent = _get_sub_agent(step, main_agent_name)
    return ToolCall(name, _select_arguments(execution), value, error, agent, step.source)


def _convert_reference(ref: ToolCallReference, main_agent_name: str | None, left_out: list[TranscriptNote]) -> ToolCall:
    result = _get_message_result(ref, left_out)
    error = NO_RESULT_ERROR if result is None else FAILED_ERROR if result.failed else None
    agent = _get_sub_agent(ref.step, main_agent_name) if ref.step else None
    arguments = decode_json(ref.call.arguments)
    return ToolCall(ref.name or "unknown", arguments, result and result.value, error, agent, ref.call.source)


def _get_message_result(reference: ToolCallReference | None, left_out: list[TranscriptNote]) -> ToolResult | None:
    """Return the result of `reference` as the model received it."""
    if reference is None or reference.result is None:
        return None
    result = unwrap_result(Located(reference.result.value, reference.result.source))
    left_out += result.left_out
    left_out += [TranscriptNote(f"the field {field.name!r}", field.source) for field in reference.extra_fields]
    return result._replace(failed=result.failed or reference.result.failed)


def _is_redundant(node_result: Any, message_result: Any) -> bool:
    """Return whether `node_result` is blank or only wraps `message_result`."""
    if not isinstance(node_result, dict) or node_result == message_result:
        return is_blank(node_result)
    values = [value for value in node_result.values() if not is_blank(value) and value != "success"]
    return [decode_json(value) for value in values] == [message_result]


def _select_arguments(execution: Execution) -> Any:
    """Return the node's arguments, or the model's if the recorder only restructured them."""
    executed = execution.arguments
    if execution.reference is None or execution.reference.is_result_only:
        return executed
    requested = decode_json(execution.reference.call.arguments)
    if isinstance(executed, dict) and isinstance(requested, dict) and executed.keys() == requested.keys():
        return executed
    is_equivalent = is_blank(executed) or Counter(_iter_scalars(executed)) == Counter(_iter_scalars(requested))
    return requested if is_equivalent else executed


def _iter_scalars(value: Any) -> Iterator[Any]:
    value = decode_json(value)
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_scalars(item)
    elif value is not None:
        yield value


def _get_sub_agent(step: Step, main_agent_name: str | None) -> str | None:
    """Return the name of the sub-agent that `step` belongs to, or None for the main agent."""
    if step.type == NodeType.TOOL_CALL and step.node.subagent_id:
        return step.node.subagent_id
    if caller := step.caller:
        if agent_type := (caller.inputs / "subagent_type").value:  # the Claude Agent SDK has one tool for all agents
            return str(agent_type)
        if caller.contains_model_call or caller.type == NodeType.SUBAGENT_CALL:
            return caller.tool_name or caller.name
    return step.agent if step.agent != main_agent_name else None


@lru_cache(maxsize=4096)
def _tokenize_name(name: str) -> frozenset[str]:
    """Split `name` at the separators in `tool: shop/refund`, `mcp__shop__refund` and `refund.execute`."""
    return frozenset(re.split(r"__|[\s/:.']", name.lower().removeprefix("transfer_to_"))) - {"", "mcp", "tool"}


def _is_same_tool(first_name: str, second_name: str) -> bool:
    shorter, longer = sorted((_tokenize_name(first_name), _tokenize_name(second_name)), key=len)
    return first_name == second_name or (bool(shorter) and shorter <= longer)


def _merge_layers(executions: list[Execution]) -> list[Execution]:
    """Merge into each execution the child nodes that record the same call again."""
    by_step, merged = {execution.step: execution for execution in executions}, set[Step]()
    for execution in executions:
        for layer in execution.layers if execution.step not in merged else ():  # `layers` grows during iteration
            for child in layer.children:
                inner = by_step.get(child)
                if inner and child not in merged and _is_layer(execution, inner):
                    execution.merge_duplicate(inner)
                    merged.add(child)
                elif not inner and child.is_span and frozenset() < execution.name_tokens <= _tokenize_name(child.name):
                    execution.layers.append(child)
    return [execution for execution in executions if execution.step not in merged]


def _is_layer(outer: Execution, inner: Execution) -> bool:
    if outer.name and inner.name and not _is_same_tool(inner.name, outer.name):
        return False
    return inner.arguments_json == outer.arguments_json or is_blank(inner.arguments) or is_blank(outer.arguments)


def _merge_request_nodes(executions: list[Execution]) -> list[Execution]:
    """Some recorders add a node for the model's request as well as one for the execution. Merge the two."""
    if all(execution.reference for execution in executions):
        return executions
    paired = {(e.name_tokens, e.arguments_json): e for e in executions if e.reference}
    unique = []
    for execution in executions:
        original = None if execution.reference else paired.get((execution.name_tokens, execution.arguments_json))
        if original and not (original.has_finished and execution.has_finished):
            original.merge_duplicate(execution)
        else:
            unique.append(execution)
    return unique


def _pair_executions(executions: list[Execution], references: list[ToolCallReference]) -> list[ToolCallReference]:
    """Set `reference` on `executions`, latest first, and return the `references` that remain unpaired."""
    referenced_names = {reference.name for reference in references if reference.name}
    matching_names = {
        name: [name] if name in referenced_names else sorted(n for n in referenced_names if _is_same_tool(name, n))
        for name in {execution.name for execution in executions}
    }
    unpaired, pending = dict.fromkeys(references), executions[::-1]
    pending.sort(key=lambda execution: execution.is_request_node)
    for rule in PAIRING_RULES.values():
        by_key = defaultdict(list)
        for reference in unpaired if pending else ():
            by_key[rule.get_reference_key(reference)].append(reference)
        for execution in pending if unpaired else ():
            keys = rule.get_execution_keys(execution, matching_names[execution.name])
            if candidates := next(filter(None, map(by_key.get, keys)), None):
                while len(candidates) > 1 and _is_unexecuted_retry(candidates[-1], candidates[-2], execution):
                    candidates.pop()
                if not _is_earlier_call(candidates[-1], execution):
                    execution.reference = candidates.pop()
                    del unpaired[execution.reference]
        pending = [execution for execution in pending if not execution.reference]
    return list(unpaired)


def _is_unexecuted_retry(later: ToolCallReference, earlier: ToolCallReference, execution: Execution) -> bool:
    """Return whether `later` repeats the request after `execution`, and was denied or interrupted."""
    if later.result is None:
        return later.position[1] > execution.step.index
    return _has_same_result(earlier, execution) and not _has_same_result(later, execution)


def _is_earlier_call(reference: ToolCallReference, execution: Execution) -> bool:
    """Return whether `reference` is a separate call: it is from an earlier turn and has a different result."""
    result = reference.result
    if reference.is_current or result is None or not execution.has_finished or reference.call.id == execution.call_id:
        return False
    return not _has_same_result(reference, execution) and not (result.failed and execution.failed_layer)


def _has_same_result(reference: ToolCallReference, execution: Execution) -> bool:
    return _get_result_json(reference) == to_canonical_json(execution.result.value)


def _get_result_json(reference: ToolCallReference) -> str | None:
    result = reference.result
    return to_canonical_json(unwrap_result(Located(result.value, result.source)).value) if result else None
