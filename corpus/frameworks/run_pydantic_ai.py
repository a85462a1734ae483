# /// script
# dependencies = [
#   "pydantic-ai-slim[openai]",
#   "kitaru-pydantic-ai",
#   "openinference-instrumentation-pydantic-ai",
#   "braintrust", "pytest",  # Braintrust's in-memory login imports pytest
#   "logfire",
#   "mlflow-skinny", "alembic",  # for MLflow's SQLite store
# ]
# ///
"""A Pydantic AI agent."""

import asyncio

import scenario
from opentelemetry.trace import get_tracer_provider
from pydantic_ai import Agent, ToolFailed
from recorders import KITARU_AGENT_ID, RECORDER, STREAMED, record_traces


def issue_refund(order_id: str) -> str:
    """Refund an order."""
    try:
        return scenario.issue_refund(order_id)
    except RuntimeError as error:
        raise ToolFailed(str(error)) from error  # any other exception ends the run


async def run_streamed() -> None:
    async with agent.run_stream(scenario.REQUEST) as result:
        await result.get_output()


with record_traces():
    match RECORDER:
        case "phoenix":
            from openinference.instrumentation.pydantic_ai import OpenInferenceSpanProcessor

            get_tracer_provider().add_span_processor(OpenInferenceSpanProcessor())
            Agent.instrument_all()
        case "otel":
            Agent.instrument_all()
        case "mlflow":
            import mlflow

            mlflow.pydantic_ai.autolog()
        case "logfire":
            import logfire

            logfire.instrument_pydantic_ai()
    tools = [scenario.find_order, issue_refund]
    agent = Agent(f"openai-chat:{scenario.MODEL}", name="returns", instructions=scenario.SYSTEM_PROMPT, tools=tools)
    if RECORDER == "kitaru":
        from kitaru_pydantic_ai import KitaruAgent

        agent = KitaruAgent(agent, agent_id=KITARU_AGENT_ID)
    if STREAMED:
        asyncio.run(run_streamed())
    else:
        agent.run_sync(scenario.REQUEST)
