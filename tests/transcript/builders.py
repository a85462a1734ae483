"""Builders of nodes and messages for the transcript tests."""

import json

from support import make_assistant_message


def make_model_node(prompt, reply, parent=None, **fields):
    return {"inputs": prompt, "outputs": reply, "parent_external_id": parent, **fields}


def make_span_node(inputs, outputs, parent=None, **fields):
    return make_model_node(inputs, outputs, parent, node_type="span", **fields)


def make_tool_node(name, result="ok", parent=None, **fields):
    return {"tool_name": name, "inputs": {}, "outputs": result, "parent_external_id": parent, **fields}


def make_call_message(name, *call_ids, arguments=None, content=None):
    """Return an assistant message that calls the tool `name` once for each of `call_ids`."""
    function = {"name": name, "arguments": json.dumps(arguments or {})}
    return make_assistant_message(content, tool_calls=[{"id": call_id, "function": function} for call_id in call_ids])


def make_result_message(call_id, result):
    return {"role": "tool", "tool_call_id": call_id, "content": result}


def make_envelope(*turns):
    """Return an importer's session input for `turns`, which are (input, output) pairs with trace ids t0, t1, ..."""
    entries = [{"source_trace_id": f"t{n}", "inputs": i, "outputs": o} for n, (i, o) in enumerate(turns)]
    return {"schema_version": 1, "turns": entries}


def shuffle_keys(value, rng):
    if isinstance(value, dict):
        return {key: shuffle_keys(value[key], rng) for key in rng.sample(list(value), len(value))}
    return [shuffle_keys(item, rng) for item in value] if isinstance(value, list | tuple) else value
