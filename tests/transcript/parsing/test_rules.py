"""Every rule is covered: disabling it changes the state of at least one example."""

import json
from collections import defaultdict
from copy import deepcopy

import pytest
from support import ROOT, make_assistant_message, make_system_message, make_user_message
from transcript.dialects.examples import (
    ARGS,
    FAILED_CALL,
    NO_RESULT_ERROR,
    OPENAI_CALL,
    REPLY,
    REQUEST,
    SUCCESSFUL_CALL,
    SYSTEM_PROMPT,
    TOOL_OUTPUT,
    load_dialect_examples,
    make_example,
    make_span,
    parametrize_examples,
    summarize_state,
)

from kitaru_jev.storage.sessions.readers import read_session_files
from kitaru_jev.transcript.extraction import answer, conversation, system_prompt
from kitaru_jev.transcript.messages import ExtraField
from kitaru_jev.transcript.parsing import rules
from kitaru_jev.transcript.tool_calls.merge import PAIRING_RULES

REGISTRIES = {name: value for name, value in vars(rules).items() if isinstance(value, rules.RuleRegistry)}
# Each table of named rules, with a stub that behaves like a rule that does not apply.
RULE_TABLES = {
    "MESSAGE_FIELDS": (rules.MESSAGE_FIELDS, lambda value, source: [ExtraField("field", value, source)]),
    "REQUEST_RULES": (conversation.REQUEST_RULES, lambda context: []),
    "ANSWER_RULES": (answer.ANSWER_RULES, lambda context: None),
    "SYSTEM_PROMPT_RULES": (system_prompt.SYSTEM_PROMPT_RULES, lambda exchanges: ()),
    "PAIRING_RULES": (PAIRING_RULES, lambda execution, names: ()),
}
KEY_COLLECTIONS = "IGNORED_FIELDS", "SETTING_FIELDS", "STATE_FIELDS", "TOKEN_COUNT_FIELDS", "ROLES"

CALL_MESSAGE = make_assistant_message("Let me look.", tool_calls=[OPENAI_CALL])
TWO_CALLS = {
    "outputs": make_assistant_message(None, tool_calls=[{"name": "track", "args": {"parcel": n}} for n in (12, 13)])
}
ONE_EXECUTED_CALL = [SUCCESSFUL_CALL, ("track", {"parcel": 13}, None, NO_RESULT_ERROR)]
TOOL_NODE = {"tool_name": "track", "inputs": ARGS, "outputs": TOOL_OUTPUT}
SECOND_TURN = [make_user_message(REQUEST), make_assistant_message("Which?"), make_user_message("The red one")]
# Examples for the named rules that no dialect example covers.
EXAMPLES = {
    "request only in the output": make_example(None, [make_user_message(REQUEST), make_assistant_message(REPLY)]),
    "failed session": make_example(
        outputs="No route", nodes=[make_span({}, error="No route")], session_fields={"error": "No route"}, answer=None
    ),
    "earlier turn's output": make_example(
        outputs="Which?",
        nodes=[
            {"inputs": SECOND_TURN[:1], "outputs": SECOND_TURN[1]},
            {"inputs": SECOND_TURN, "outputs": make_assistant_message(REPLY)},
        ],
        request=[REQUEST, "The red one"],
        conversation=[REQUEST, "Which?", "The red one", REPLY],
    ),
    "trace without its root": make_example(
        outputs=TOOL_OUTPUT,
        nodes=[TOOL_NODE, {"outputs": make_assistant_message(REPLY)}],
        session_fields={"metadata": {"normalization_warnings": ["Run '1' references a missing parent"]}},
        calls=[SUCCESSFUL_CALL],
    ),
    "spans without model calls": make_example(
        None, None, [make_span({}, inputs=REQUEST, outputs="Draft"), make_span({}, outputs=REPLY)]
    ),
    "concatenated replies": make_example(
        outputs=f"Let me look.{REPLY}",
        nodes=[{"outputs": CALL_MESSAGE}, TOOL_NODE, {"outputs": make_assistant_message(REPLY)}],
        calls=[SUCCESSFUL_CALL],
        conversation=[REQUEST, "Let me look.", REPLY],
    ),
    "JSON reply with the shape of a message": make_example(
        outputs=make_assistant_message(REPLY),
        nodes=[{"outputs": make_assistant_message(json.dumps(make_assistant_message(REPLY)))}],
        answer=make_assistant_message(REPLY),
        conversation=[REQUEST, json.dumps(make_assistant_message(REPLY))],
    ),
    "selector": make_example(outputs={"reply": REPLY}, session_fields={"output_text_selector": "/reply"}),
    "tool's result as the output": make_example(
        outputs=TOOL_OUTPUT,
        nodes=[{"outputs": CALL_MESSAGE}, TOOL_NODE],
        calls=[SUCCESSFUL_CALL],
        answer="Let me look.",
    ),
    "system prompt in a span": make_example(
        nodes=[make_span({}, inputs=[make_system_message(SYSTEM_PROMPT), make_user_message(REQUEST)])],
        system_prompt=SYSTEM_PROMPT,
    ),
    "system prompt in a sub-agent": make_example(
        nodes=[
            TOOL_NODE,
            {"inputs": [make_system_message(SYSTEM_PROMPT), make_user_message("Look")], "parent_external_id": "0"},
        ],
        system_prompt=SYSTEM_PROMPT,
        calls=[SUCCESSFUL_CALL],
    ),
    "one of two calls executed": make_example(nodes=[TWO_CALLS, TOOL_NODE], calls=ONE_EXECUTED_CALL),
    "one of two calls executed by an unnamed node": make_example(
        nodes=[TWO_CALLS, TOOL_NODE | {"tool_name": "ai.toolCall"}], calls=ONE_EXECUTED_CALL
    ),
    "unnamed result with an error status": make_example(
        nodes=[
            TOOL_NODE,
            {"inputs": [make_user_message(REQUEST), {"role": "tool", "content": TOOL_OUTPUT, "status": "error"}]},
        ],
        calls=[FAILED_CALL],
    ),
}


