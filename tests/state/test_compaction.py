"""Deduplication of message history."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import build_state_fields, make_assistant_message, make_system_message, make_user_message


def expand_markers(calls):
    """Undo compaction by following each marker."""
    values_by_path = {}

    def restore_value(value, path):
        if isinstance(value, list):
            items = []
            for item in value:
                if item_range := isinstance(item, str) and re.fullmatch(
                    r"\[same as (.+), items (\d+) to (\d+)\]", item
                ):
                    items += values_by_path[item_range[1]][int(item_range[2]) - 1 : int(item_range[3])]
                else:
                    items.append(restore_value(item, f"{path}.{len(items) + 1}"))
            value = items
        elif isinstance(value, dict):
            value = {key: restore_value(item, f"{path}.{key}") for key, item in value.items()}
        elif isinstance(value, str) and (marker := re.match(r"\[same as (.+?)\]", value)):
            value = values_by_path[marker[1]] + value[marker.end() :]
        values_by_path[path] = value
        return value

    return [
        {**call, **{side: restore_value(call[side], f"call {number} {side}") for side in ("input", "output")}}
        for number, call in enumerate(calls, 1)
    ]


texts = st.sampled_from(["yes", "no", "a long rule " * 20, "another long text " * 20])
messages = st.lists(
    st.builds(
        lambda role, text: role(text),
        st.sampled_from([make_user_message, make_assistant_message, make_system_message]),
        texts,
    ),
    max_size=5,
)


@pytest.mark.slow
@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), messages, messages, st.sampled_from("abc")), max_size=6))
def test_compaction_is_lossless(steps):
    history, nodes = [], []
    for dropped_count, new_messages, reply, form in steps:
        history = history[dropped_count:] + new_messages
        text = "\n".join(message["content"] for message in history)
        nodes.append({"inputs": {"a": history, "b": {"messages": [history]}, "c": text}[form], "outputs": reply})
        history = history + reply
    compacted, original = (
        build_state_fields("Hi", "Bye", nodes, state="full", compact=compact)["model_messages"]
        for compact in (True, False)
    )
    assert expand_markers(compacted) == original


def test_repeated_history_is_replaced_with_a_marker():
    first = [make_system_message("Rules"), make_user_message("Book it")]
    nodes = [
        {"inputs": first, "outputs": make_assistant_message("Sure?")},
        {"inputs": [*first, make_assistant_message("Sure?"), make_user_message("yes")], "model": "m"},
    ]
    assert build_state_fields("Book it", "Booked", nodes, state="full")["model_messages"][1] == {
        "input": ["[same as call 1 input, items 1 to 2]", make_assistant_message("Sure?"), make_user_message("yes")],
        "model": "m",
        "output": None,
    }
