# /// script
# dependencies = [
#   "langchain",
#   "langchain-openai",
#   "langgraph",
#   "kitaru-langgraph",
#   "openinference-instrumentation-langchain",
#   "braintrust", "pytest",  # Braintrust's in-memory login imports pytest
#   "logfire",
#   "mlflow-skinny", "alembic",  # for MLflow's SQLite store
# ]
# ///
"""A LangGraph graph of a model and a tool node."""

import os

from langchain_core.messages import SystemMessage
from langchain_core.tracers.langchain import wait_for_all_tracers
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from recorders import KITARU_AGENT_ID, RECORDER, STREAMED, record_traces
from scenario import MODEL, REQUEST, SYSTEM_PROMPT, TOOLS


def agent(state: MessagesState) -> MessagesState:
    model = ChatOpenAI(model=MODEL).bind_tools(TOOLS)
    return {"messages": [model.invoke([SystemMessage(SYSTEM_PROMPT), *state["messages"]])]}


with record_traces():
    builder = StateGraph(MessagesState).add_node(agent).add_node(ToolNode(TOOLS, handle_tool_errors=True))
    builder.add_edge(START, "agent").add_conditional_edges("agent", tools_condition).add_edge("tools", "agent")
    graph = builder.compile()
    match RECORDER:
        case "phoenix":
            from openinference.instrumentation.langchain import LangChainInstrumentor

            LangChainInstrumentor().instrument()
        case "mlflow":
            import mlflow

            mlflow.langchain.autolog()
        case "logfire":
            os.environ.update(LANGSMITH_TRACING="true", LANGSMITH_OTEL_ENABLED="true", LANGSMITH_OTEL_ONLY="true")
        case "kitaru":
            from kitaru_langgraph import KitaruGraphRunner

            graph = KitaruGraphRunner(graph, agent_id=KITARU_AGENT_ID)
    inputs = {"messages": [{"role": "user", "content": REQUEST}]}
    if STREAMED:
        list(graph.stream(inputs, stream_mode="messages"))
    else:
        graph.invoke(inputs)
    wait_for_all_tracers()
