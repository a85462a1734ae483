# /// script
# dependencies = [
#   "autogen-agentchat",
#   "autogen-ext[openai]",
#   "openinference-instrumentation-autogen-agentchat",
#   "braintrust", "pytest",  # Braintrust's in-memory login imports pytest
#   "logfire",
#   "mlflow-skinny", "alembic",  # for MLflow's SQLite store
# ]
# ///
"""An AutoGen AgentChat assistant."""

import asyncio

from autogen_agentchat.agents import AssistantAgent
from autogen_ext.models.openai import OpenAIChatCompletionClient
from recorders import RECORDER, STREAMED, record_traces
from scenario import MODEL, REQUEST, SYSTEM_PROMPT, TOOLS

# Built before recording starts, or its `create_agent` span would become a separate trace.
agent = AssistantAgent(
    "returns",
    OpenAIChatCompletionClient(model=MODEL),
    system_message=SYSTEM_PROMPT,
    tools=TOOLS,
    max_tool_iterations=5,
    model_client_stream=STREAMED,
)

with record_traces():
    match RECORDER:
        case "phoenix":
            from openinference.instrumentation.autogen_agentchat import AutogenAgentChatInstrumentor

            AutogenAgentChatInstrumentor().instrument()
        case "mlflow":
            import mlflow

            mlflow.autogen.autolog()
        case "logfire":
            import logfire

            logfire.instrument_openai()
    asyncio.run(agent.run(task=REQUEST))
