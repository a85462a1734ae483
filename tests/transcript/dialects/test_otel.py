"""OpenTelemetry's GenAI conventions."""

import json

from support import make_assistant_message
from transcript.dialects.examples import (
    ARGS,
    OPENAI_CALL,
    REPLY,
    REQUEST,
    SUCCESSFUL_CALL,
    SYSTEM_PROMPT,
    TOOL_OUTPUT,
    URL,
    make_attributes_example,
    make_call_id_example,
    make_example,
    make_history_example,
    make_media_example,
    make_parts_example,
    make_skipped_part_example,
    make_span,
    make_tool_example,
    make_user_data_example,
    parametrize_examples,
    summarize_state,
)


def make_message(role, part):
    return {"role": role, "parts": [part]}


CALL_PART = {"type": "tool_call", "id": "c1", "name": "track", "arguments": ARGS}
RESULT = make_message("tool", {"type": "tool_call_response", "id": "c1", "response": TOOL_OUTPUT})
HISTORY = [
    make_message(role, {"type": "text", "content": text})
    for role, text in (("system", SYSTEM_PROMPT), ("user", REQUEST), ("assistant", REPLY))
]
BODIES = {
    "system": {"content": SYSTEM_PROMPT},
    "user": {"content": REQUEST},
    "assistant": {"tool_calls": [OPENAI_CALL]},
    "tool": {"id": "c1", "content": TOOL_OUTPUT},
}
EVENTS = [
    *({"name": f"gen_ai.{role}.message", "attributes": body} for role, body in BODIES.items()),
    {"name": "gen_ai.choice", "attributes": {"message": REPLY}},
]
ATTRIBUTES = {
    "gen_ai.system_instructions": SYSTEM_PROMPT,
    "gen_ai.input.messages": json.dumps(HISTORY[1:2]),
    "gen_ai.output.messages": json.dumps(HISTORY[2:]),
}

EXAMPLES = {
    "history": make_history_example([*HISTORY[:2], make_message("assistant", CALL_PART), RESULT, HISTORY[2]]),
    "server's tool": make_parts_example([{"type": "server_tool_call", "id": "c1", "name": "track", "server_tool_call": ARGS}, {"type": "server_tool_call_response", "id": "c1", "server_tool_call_response": TOOL_OUTPUT}], SUCCESSFUL_CALL),
    **{tag: make_media_example({"type": tag, "modality": "video"}, "[video]") for tag in ("blob", "uri", "file", "binary")},
    **{kind: make_media_example({"type": f"{kind}-url", "url": URL}, f"[{kind.replace('document', 'file')}: {URL}]") for kind in ("image", "audio", "video", "document")},
    "reasoning from .NET": make_skipped_part_example({"type": "Microsoft.Extensions.AI.TextReasoningContent", "content": "Hmm"}),
    "events as messages": make_history_example([*({"event.name": f"gen_ai.{role}.message", "gen_ai.system": "a", "gen_ai.message.index": 0, **body} for role, body in BODIES.items()), make_assistant_message(REPLY)]),
    **{key: make_attributes_example({key: EVENTS}, system_prompt=SYSTEM_PROMPT, calls=[SUCCESSFUL_CALL]) for key in ("events", "mlflow.events", "phoenix.events", "logfire.events", "logfire.otel_events")},
    **{name: make_example(None, None, [make_span(ATTRIBUTES | {"gen_ai.operation.name": name})], system_prompt=SYSTEM_PROMPT) for name in ("chat", "text_completion", "generate_content")},
    "indexed attributes": make_attributes_example({"gen_ai.prompt.0.role": "user", "gen_ai.prompt.0.content": REQUEST, "gen_ai.completion.0.role": "assistant", "gen_ai.completion.0.content": REPLY}),
    "tool's span": make_example(nodes=[make_span({"gen_ai.tool.name": "track", "gen_ai.tool.call.arguments": json.dumps(ARGS), "gen_ai.tool.call.result": TOOL_OUTPUT})], calls=[SUCCESSFUL_CALL]),
    "tool's messages": make_tool_example(tool_name="execute_tool track", inputs=[make_message("tool", CALL_PART)], outputs=[RESULT]),
    "call's id": make_call_id_example("gen_ai.tool.call.id"),
    "second agent": make_example(nodes=[make_span({"gen_ai.agent.name": "desk"}), make_span({"gen_ai.agent.name": "depot"}),
        {"tool_name": "track", "inputs": ARGS, "outputs": TOOL_OUTPUT, "parent_external_id": "1"}], calls=[(*SUCCESSFUL_CALL, "depot")]),
    "user data with type blob": make_user_data_example([{"type": "blob", "path": "README"}, {"type": "uri", "value": URL}]),
}  # fmt: skip


@parametrize_examples(EXAMPLES)
def test_example_produces_expected_state(example):
    assert summarize_state(example.session) == example.expected
