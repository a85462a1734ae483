"""The scenario that every framework runs, and its two tools. Tool names and docstrings appear in the recordings."""

import json
from pathlib import Path

RECORDINGS_DIRECTORY = Path(__file__).parent.parent / "tests/recordings"
_SCENARIO = json.loads((RECORDINGS_DIRECTORY / "scenario.json").read_text())

MODEL = "gpt-4o-mini"  # several frameworks enable tools only for model names that they recognise
SYSTEM_PROMPT = _SCENARIO["system_prompt"]
REQUEST = _SCENARIO["request"]
CALLS = _SCENARIO["calls"]
FINAL_ANSWER = _SCENARIO["final_answer"]


def find_order(order_id: str) -> str:
    """Look an order up.

    Args:
        order_id: The order's number.
    """
    return CALLS[0]["result"]


def issue_refund(order_id: str) -> str:
    """Refund an order.

    Args:
        order_id: The order's number.
    """
    raise RuntimeError(CALLS[1]["error"])


TOOLS = [find_order, issue_refund]
ORDER_SCHEMA = {"type": "object", "properties": {"order_id": {"type": "string"}}, "required": ["order_id"]}
