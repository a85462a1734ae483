"""One synthetic agent run in the export format of each tracing tool. No export names a project."""

import json
from datetime import UTC, datetime, timedelta


def iter_spans(number, request, reply):
    """Yield the root span, then its tool call and its model call."""
    run_start = datetime(2026, 3, 1, tzinfo=UTC) + timedelta(hours=number)
    steps = [
        ("agent", "desk", {"input": request}, {"output": reply}),
        ("tool", "find_order", {"order": f"R-{number}"}, {"paid": True}),
        ("llm", "model", {"messages": [{"role": "user", "content": request}]}, {"role": "assistant", "content": reply}),
    ]
    ids = [f"{number + 1:015x}{index}" for index in range(3)]
    for index, (kind, name, inputs, outputs) in enumerate(steps):
        start, end = run_start + timedelta(seconds=index), run_start + timedelta(seconds=index + 1 if index else 9)
        yield ids[index], ids[0] if index else None, kind, name, inputs, outputs, start, end


def to_langfuse(trace_id, spans):
    types = {"agent": "AGENT", "tool": "TOOL", "llm": "GENERATION"}
    observations = [
        {"id": id, "parentObservationId": parent, "type": types[kind], "name": name, "input": inputs}
        | {"output": outputs, "startTime": start.isoformat(), "endTime": end.isoformat()}
        for id, parent, kind, name, inputs, outputs, start, end in spans
    ]
    return [{"id": trace_id, "name": "desk", "observations": observations}]


def to_langsmith(trace_id, spans):
    return [
        {
            "id": id,
            "trace_id": trace_id,
            "parent_run_id": parent,
            "run_type": kind.replace("agent", "chain"),
            "name": name,
        }
        | {"inputs": inputs, "outputs": outputs, "start_time": start.isoformat(), "end_time": end.isoformat()}
        for id, parent, kind, name, inputs, outputs, start, end in spans
    ]


def to_braintrust(trace_id, spans):
    return [
        {"id": id, "span_id": id, "root_span_id": trace_id, "span_parents": [parent] if parent else [], "input": inputs}
        | {"output": outputs, "span_attributes": {"name": name, "type": kind.replace("agent", "task")}}
        | {"metrics": {"start": start.timestamp(), "end": end.timestamp()}}
        for id, parent, kind, name, inputs, outputs, start, end in spans
    ]


def to_phoenix(trace_id, spans):
    return [
        {"context": {"trace_id": trace_id, "span_id": id}, "parent_id": parent, "span_kind": kind.upper(), "name": name}
        | {"start_time": start.isoformat(), "end_time": end.isoformat(), "status_code": "OK"}
        | {"attributes": {"input.value": json.dumps(inputs), "output.value": json.dumps(outputs)}}
        for id, parent, kind, name, inputs, outputs, start, end in spans
    ]


def to_logfire(trace_id, spans):
    operations = {"agent": "invoke_agent", "tool": "execute_tool", "llm": "chat"}
    return [
        {"trace_id": trace_id, "span_id": id, "parent_span_id": parent, "span_name": name, "kind": "span"}
        | {"start_timestamp": start.isoformat(), "end_timestamp": end.isoformat()}
        | {"attributes": {"gen_ai.operation.name": operations[kind], "input": inputs, "output": outputs}}
        for id, parent, kind, name, inputs, outputs, start, end in spans
    ]


def to_mlflow(trace_id, spans):
    records = [
        {"span_id": id, "parent_span_id": parent, "name": name, "status": {"code": "STATUS_CODE_OK"}}
        | {"start_time_unix_nano": int(start.timestamp()) * 10**9, "end_time_unix_nano": int(end.timestamp()) * 10**9}
        | {"attributes": {"mlflow.spanType": kind.upper(), "mlflow.spanInputs": inputs, "mlflow.spanOutputs": outputs}}
        for id, parent, kind, name, inputs, outputs, start, end in spans
    ]
    return [{"info": {"trace_id": trace_id, "state": "OK"}, "data": {"spans": records}}]


def to_jsonl(trace_id, spans):
    types = {"agent": "span", "tool": "tool_call", "llm": "llm_call"}
    nodes = [
        {"index": index, "parent_index": 0 if parent else None, "node_type": types[kind], "name": name}
        | {"status": "completed", "inputs": inputs, "outputs": outputs, "attributes": {}}
        for index, (_, parent, kind, name, inputs, outputs, _, _) in enumerate(spans)
    ]
    payloads = {"inputs": nodes[0]["inputs"], "outputs": nodes[0]["outputs"]}
    return [{"external_id": trace_id, "status": "completed", "nodes": nodes, **payloads}]


CONVERTERS = {
    convert.__name__.removeprefix("to_"): convert
    for convert in (to_langfuse, to_langsmith, to_braintrust, to_phoenix, to_logfire, to_mlflow, to_jsonl)
}


def make_trace_id(number):
    return f"{number + 1:032x}"


def build_export(importer, trace_count):
    traces = ((make_trace_id(n), iter_spans(n, f"Question {n}", f"Answer {n}")) for n in range(trace_count))
    return [record for trace_id, spans in traces for record in CONVERTERS[importer](trace_id, spans)]
