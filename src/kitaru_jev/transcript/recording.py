"""The structure of a recorded session: its nodes as a tree of ordered steps, divided into exchanges."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any, NamedTuple, Self

from kitaru.api_models.v1.session import SessionStatus
from kitaru.api_models.v1.session_node import NodeStatus, NodeType, SessionNodeResponse
from kitaru.task.evaluator import SessionView

from kitaru_jev.text import is_blank
from kitaru_jev.transcript.messages import Message
from kitaru_jev.transcript.parsing import payloads, rules
from kitaru_jev.transcript.parsing.message_lists import has_tool_calls, has_user_message
from kitaru_jev.transcript.parsing.wrappers import UnwrappedOutput, unwrap_output
from kitaru_jev.transcript.source import SESSION_INPUTS, SESSION_OUTPUTS, Located, Source, decode_attribute

_TURN_KEYS = {"inputs", "outputs", "source_trace_id"}


class Recording(NamedTuple):
    """The recorded data of one agent run. Only `inputs` and `outputs` are required."""

    inputs: Any
    outputs: Any
    nodes: Sequence[SessionNodeResponse] = ()
    failed: bool = False
    input_selector: str | None = None
    output_selector: str | None = None
    metadata: Any = None
    is_one_model_call: bool = False
    name_and_error: Sequence[str | None] = ()
    # Whether the importer reported spans whose parent is missing from the export.
    has_orphan_spans: bool = False

    @classmethod
    def from_view(cls, view: SessionView) -> Self:
        session = view.session
        return cls(
            session.inputs,
            session.outputs,
            view.nodes,
            failed=session.status != SessionStatus.COMPLETED,
            input_selector=session.input_text_selector,
            output_selector=session.output_text_selector,
            metadata=session.metadata,
            name_and_error=(session.name, session.error),
            has_orphan_spans="missing parent" in str(session.metadata.get("normalization_warnings")),
        )

    def list_payloads(self) -> list[Any]:
        """Return every recorded value. Masking scans them all: one may identify a credential that another repeats."""
        node_fields = ([n.inputs, n.outputs, n.attributes, n.metadata, n.model_params, n.error] for n in self.nodes)
        node_payloads = (payload for fields in node_fields for payload in fields if payload)
        return [self.inputs, self.outputs, self.metadata, *self.name_and_error, *node_payloads]


class Exchange:
    """One invocation of the agent: an input, the steps that processed it, and the output."""

    def __init__(self, number: int, inputs: Located, outputs: Located) -> None:
        self.number, self.inputs, self.outputs = number, inputs, outputs
        self.steps: list[Step] = []

    @cached_property
    def main_steps(self) -> list[Step]:
        """The steps that are not inside a tool or sub-agent call."""
        return [step for step in self.steps if not step.caller]

    @cached_property
    def input_span(self) -> Step | None:
        """If `inputs` is blank, the first span that has inputs and starts before any call."""
        for step in self.main_steps if is_blank(self.inputs.value) else ():
            if not step.is_span:
                break
            if not is_blank(step.inputs.value):
                return step
        return None

    @cached_property
    def parsed_input(self) -> payloads.ExtractedMessages | None:
        return payloads.find_messages(self.inputs)

    @cached_property
    def unwrapped_output(self) -> UnwrappedOutput:
        return unwrap_output(self.outputs)

    @cached_property
    def parsed_output(self) -> payloads.ExtractedMessages | None:
        return payloads.find_messages(self.unwrapped_output.answer)


def split_exchanges(recording: Recording, steps: list[Step]) -> list[Exchange]:
    """Split `recording` into at least one exchange, and assign each of `steps` to one by its trace id."""
    traces = _split_by_envelope(recording) or _split_by_root_span(recording, steps)
    exchanges = [exchange for _, exchange in traces] or [
        Exchange(0, Located(recording.inputs, SESSION_INPUTS), Located(recording.outputs, SESSION_OUTPUTS))
    ]
    by_trace_id = {trace_id: exchange for trace_id, exchange in traces if isinstance(trace_id, str)}
    current = exchanges[0]
    for step in steps:
        current = by_trace_id.get(step.node.trace_id or "", current)
        current.steps.append(step)
    for exchange in exchanges:
        # Importers copy the output from the root span, but only from the attributes that they support.
        match [step for step in exchange.steps if not step.parent]:
            case [root] if root.is_span and exchange.outputs.value is root.node.outputs is None:
                exchange.outputs = root.outputs
    return exchanges


class Step:
    """A node with its position in the tree. `caller` is the nearest enclosing tool or sub-agent call.

    A model call that encloses others is a second instrumentation layer or an agent loop. It counts as a span, and is
    the `outer_call` of its `inner_calls`.
    """

    def __init__(self, node: SessionNodeResponse, cache: payloads.ParseCache) -> None:
        self.node, self._cache = node, cache
        self.index = 0
        self.root = self
        self.parent: Step | None = None
        self.caller: Step | None = None
        self.outer_call: Step | None = None
        self.children: list[Step] = []
        self.inner_calls: list[Step] = []
        self.agent: str | None = None
        self.contains_model_call = False
        self.source = Source(node.id, "")
        self.attributes = list(_iter_attribute_groups(node)) if node.attributes else []
        self.inputs = self._resolve_payload(Located(node.inputs, Source(node.id, "/inputs")), rules.NODE_INPUTS)
        self.outputs = self._resolve_payload(Located(node.outputs, Source(node.id, "/outputs")), rules.NODE_OUTPUTS)
        names = (rules.NODE_TOOL.apply(group | {"node.name": node.name}, source) for group, source in self.attributes)
        self._tool_attribute = next((name.value for name in names if name and isinstance(name.value, str)), None)
        self.type = node.node_type
        if self._tool_attribute is not None and self.type != NodeType.SUBAGENT_CALL:
            self.type = NodeType.TOOL_CALL
        elif self.type == NodeType.SPAN:
            self.type = self.find_attribute(rules.NODE_TYPE) or NodeType.SPAN
        self.is_tool_call = self.type in (NodeType.TOOL_CALL, NodeType.SUBAGENT_CALL)

    @property
    def is_model_call(self) -> bool:
        return self.type == NodeType.LLM_CALL and not self.inner_calls

    @property
    def is_span(self) -> bool:
        return not self.is_tool_call and not self.is_model_call

    @property
    def has_failed(self) -> bool:
        if self.node.status == NodeStatus.FAILED or self.node.error:
            return True
        # With two instrumentation layers, only the outer one may record the error.
        return bool(self.is_model_call and self.outer_call and self.outer_call.node.error and not self.reply)

    @property
    def name(self) -> str:
        return self._tool_attribute or self.node.tool_name or self.node.subagent_id or self.node.name

    @property
    def tool_name(self) -> str:
        """`name` without the recorder's prefix or suffix, or "" if it does not identify the tool."""
        tool_name = rules.TOOL_NAMES.apply(self.name, self.source)
        return self.name if tool_name is None else tool_name

    @cached_property
    def prompt(self) -> list[Message]:
        """The prompt from the first of the inputs, the attributes and the enclosing step that has a user message."""
        prompt = payloads.parse_prompt(self.inputs, self._cache)
        if has_user_message(prompt):
            return prompt
        attribute = self.find_attribute(rules.NODE_PROMPT)
        fallback = payloads.parse_prompt(attribute, self._cache) if attribute else []
        if not has_user_message(fallback):
            if self.outer_call and self.outer_call.inner_calls[0] is self:
                fallback = self.outer_call.prompt
            elif self.inputs.value is None and self.parent and self.parent.is_span:
                fallback = self.parent.input_messages
        return fallback if not prompt or has_user_message(fallback) else prompt

    @cached_property
    def input_messages(self) -> list[Message]:
        return extracted.messages if (extracted := payloads.find_messages(self.inputs)) else []

    @cached_property
    def recorded_reply(self) -> list[Message] | None:
        """The reply in this node's outputs or attributes, or None if its format is unrecognised."""
        reply = payloads.parse_reply(self.outputs)
        # A string output may be only the recorder's rendering of the messages.
        if (not reply or isinstance(self.outputs.value, str)) and (attribute := self.find_attribute(rules.NODE_REPLY)):
            reply = payloads.parse_reply(attribute) or reply
        if reply and has_user_message(reply):  # the output repeats the prompt before the reply
            return reply[sum(takewhile(bool, map(Message.is_duplicate_of, reply, self.prompt, strict=False))) :]
        return reply

    @cached_property
    def reply(self) -> list[Message]:
        """`recorded_reply`, or the reply of `outer_call` if that is more complete."""
        reply, outer = self.recorded_reply or [], self.outer_call
        if outer is None or outer.inner_calls[-1] is not self:
            return reply
        is_missing_calls = len(outer.inner_calls) == 1 and has_tool_calls(outer.reply) and not has_tool_calls(reply)
        return outer.reply if is_missing_calls or not reply else reply

    def find_attribute[T](self, registry: rules.RuleRegistry[T]) -> T | None:
        for group, source in self.attributes:
            if attribute := registry.apply(group, source):
                return attribute
        return None

    def _resolve_payload(self, payload: Located, registry: rules.PathRegistry) -> Located:
        """Fall back to the attributes, where importers leave the payloads of conventions that they do not support."""
        attribute = self.find_attribute(registry) if is_blank(payload.value) else None
        return decode_attribute(attribute) if attribute else payload


