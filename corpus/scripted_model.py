"""A mock model server on loopback that returns the scenario's tool calls in order, then its final answer."""

import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count
from typing import Any

from scenario import CALLS, FINAL_ANSWER

type Json = dict[str, Any]
ANSWER_TOOLS = ("final_answer", "submit")  # smolagents and DSPy end a run by calling these


@dataclass
class Reply:
    """Text, or one tool call."""

    step: int
    text: str = ""
    tool: str = ""
    arguments: Json | None = None


def choose_reply(step: int, request: Json) -> Reply:
    if step < len(CALLS):
        return Reply(step, tool=CALLS[step]["tool"], arguments=CALLS[step]["arguments"])
    for tool in request.get("tools", []):
        if (name := tool.get("function", tool).get("name")) in ANSWER_TOOLS:
            return Reply(step, tool=name, arguments={"answer": FINAL_ANSWER})
    return Reply(step, FINAL_ANSWER)


def split_words(text: str) -> list[str]:
    return re.findall(r"\s*\S+", text)


def build_chat_completion(reply: Reply, request: Json) -> Json:
    message: Json = {"role": "assistant", "content": reply.text or None}
    if reply.tool:
        function = {"name": reply.tool, "arguments": json.dumps(reply.arguments)}
        message["tool_calls"] = [{"id": f"call_{reply.step}", "type": "function", "function": function}]
    return {
        "id": f"chatcmpl-{reply.step}",
        "object": "chat.completion",
        "created": 1767603600,
        "model": request["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls" if reply.tool else "stop"}],
        "usage": {"prompt_tokens": 90, "completion_tokens": 20, "total_tokens": 110},
    }


def iter_chat_chunks(reply: Reply, request: Json) -> Iterator[Json]:
    completion = build_chat_completion(reply, request)
    choice = completion["choices"][0]
    deltas: list[Json] = [{"role": "assistant"}, *({"content": word} for word in split_words(reply.text))]
    for call in choice["message"].get("tool_calls", []):
        deltas.append({"tool_calls": [call | {"index": 0, "function": {"name": reply.tool, "arguments": ""}}]})
        for segment in split_words(call["function"]["arguments"]):
            deltas.append({"tool_calls": [{"index": 0, "function": {"arguments": segment}}]})
    chunk = completion | {"object": "chat.completion.chunk", "usage": None}
    for delta in deltas:
        yield chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    yield chunk | {"choices": [], "usage": completion["usage"]}


def build_response(reply: Reply, request: Json) -> Json:
    text = {"type": "output_text", "text": reply.text, "annotations": []}
    item: Json = {"type": "message", "id": f"msg_{reply.step}", "role": "assistant", "content": [text]}
    if reply.tool:
        item = {"type": "function_call", "id": f"fc_{reply.step}", "call_id": f"call_{reply.step}"}
        item |= {"name": reply.tool, "arguments": json.dumps(reply.arguments)}
    return {
        "id": f"resp_{reply.step}",
        "object": "response",
        "created_at": 1767603600,
        "model": request["model"],
        "status": "completed",
        "output": [item | {"status": "completed"}],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "instructions": request.get("instructions"),
        "tools": request["tools"],
        "usage": {
            "input_tokens": 90,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": 20,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": 110,
        },
    }


def build_anthropic_message(reply: Reply, request: Json) -> Json:
    block: Json = {"type": "text", "text": reply.text}
    if reply.tool:
        block = {"type": "tool_use", "id": f"toolu_{reply.step}", "name": reply.tool, "input": reply.arguments}
    return {
        "id": f"msg_{reply.step}",
        "type": "message",
        "role": "assistant",
        "model": request["model"],
        "content": [block],
        "stop_reason": "tool_use" if reply.tool else "end_turn",
        "stop_sequence": None,
        "usage": {"input_tokens": 90, "output_tokens": 20},
    }


RESPONSE_BUILDERS = {
    "/v1/chat/completions": build_chat_completion,
    "/v1/responses": build_response,
    "/v1/messages": build_anthropic_message,
}


@contextmanager
def serve_scripted_model() -> Iterator[str]:
    """Serve one run of the scenario, and yield the server's URL. Only chat completions support streaming."""
    steps = count()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            reply = choose_reply(next(steps), request)
            if request.get("stream"):
                events = [*map(json.dumps, iter_chat_chunks(reply, request)), "[DONE]"]
                content_type, body = "text/event-stream", "".join(f"data: {event}\n\n" for event in events)
            else:
                content_type, body = "application/json", json.dumps(RESPONSE_BUILDERS[self.path](reply, request))
            self.send_response(200)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *args: object) -> None:
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
