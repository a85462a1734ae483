# /// script
# dependencies = [
#   "openai",
#   "openinference-instrumentation-openai",
#   "langsmith",
#   "braintrust", "pytest",  # Braintrust's in-memory login imports pytest
#   "logfire",
#   "mlflow-skinny", "alembic",  # for MLflow's SQLite store
# ]
# ///
"""A plain tool loop on OpenAI's chat completions."""

import json

import openai
from openai.lib.streaming.chat import ChatCompletionStreamState
from recorders import RECORDER, STREAMED, record_traces, trace_function
from scenario import MODEL, ORDER_SCHEMA, REQUEST, SYSTEM_PROMPT, TOOLS


def request_completion(messages: list[dict]) -> dict:
    tool_schemas = [{"type": "function", "function": {"name": name, "parameters": ORDER_SCHEMA}} for name in tools]
    reply = client.chat.completions.create(model=MODEL, messages=messages, tools=tool_schemas, stream=STREAMED)
    if not STREAMED:
        return reply.choices[0].message.model_dump(exclude_none=True)
    stream = ChatCompletionStreamState()
    for chunk in reply:
        stream.handle_chunk(chunk)
    return stream.get_final_completion().choices[0].message.model_dump(exclude_none=True)


def answer(request: str) -> str:
    messages = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": request}]
    while (message := request_completion(messages)).get("tool_calls"):
        messages = [*messages, message]
        for call in message["tool_calls"]:
            try:
                result = tools[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
            except RuntimeError as error:
                result = f"Error: {error}"
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return message["content"]


with record_traces():
    client = openai.OpenAI()
    match RECORDER:
        case "phoenix":
            from openinference.instrumentation.openai import OpenAIInstrumentor

            OpenAIInstrumentor().instrument()
        case "mlflow":
            import mlflow

            mlflow.openai.autolog()
        case "logfire":
            import logfire

            logfire.instrument_openai(client)
        case "langsmith":
            from langsmith.wrappers import wrap_openai

            client = wrap_openai(client)
    tools = {tool.__name__: trace_function(tool, tool=True) for tool in TOOLS}
    trace_function(answer, tool=False)(REQUEST)