@parametrize_examples(EXAMPLES)
def test_example_produces_expected_state(example):
    assert summarize_state(example.session) == example.expected


def iter_triggers(registry):
    """Yield each tag, key or type in `registry` with its list of rules."""
    for key, by_tag in registry.by_tag.items():
        yield from ((f"{key}={tag}", rule_list) for tag, rule_list in by_tag.items())
    yield from registry.by_key.items()
    yield from ((value_type.__name__, rule_list) for value_type, rule_list in registry.by_type.items())


class RuleTracer:
    """Wraps every rule to record the sessions that it matches, and to replace `disabled_rule` with a stub."""

    def __init__(self, monkeypatch):
        self.disabled_rule, self.session_name = None, None
        self.sessions_by_rule, self.unmatched_triggers = defaultdict(dict), set()
        for name, registry in REGISTRIES.items():
            for attribute in ("by_tag", "by_key", "by_type"):
                monkeypatch.setattr(registry, attribute, deepcopy(getattr(registry, attribute)))
            for trigger, rule_list in iter_triggers(registry):
                for index, rule in enumerate(rule_list):
                    rule_name = rule.__qualname__ if "<locals>" not in rule.__qualname__ else f"{trigger} #{index}"
                    label = f"{name}: {rule.__module__.rpartition('.')[2]}.{rule_name}"
                    rule_list[index] = self.wrap_rule(label, rule, lambda value, source: None, f"{name}: {trigger}")
        for name, (table, stub) in RULE_TABLES.items():
            for rule_name, rule in table.items():
                label = f"{name}: {rule_name}"
                if table is PAIRING_RULES:
                    traced_rule = rule._replace(get_execution_keys=self.wrap_rule(label, rule.get_execution_keys, stub))
                else:
                    traced_rule = self.wrap_rule(label, rule, stub)
                monkeypatch.setitem(table, rule_name, traced_rule)

    def wrap_rule(self, label, rule, stub, trigger=None):
        matched_sessions = self.sessions_by_rule[label]
        self.unmatched_triggers.add(trigger or label)

        def apply_rule(*arguments):
            if self.disabled_rule == label:
                return stub(*arguments)
            if (result := rule(*arguments)) != stub(*arguments) and self.disabled_rule is None:
                matched_sessions[self.session_name] = True
                self.unmatched_triggers.discard(trigger or label)
            return result

        return apply_rule


@pytest.fixture(scope="module")
def sessions():
    """The small examples come first, so that few rules need a second pass over a full recording."""
    paths = sorted((ROOT / "tests/recordings").glob("*-*.json"))
    recordings = zip((path.stem for path in paths), read_session_files(paths), strict=True)
    return {name: example.session for name, example in (load_dialect_examples() | EXAMPLES).items()} | dict(recordings)


@pytest.mark.slow
def test_every_rule_affects_a_state_and_every_trigger_matches(sessions, monkeypatch):
    tracer, expected_states = RuleTracer(monkeypatch), {}
    for name, session in sessions.items():
        tracer.session_name = name
        expected_states[name] = summarize_state(session)
    ineffective_rules = []
    for label, names in tracer.sessions_by_rule.items():
        tracer.disabled_rule = label
        if all(summarize_state(sessions[name]) == expected_states[name] for name in names):
            ineffective_rules.append(label)
    assert ineffective_rules == []
    assert sorted(tracer.unmatched_triggers) == []


@pytest.mark.parametrize("name", KEY_COLLECTIONS)
def test_every_registered_key_occurs_in_an_example(name):
    examples_text = repr(list(load_dialect_examples().values())).lower()
    assert [key for key in sorted(getattr(rules, name)) if key.lower() not in examples_text] == []
