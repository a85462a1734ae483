# /// script
# dependencies = [
#   "anthropic",
#   "openinference-instrumentation-anthropic",
#   "langsmith",
#   "braintrust", "pytest",  # Braintrust's in-memory login imports pytest
#   "logfire",
#   "mlflow-skinny", "alembic",  # for MLflow's SQLite store
# ]
# ///
"""A plain tool loop on Anthropic's messages."""

import anthropic
from recorders import RECORDER, record_traces, trace_function
from scenario import ORDER_SCHEMA, REQUEST, SYSTEM_PROMPT, TOOLS


def answer(request: str) -> str:
    tool_schemas = [{"name": name, "input_schema": ORDER_SCHEMA} for name in tools]
    messages = [{"role": "user", "content": request}]
    while True:
        reply = client.messages.create(
            model="claude-haiku-4-5", max_tokens=500, system=SYSTEM_PROMPT, messages=messages, tools=tool_schemas
        )
        block = reply.content[0]
        if block.type == "text":
            return block.text
        result = {"type": "tool_result", "tool_use_id": block.id}
        try:
            result["content"] = tools[block.name](**block.input)
        except RuntimeError as error:
            result |= {"content": str(error), "is_error": True}
        messages = [*messages, {"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]


with record_traces():
    client = anthropic.Anthropic()
    match RECORDER:
        case "phoenix":
            from openinference.instrumentation.anthropic import AnthropicInstrumentor

            AnthropicInstrumentor().instrument()
        case "mlflow":
            import mlflow

            mlflow.anthropic.autolog()
        case "logfire":
            import logfire

            logfire.instrument_anthropic(client)
        case "langsmith":
            from langsmith.wrappers import wrap_anthropic

            client = wrap_anthropic(client)
    tools = {tool.__name__: trace_function(tool, tool=True) for tool in TOOLS}
    trace_function(answer, tool=False)(REQUEST)