def build_steps(nodes: Sequence[SessionNodeResponse]) -> list[Step]:
    """Return a linked step for each of `nodes`, sorted by start time. Nodes without `started_at` come last."""
    cache: payloads.ParseCache = {}
    steps = sorted((Step(node, cache) for node in nodes), key=_get_start_time)
    if not any(step.type == NodeType.LLM_CALL for step in steps):
        for step in filter(_is_untyped_model_call, steps):
            step.type = NodeType.LLM_CALL
    _link_steps(steps)
    steps = [step for _, tied_steps in groupby(steps, _get_start_time) for step in _break_ties(list(tied_steps))]
    for index, step in enumerate(steps):
        step.index = index
    return steps


def _split_by_envelope(recording: Recording) -> list[tuple[Any, Exchange]]:
    """Return (trace id, exchange) pairs from `inputs["turns"]`, where Kitaru's importers list a session's traces."""
    entries = recording.inputs.get("turns") if isinstance(recording.inputs, dict) else None
    if not entries or not isinstance(entries, list) or "schema_version" not in recording.inputs:
        return []
    if not all(isinstance(entry, dict) and entry.keys() & _TURN_KEYS for entry in entries):
        return []
    turns = [Located(entry, SESSION_INPUTS / "turns" / number) for number, entry in enumerate(entries)]
    exchanges = [Exchange(number, turn / "inputs", turn / "outputs") for number, turn in enumerate(turns)]
    # If the last turn has no output, an importer may use an earlier turn's as the session output.
    if recording.outputs is not None and all(recording.outputs != e.outputs.value for e in exchanges[:-1]):
        exchanges[-1].outputs = Located(recording.outputs, SESSION_OUTPUTS)
    return [(turn.value.get("source_trace_id"), exchange) for turn, exchange in zip(turns, exchanges, strict=True)]


