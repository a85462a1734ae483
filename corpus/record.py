# /// script
# requires-python = ">=3.15"
# dependencies = [
#   "arize-phoenix",
#   "kitaru-braintrust-importer",
#   "kitaru-jev[demo]",
#   "kitaru-langsmith-importer",
#   "kitaru-logfire-importer",
#   "kitaru-mlflow-importer",
#   "kitaru-phoenix-importer",
#   "opentelemetry-sdk<1.45",  # Phoenix does not import with 1.46
# ]
# [tool.uv.sources]
# kitaru-jev = { path = "..", editable = true }
# ///
"""Record the scenario for each framework-recorder pair that matches a glob argument (default: all). See README.md."""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from fnmatch import fnmatch
from importlib import import_module
from pathlib import Path

from kitaru.api_models.v1.agent import AgentCreateRequest
from kitaru.client import KitaruAPIClient
from kitaru.task.evaluator import SessionView
from kitaru.task.importer import ImportFailure, call_parser, ingest_session
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from scenario import RECORDINGS_DIRECTORY
from scripted_model import serve_scripted_model

# Lazy, so that `main` sets Phoenix's environment variables before it is imported.
lazy from phoenix.trace.attributes import flatten
lazy from phoenix.trace.otel import decode_otlp_span

from kitaru_jev.testing import ThrowawayKitaru

CORPUS_DIRECTORY = Path(__file__).parent
PAIRS = {
    "openai_loop": "phoenix mlflow logfire braintrust langsmith",
    "anthropic_loop": "phoenix mlflow logfire braintrust langsmith",
    "langgraph": "phoenix mlflow logfire braintrust langsmith kitaru",
    "openai_agents": "phoenix mlflow logfire braintrust langsmith kitaru",
    "pydantic_ai": "phoenix mlflow logfire braintrust kitaru otel",
    "crewai": "phoenix mlflow logfire braintrust",
    "llamaindex": "phoenix mlflow logfire braintrust",
    "smolagents": "phoenix mlflow logfire",
    "agno": "phoenix mlflow logfire braintrust",
    "autogen": "phoenix mlflow logfire braintrust otel",
    "strands": "phoenix mlflow logfire braintrust otel",
    "dspy": "phoenix mlflow logfire braintrust",
}
STREAMED_PAIRS = {
    "openai_loop": "phoenix mlflow logfire braintrust langsmith",
    "langgraph": "mlflow langsmith",
    "pydantic_ai": "logfire braintrust kitaru",
    "llamaindex": "mlflow braintrust",
    "agno": "phoenix braintrust",
    "autogen": "phoenix braintrust",
}
OFFLINE_ENV = {
    "AGNO_TELEMETRY": "false",
    "ANONYMIZED_TELEMETRY": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "HF_HUB_OFFLINE": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PHOENIX_TELEMETRY_ENABLED": "false",
}


def run_framework(framework: str, arguments: list[str], directory: Path, env: dict[str, str]) -> None:
    """Run the script for `framework` in an isolated environment, without the user's API keys or settings."""
    script = CORPUS_DIRECTORY / f"frameworks/run_{framework}.py"
    subprocess.run(["uv", "sync", "--quiet", "--script", script], cwd=directory, check=True)
    python = subprocess.check_output(["uv", "python", "find", "--script", script], text=True).strip()
    with serve_scripted_model() as url:
        base_urls = {
            "OPENAI_BASE_URL": f"{url}/v1",
            "OPENAI_API_BASE": f"{url}/v1",
            "ANTHROPIC_BASE_URL": url,
            "BRAINTRUST_APP_URL": url,
            "LANGSMITH_ENDPOINT": url,
        }
        api_keys = {"OPENAI_API_KEY": "no-key", "ANTHROPIC_API_KEY": "no-key"}
        script_env = {"HOME": str(directory), "LOGNAME": "user", "PYTHONPATH": str(CORPUS_DIRECTORY)}
        subprocess.run(
            [python, script, *arguments],
            cwd=directory,
            env=env | OFFLINE_ENV | base_urls | api_keys | script_env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            timeout=300,
            check=True,
        )


