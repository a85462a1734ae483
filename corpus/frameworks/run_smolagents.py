# /// script
# dependencies = [
#   "smolagents[openai]",
#   "openinference-instrumentation-smolagents",
#   "braintrust", "pytest",  # Braintrust's in-memory login imports pytest
#   "logfire",
#   "mlflow-skinny", "alembic",  # for MLflow's SQLite store
# ]
# ///
"""A smolagents tool-calling agent, which answers through its own `final_answer` tool."""

from recorders import RECORDER, record_traces
from scenario import MODEL, REQUEST, SYSTEM_PROMPT, TOOLS
from smolagents import OpenAIModel, ToolCallingAgent, tool

with record_traces():
    match RECORDER:
        case "phoenix" | "logfire":
            from openinference.instrumentation.smolagents import SmolagentsInstrumentor

            SmolagentsInstrumentor().instrument()
        case "mlflow":
            import mlflow

            mlflow.smolagents.autolog()
            mlflow.openai.autolog()
    tools = [tool(function) for function in TOOLS]
    ToolCallingAgent(tools=tools, model=OpenAIModel(MODEL), instructions=SYSTEM_PROMPT).run(REQUEST)
