# /// script
# dependencies = [
#   "openai-agents",
#   "kitaru-openai-agents",
#   "openinference-instrumentation-openai-agents",
#   "langsmith",
#   "braintrust", "pytest",  # Braintrust's in-memory login imports pytest
#   "logfire",
#   "mlflow-skinny", "alembic",  # for MLflow's SQLite store
# ]
# ///
"""The OpenAI Agents SDK, on the Responses API."""

import agents
from recorders import KITARU_AGENT_ID, RECORDER, record_traces
from scenario import MODEL, REQUEST, SYSTEM_PROMPT, TOOLS

agents.set_trace_processors([])  # the default one uploads to OpenAI

with record_traces():
    runner = agents.Runner
    match RECORDER:
        case "phoenix":
            from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor

            OpenAIAgentsInstrumentor().instrument()
        case "mlflow":
            import mlflow

            mlflow.openai.autolog()
        case "logfire":
            import logfire

            logfire.instrument_openai_agents()
        case "langsmith":
            from langsmith.integrations.openai_agents_sdk import OpenAIAgentsTracingProcessor

            agents.add_trace_processor(OpenAIAgentsTracingProcessor())
        case "kitaru":
            from kitaru_openai_agents import KitaruRunner

            runner = KitaruRunner(agent_id=KITARU_AGENT_ID)
    tools = [agents.function_tool(tool) for tool in TOOLS]
    runner.run_sync(agents.Agent(name="returns", instructions=SYSTEM_PROMPT, model=MODEL, tools=tools), REQUEST)
