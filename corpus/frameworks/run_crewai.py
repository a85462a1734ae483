# /// script
# dependencies = [
#   "crewai",
#   "openinference-instrumentation-crewai",
#   "openinference-instrumentation-openai",
#   "braintrust", "pytest",  # Braintrust's in-memory login imports pytest
#   "logfire",
#   "mlflow-skinny", "alembic",  # for MLflow's SQLite store
# ]
# ///
"""A CrewAI crew of one agent. The system prompt is its backstory, and the request is its task."""

from crewai import Agent, Crew, Task
from crewai.events import crewai_event_bus
from crewai.tools import tool
from recorders import RECORDER, record_traces, trace_function
from scenario import MODEL, REQUEST, SYSTEM_PROMPT, TOOLS


def run() -> None:
    tools = [tool(function) for function in TOOLS]
    agent = Agent(role="Returns desk", goal="Handle returns", backstory=SYSTEM_PROMPT, llm=MODEL, tools=tools)
    task = Task(description=REQUEST, expected_output="A reply to the customer", agent=agent)
    Crew(agents=[agent], tasks=[task], tracing=False).kickoff()
    crewai_event_bus.flush()


with record_traces():
    match RECORDER:
        case "phoenix" | "logfire":
            from openinference.instrumentation.crewai import CrewAIInstrumentor
            from openinference.instrumentation.openai import OpenAIInstrumentor

            CrewAIInstrumentor().instrument()
            OpenAIInstrumentor().instrument()
        case "mlflow":
            import mlflow

            mlflow.crewai.autolog()
            mlflow.openai.autolog()
    # Without a span around the crew, Braintrust records each step as a separate trace.
    (trace_function(run, tool=False) if RECORDER == "braintrust" else run)()
