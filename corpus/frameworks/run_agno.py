# /// script
# dependencies = [
#   "agno",
#   "openai",
#   "openinference-instrumentation-agno",
#   "braintrust", "pytest",  # Braintrust's in-memory login imports pytest
#   "logfire",
#   "mlflow-skinny", "alembic",  # for MLflow's SQLite store
# ]
# ///
"""An Agno agent."""

from agno.agent import Agent
from agno.models.openai import OpenAIChat
from recorders import RECORDER, STREAMED, record_traces
from scenario import MODEL, REQUEST, SYSTEM_PROMPT, TOOLS

with record_traces():
    match RECORDER:
        case "phoenix" | "logfire":
            from openinference.instrumentation.agno import AgnoInstrumentor

            AgnoInstrumentor().instrument()
        case "mlflow":
            import mlflow

            mlflow.agno.autolog()
    agent = Agent(name="returns", model=OpenAIChat(id=MODEL), instructions=SYSTEM_PROMPT, tools=TOOLS, telemetry=False)
    if STREAMED:
        list(agent.run(REQUEST, stream=True))
    else:
        agent.run(REQUEST)
