"""Start a recorder in the framework's process, and save its traces as `export` in the working directory.

Imports are local, not `lazy`: this runs in each framework's environment, which may require an older Python.
"""

import json
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

RECORDER = sys.argv[1]
STREAMED = "streamed" in sys.argv[2:]
KITARU_AGENT_ID = uuid.UUID(os.environ["CORPUS_AGENT_ID"])
EXPORT_PATH = Path("export")


@contextmanager
def record_otel() -> Iterator[None]:
    """Save the OTLP request that Phoenix would receive."""
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    exporter, provider = InMemorySpanExporter(), TracerProvider()
    # Batched, so that a processor added later has rewritten a span before it is exported.
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=600_000))
    trace.set_tracer_provider(provider)
    yield
    provider.force_flush()
    EXPORT_PATH.write_bytes(encode_spans(exporter.get_finished_spans()).SerializeToString())


@contextmanager
def record_mlflow() -> Iterator[None]:
    import mlflow

    mlflow.set_tracking_uri("sqlite:///mlflow.db")
    mlflow.set_experiment("returns")
    yield
    mlflow.flush_trace_async_logging()
    EXPORT_PATH.write_text("\n".join(trace.to_json() for trace in mlflow.search_traces(return_type="list")))


@contextmanager
def record_logfire() -> Iterator[None]:
    import logfire
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    exporter = InMemorySpanExporter()
    processors = [SimpleSpanProcessor(exporter)]
    logfire.configure(
        send_to_logfire=False, console=False, service_name="returns", additional_span_processors=processors
    )
    yield
    logfire.force_flush()
    EXPORT_PATH.write_text(json.dumps([to_logfire_row(span) for span in exporter.get_finished_spans()]))


def to_logfire_row(span: Any) -> dict[str, Any]:
    """Emulate Logfire's hosted ingestion: convert `span` to a row of its `records` table."""
    attributes = dict(span.attributes)
    for name in json.loads(attributes.pop("logfire.json_schema", "{}")).get("properties", {}):
        if isinstance(text := attributes.get(name), str) and text.startswith(("{", "[")):
            attributes[name] = json.loads(text)
    exception = next((event.attributes for event in span.events if event.name == "exception"), {})
    return {
        "trace_id": f"{span.context.trace_id:032x}",
        "span_id": f"{span.context.span_id:016x}",
        "parent_span_id": span.parent and f"{span.parent.span_id:016x}",
        "span_name": span.name,
        "kind": attributes.pop("logfire.span_type", "span"),
        "message": attributes.pop("logfire.msg", span.name),
        "level": attributes.pop("logfire.level_num", 9),
        "tags": attributes.pop("logfire.tags", []),
        "start_timestamp": datetime.fromtimestamp(span.start_time / 1e9, UTC).isoformat(),
        "end_timestamp": datetime.fromtimestamp(span.end_time / 1e9, UTC).isoformat(),
        "otel_status_code": span.status.status_code.name,
        "otel_status_message": span.status.description,
        "otel_scope_name": span.instrumentation_scope.name,
        "otel_scope_version": span.instrumentation_scope.version,
        "service_name": span.resource.attributes["service.name"],
        "is_exception": bool(exception),
        "exception_message": exception.get("exception.message"),
        "attributes": attributes,
    }


@contextmanager
def record_braintrust() -> Iterator[None]:
    """Save the rows that the SDK would upload, captured with the in-memory logger from its test helpers."""
    import braintrust
    from braintrust import logger, test_helpers
    from braintrust.bt_json import bt_dumps
    from braintrust.util import LazyValue

    memory_logger = logger._MemoryBackgroundLogger()
    test_helpers.simulate_login()
    logger._state._global_bg_logger = LazyValue(lambda: memory_logger, use_mutex=False)
    test_helpers.init_test_logger("returns")
    braintrust.auto_instrument()
    yield
    EXPORT_PATH.write_text("\n".join(map(bt_dumps, memory_logger.pop())))


@contextmanager
def record_langsmith() -> Iterator[None]:
    """Save the runs that the SDK would upload, each merged with its later update."""
    import langsmith
    import requests

    runs: dict[str, dict[str, Any]] = {}

    class CapturingSession(requests.Session):
        def send(self, request: Any, **options: Any) -> requests.Response:
            if request.body:
                run = json.loads(request.body)
                runs.setdefault(run["id"], {}).update({key: value for key, value in run.items() if value is not None})
            response = requests.Response()
            response.status_code, response._content = 200, b"{}"
            return response

    client = langsmith.Client(api_key="none", session=CapturingSession(), auto_batch_tracing=False)
    langsmith.configure(client=client, enabled=True, project_name="returns")
    yield
    EXPORT_PATH.write_text("\n".join(map(json.dumps, runs.values())))


record_traces = {
    "phoenix": record_otel,
    "otel": record_otel,
    "mlflow": record_mlflow,
    "logfire": record_logfire,
    "braintrust": record_braintrust,
    "langsmith": record_langsmith,
    "kitaru": nullcontext,
}[RECORDER]


def trace_function(function: Callable[..., Any], *, tool: bool) -> Callable[..., Any]:
    """Wrap `function` in the recorder's tracing decorator, as a tool span if `tool` and otherwise as the root span."""
    match RECORDER:
        case "phoenix":
            from openinference.instrumentation import OITracer, TraceConfig
            from opentelemetry.trace import get_tracer

            tracer = OITracer(get_tracer("returns"), TraceConfig())
            return tracer.tool(function) if tool else tracer.agent(function)
        case "mlflow":
            import mlflow

            return mlflow.trace(function, span_type="TOOL" if tool else "AGENT")
        case "logfire":
            import logfire

            return logfire.instrument(function.__name__, record_return=True)(function)
        case "braintrust":
            import braintrust

            return braintrust.traced(type="tool" if tool else "task")(function)
        case _:
            import langsmith

            return langsmith.traceable(run_type="tool" if tool else "chain")(function)
