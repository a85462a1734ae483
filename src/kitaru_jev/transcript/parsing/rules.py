"""The registries that dialects extend. A rule matches a value by an exact tag or key, and otherwise returns None."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from kitaru.api_models.v1.session_node import NodeType

from kitaru_jev.transcript.messages import Message, Part, Role
from kitaru_jev.transcript.source import Located, Source

type Rule[T] = Callable[[Any, Source], T | None]
type RuleDecorator[T] = Callable[[Rule[T]], Rule[T]]


class RuleRegistry[T]:
    """The rules that produce a `T`. Rules for the same tag, key or type run in registration order."""

    def __init__(self) -> None:
        self.by_tag: dict[str, dict[str, list[Rule[T]]]] = {}
        self.by_key: dict[str, list[Rule[T]]] = {}
        self.by_type: dict[type, list[Rule[T]]] = {}

    def register_by_tag(self, key: str, *tags: str) -> RuleDecorator[T]:
        """Register a rule for objects whose field `key` equals one of `tags`."""
        return _create_decorator([self.by_tag.setdefault(key, {}).setdefault(tag, []) for tag in tags])

    def register_by_key(self, *keys: str) -> RuleDecorator[T]:
        """Register a rule for objects in which one of `keys` is not null."""
        return _create_decorator([self.by_key.setdefault(key, []) for key in keys])

    def register_by_type(self, value_type: type) -> RuleDecorator[T]:
        """Register a rule for every value of `value_type`, which is `str` or `list`."""
        return _create_decorator([self.by_type.setdefault(value_type, [])])

    def register_constant(self, text: str, result: T) -> None:
        """Register a rule that maps the string `text` to `result`."""
        self.register_by_type(str)(lambda value, _: result if value == text else None)

    def apply(self, value: Any, source: Source) -> T | None:
        """Return the result of the first rule that matches `value`: tag rules first, then key rules by sorted key."""
        if not isinstance(value, dict):
            return _apply_rules(self.by_type.get(type(value), ()), value, source)
        for key, by_tag in self.by_tag.items():
            is_tagged = key in value and isinstance(tag := value[key], str) and tag in by_tag
            if is_tagged and (result := _apply_rules(by_tag[tag], value, source)) is not None:
                return result
        if self.by_key.keys().isdisjoint(value):
            return None
        for key in sorted(value.keys() & self.by_key.keys()):
            if value[key] is not None and (result := _apply_rules(self.by_key[key], value, source)) is not None:
                return result
        return None


class PathRegistry(RuleRegistry[Located]):
    """Rules that return a nested field of an object."""

    def register_path(self, key: str, *nested_keys: str) -> None:
        @self.register_by_key(key)
        def resolve_path(container: dict[str, Any], source: Source) -> Located | None:
            field = Located(container, source) / key
            for nested_key in nested_keys:
                field /= nested_key
            return None if field.value is None else field


class MessageRegistry(RuleRegistry[list[Message]]):
    """Rules that return messages. `apply` sets `Message.raw`, so that fields which a rule skips can be reported."""

    def apply(self, value: Any, source: Source) -> list[Message] | None:
        messages = super().apply(value, source)
        if messages and len(messages) == 1:
            messages[0].raw = Located(value, source)
        return messages


class RunResult(NamedTuple):
    """A framework's result object. `known_fields` are the other fields that its type declares."""

    answer: Located
    known_fields: Collection[str]
    history: Sequence[Message] = ()
    answer_tool: str | None = None


class ToolWrapper(NamedTuple):
    """A wrapper around the tool result `value`. It is removed only if its other fields are known and have no free text.

    The framework does not send `hidden_fields` to the model, and `duplicate_fields` repeat the call or its result.
    """

    value: Any
    known_fields: Collection[str] = ()
    failed: bool = False
    tool: Any = None
    hidden_fields: Collection[str] = ()
    duplicate_fields: Collection[str] = ()


class TruncationMarker(NamedTuple):
    """A recorder's marker for a dropped or truncated value. `retained` is the portion that was recorded, if any."""

    retained: Any
    reason: str


# Messages
PARTS = RuleRegistry[list[Part]]()
MESSAGES = MessageRegistry()
ROLES: dict[str, Role] = {}
# The parser of each message field that contains parts.
MESSAGE_FIELDS: dict[str, Callable[[Any, Source], list[Part]]] = {}
# Metadata fields of a message or a text part, which are not reported as left out.
IGNORED_FIELDS: set[str] = set()
# Reasoning and tool calls embedded in an assistant's text.
INLINE_PARTS = RuleRegistry[list[Part]]()

# Model requests and responses
PROMPTS, SYSTEM_PROMPTS = PathRegistry(), PathRegistry()
SETTING_FIELDS: set[str] = set()
RESPONSES = RuleRegistry[list[Message]]()
TOKEN_COUNT_FIELDS: set[str] = set()

# Agent outputs. `STATE_FIELDS` are a framework's internal fields next to the messages in its state.
RUN_RESULTS = RuleRegistry[RunResult]()
STATE_FIELDS: set[str] = set()

# Tools
TOOL_ARGUMENTS = RuleRegistry[Located]()
TOOL_RESULTS = RuleRegistry[ToolWrapper]()
# Maps a tool that submits the final answer to the argument that contains it, or to "" for all arguments.
ANSWER_TOOLS = RuleRegistry[str]()
# Maps a node name to the tool name, or to "" if the recorder uses that node name for every tool.
TOOL_NAMES = RuleRegistry[str]()

# Node attributes
NODE_INPUTS, NODE_OUTPUTS, NODE_SPEAKER, NODE_AGENT = (PathRegistry() for _ in range(4))
NODE_PROMPT, NODE_REPLY, NODE_SYSTEM_PROMPT, NODE_TOOL, NODE_CALL_ID = (PathRegistry() for _ in range(5))
NODE_TYPE = RuleRegistry[NodeType]()

# Incomplete recordings. `DROPPED_STEPS` maps attributes or metadata to the description of a gap.
TRUNCATION_MARKERS = RuleRegistry[TruncationMarker]()
DROPPED_STEPS = RuleRegistry[str]()


def register_wrapper_key(key: str) -> None:
    """Unwrap each agent output and tool result that is an object whose only field is `key`."""

    @RUN_RESULTS.register_by_key(key)
    def unwrap_output(fields: dict[str, Any], source: Source) -> RunResult | None:
        return RunResult(Located(fields, source) / key, ()) if len(fields) == 1 else None

    @TOOL_RESULTS.register_by_key(key)
    def unwrap_result(fields: dict[str, Any], source: Source) -> ToolWrapper | None:
        return ToolWrapper(fields[key], {key}) if len(fields) == 1 else None


def register_error_text(is_error: Callable[[str], bool]) -> None:
    """Mark a tool result as failed if it is a string that satisfies `is_error`."""
    TOOL_RESULTS.register_by_type(str)(lambda text, _: ToolWrapper(text, failed=True) if is_error(text) else None)


def _create_decorator[T](rule_lists: list[list[Rule[T]]]) -> RuleDecorator[T]:
    def register_rule(rule: Rule[T]) -> Rule[T]:
        for rule_list in rule_lists:
            rule_list.append(rule)
        return rule

    return register_rule


def _apply_rules[T](rules: Sequence[Rule[T]], value: Any, source: Source) -> T | None:
    for rule in rules:
        if (result := rule(value, source)) is not None:
            return result
    return None
