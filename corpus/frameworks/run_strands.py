# /// script
# dependencies = [
#   "strands-agents[openai]",
#   "openinference-instrumentation-strands-agents",
#   "braintrust", "pytest",  # Braintrust's in-memory login imports pytest
#   "logfire",
#   "mlflow-skinny", "alembic",  # for MLflow's SQLite store
# ]
# ///
"""A Strands agent, which always streams and writes OpenTelemetry spans by itself."""

import os

from opentelemetry.trace import get_tracer_provider
from recorders import RECORDER, record_traces
from scenario import MODEL, REQUEST, SYSTEM_PROMPT, TOOLS
from strands import Agent, tool
from strands.models.openai import OpenAIModel

with record_traces():
    match RECORDER:
        case "phoenix":
            from openinference.instrumentation.strands_agents import StrandsAgentsToOpenInferenceProcessor

            get_tracer_provider().add_span_processor(StrandsAgentsToOpenInferenceProcessor())
        case "mlflow":
            import mlflow

            mlflow.strands.autolog()
        case "logfire":
            # By default the messages are span events, which the Logfire importer does not read.
            os.environ["OTEL_SEMCONV_STABILITY_OPT_IN"] = "gen_ai_latest_experimental,gen_ai_span_attributes_only"
    tools = [tool(function) for function in TOOLS]
    Agent(model=OpenAIModel(model_id=MODEL), system_prompt=SYSTEM_PROMPT, tools=tools)(REQUEST)
