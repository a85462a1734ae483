"""The Model Context Protocol."""

import json

from transcript.dialects.examples import (
    ARGS,
    DATA,
    FAILED_CALL,
    FAILED_ERROR,
    TOOL_OUTPUT,
    URL,
    make_media_example,
    make_request_example,
    make_tool_example,
    make_user_data_example,
    parametrize_examples,
    summarize_state,
)

RESOURCE = {"type": "resource", "resource": {"uri": URL, "text": "The terms"}}
LINK = {"type": "resource_link", "uri": URL}
TEXT = [{"type": "text", "text": TOOL_OUTPUT}]
ERROR_TEXT = "Error executing tool track: no"

EXAMPLES = {
    **{kind: make_media_example({"type": kind, "data": "AA", "mimeType": "a/b", "_meta": {"a": 1}}, f"[{kind}]") for kind in ("image", "audio")},
    "blob": make_media_example({"type": "resource", "resource": {"uri": URL, "blob": "AA"}}, f"[file: {URL}]"),
    "resources": make_request_example([RESOURCE, LINK], [RESOURCE, LINK]),
    "result": make_tool_example(outputs={"content": TEXT, "_meta": {"a": 1}}, left_out=["/outputs/_meta"]),
    **{flag: make_tool_example(("track", ARGS, {flag: True}, FAILED_ERROR), outputs={flag: True}) for flag in ("isError", "is_error")},
    "result serialized by the Python SDK": make_tool_example(outputs={"meta": None, "content": TEXT, "is_error": False, "result_type": "complete", "structured_content": {"result": TOOL_OUTPUT}}),
    "failure": make_tool_example(FAILED_CALL, outputs={"content": TEXT, "isError": True}),
    "duplicate structured content": make_tool_example(("track", ARGS, DATA), outputs={"content": [{"type": "text", "text": json.dumps(DATA)}], "structuredContent": DATA}),
    "distinct structured content": make_tool_example(("track", ARGS, {"content": TEXT, "structuredContent": DATA}), outputs={"content": TEXT, "structuredContent": DATA}),
    "error text": make_tool_example(("track", ARGS, ERROR_TEXT, FAILED_ERROR), outputs=ERROR_TEXT),
    "user data with content": make_user_data_example({"content": [{"sku": 1}]}),
}  # fmt: skip


@parametrize_examples(EXAMPLES)
def test_example_produces_expected_state(example):
    assert summarize_state(example.session) == example.expected