def to_phoenix_export(otlp: bytes) -> bytes:
    """Decode `otlp` with Phoenix's ingestion code, and serialize the spans in the format of its REST API."""
    rows = []
    for resource in ExportTraceServiceRequest.FromString(otlp).resource_spans:
        for span in (decode_otlp_span(span) for scope in resource.scope_spans for span in scope.spans):
            attributes = dict(flatten(span.attributes, recurse_on_sequence=True))
            row = {
                "name": span.name,
                "context": {"trace_id": span.context.trace_id, "span_id": span.context.span_id},
                "span_kind": attributes.pop("openinference.span.kind", "UNKNOWN"),
                "parent_id": span.parent_id,
                "start_time": span.start_time,
                "end_time": span.end_time,
                "status_code": span.status_code.value,
                "status_message": span.status_message,
                "attributes": attributes,
                "events": [{"name": e.name, "timestamp": e.timestamp, "attributes": e.attributes} for e in span.events],
            }
            rows.append(row)
    return json.dumps(rows, default=lambda time: time.isoformat()).encode()


def anonymize_paths_and_hostname(text: str, directory: Path) -> str:
    text = re.sub(r"(/[\w.+-]+)+/lib/python3\.\d+", "/python", text)
    text = text.replace(str(CORPUS_DIRECTORY), "/app").replace(str(directory), "/app")
    return re.sub(rf'(?<="){re.escape(socket.gethostname())}(?=\\*")', "host", text)


async def record_session(name: str, kitaru: ThrowawayKitaru, directory: Path) -> SessionView:
    """Record the pair `name`, and return its session as a worker fetches it from the server."""
    framework, recorder, *variant = name.split("-")
    async with KitaruAPIClient(kitaru.url) as client:
        agent = await client.agents.create(AgentCreateRequest(name=name))
        run_framework(framework, [recorder, *variant], directory, kitaru.env | {"CORPUS_AGENT_ID": str(agent.id)})
        if recorder != "kitaru":
            export = (directory / "export").read_bytes()
            if recorder in ("phoenix", "otel"):
                recorder, export = "phoenix", to_phoenix_export(export)
            parser = import_module(f"kitaru_{recorder}_importer.importer").parse
            async for parsed in call_parser(parser, export, {"source_instance": name}):
                if isinstance(parsed, ImportFailure):
                    raise RuntimeError(f"The {recorder} importer rejected the export: {parsed.error}")
                await ingest_session(client, parsed, agent.id, recorder)
        sessions = [session async for session in client.sessions.iter() if session.agent_id == agent.id]
        if len(sessions) != 1:
            raise RuntimeError(f"Expected 1 session, got {len(sessions)}: {[session.name for session in sessions]}")
        response = await client.sessions.get_with_nodes(sessions[0].id)
    return SessionView(session=response.session, nodes=response.nodes)


def main(patterns: list[str]) -> int:
    names = [
        f"{framework}-{recorder}{suffix}"
        for pairs, suffix in [(PAIRS, ""), (STREAMED_PAIRS, "-streamed")]
        for framework, recorders in pairs.items()
        for recorder in recorders.split()
    ]
    has_failures = False
    with ThrowawayKitaru() as kitaru:
        os.environ.update(OFFLINE_ENV | kitaru.env, PHOENIX_WORKING_DIR=str(kitaru.directory / "phoenix"))
        for name in (name for name in names if any(fnmatch(name, pattern) for pattern in patterns)):
            with tempfile.TemporaryDirectory() as temporary_path:
                directory = Path(temporary_path).resolve()
                try:
                    view = asyncio.run(record_session(name, kitaru, directory))
                except Exception as error:
                    print(f"{name}: FAILED: {error}", flush=True)
                    has_failures = True
                    continue
            text = anonymize_paths_and_hostname(view.model_dump_json(), directory)
            (RECORDINGS_DIRECTORY / f"{name}.json").write_text(text + "\n", encoding="utf-8")
            print(f"{name}: {len(view.nodes)} nodes, {len(text) // 1000} KB", flush=True)
    return int(has_failures)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["*"]))
