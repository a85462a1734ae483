# /// script
# dependencies = [
#   "llama-index-core",
#   "llama-index-llms-openai",
#   "openinference-instrumentation-llama-index",
#   "braintrust", "pytest",  # Braintrust's in-memory login imports pytest
#   "logfire",
#   "mlflow-skinny", "alembic",  # for MLflow's SQLite store
# ]
# ///
"""A LlamaIndex function agent."""

import asyncio

from llama_index.core.agent.workflow import FunctionAgent
from llama_index.llms.openai import OpenAI
from recorders import RECORDER, STREAMED, record_traces
from scenario import MODEL, REQUEST, SYSTEM_PROMPT, TOOLS


async def run_agent() -> None:
    agent = FunctionAgent(llm=OpenAI(model=MODEL), system_prompt=SYSTEM_PROMPT, tools=TOOLS, streaming=STREAMED)
    await agent.run(user_msg=REQUEST)


with record_traces():
    match RECORDER:
        case "phoenix" | "logfire":
            from openinference.instrumentation.llama_index import LlamaIndexInstrumentor

            LlamaIndexInstrumentor().instrument()
        case "mlflow":
            import mlflow

            mlflow.llama_index.autolog()
    asyncio.run(run_agent())