def _split_by_root_span(recording: Recording, steps: list[Step]) -> list[tuple[Any, Exchange]]:
    roots = [step for step in steps if not step.parent and step.node.node_type == NodeType.SPAN and step.node.trace_id]
    if len(roots) < 2 or len({r.node.trace_id for r in roots}) < len(roots) or roots[0].node.inputs != recording.inputs:
        return []
    exchanges = [Exchange(number, root.inputs, root.outputs) for number, root in enumerate(roots)]
    if recording.outputs is not None:
        exchanges[-1].outputs = Located(recording.outputs, SESSION_OUTPUTS)
    return [(root.node.trace_id, exchange) for root, exchange in zip(roots, exchanges, strict=True)]


def _iter_attribute_groups(node: SessionNodeResponse) -> Iterator[tuple[dict[str, Any], Source]]:
    """Yield `node.attributes` and each object in it: importers nest a span's attributes under the importer's name."""
    attributes, source = node.attributes, Source(node.id, "/attributes")
    if isinstance(attributes, dict):
        yield attributes, source
        for key in sorted([key for key, value in attributes.items() if isinstance(value, dict)]):
            yield attributes[key], source / key


def _is_untyped_model_call(step: Step) -> bool:
    """Return whether `step` is a span with messages as input and a provider response as output."""
    output = step.outputs.value
    response = output[0] if isinstance(output, list) and output else output
    return step.is_span and bool(rules.RESPONSES.apply(response, step.source)) and bool(step.input_messages)


def _get_start_time(step: Step) -> float:
    return step.node.started_at.timestamp() if step.node.started_at else float("inf")


def _break_ties(steps: list[Step]) -> list[Step]:
    """Among `steps` with equal start times, sort the model calls of each conversation by history length."""
    indexes_by_request: dict[str, list[int]] = {}
    for index, step in enumerate(steps) if len(steps) > 1 else ():
        if step.is_model_call and (request := next((m for m in step.prompt if m.is_from_user), None)):
            indexes_by_request.setdefault(str(request.content), []).append(index)
    ordered = steps.copy()
    for indexes in indexes_by_request.values():
        calls = sorted((steps[i] for i in indexes), key=lambda call: sum(m.role == "assistant" for m in call.prompt))
        for index, call in zip(indexes, calls, strict=True):
            ordered[index] = call
    return ordered


def _link_steps(steps: list[Step]) -> None:
    node_ids = {step.node.external_id for step in steps}
    children_by_id: dict[str | None, list[Step]] = {}
    for step in steps:
        parent_id = step.node.parent_external_id
        children_by_id.setdefault(parent_id if parent_id in node_ids else None, []).append(step)
    queue = children_by_id.pop(None, [])
    for step in queue:  # breadth-first, so a deep tree cannot exceed the recursion limit
        if step.node.node_type == NodeType.SPAN and (agent := step.find_attribute(rules.NODE_AGENT)):
            step.agent = agent.value if isinstance(agent.value, str) else step.agent
        is_model_call = step.is_model_call
        if is_model_call and step.caller:
            step.caller.contains_model_call = True
        step.children = children_by_id.pop(step.node.external_id, [])
        for child in step.children:
            child.root, child.parent, child.agent = step.root, step, step.agent
            child.caller = step if step.is_tool_call else step.caller
            child.outer_call = None if step.is_tool_call else step if is_model_call else step.outer_call
        queue += step.children
    # Collect first: appending to `inner_calls` changes `is_model_call`.
    for outer_call, step in [(step.outer_call, step) for step in steps if step.outer_call and step.is_model_call]:
        outer_call.inner_calls.append(step)
