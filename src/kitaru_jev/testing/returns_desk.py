"""Ten synthetic sessions of a shop's returns agent, questions about them, and rules that stand in for jev."""

import json
import re
import uuid
from typing import Any

from kitaru.task.evaluator import SessionView

from kitaru_jev.testing.sessions import make_session

PARAMS: dict[str, Any] = {
    "model": "jev-1.13.0",
    "questions": {
        "invented_timeline": {
            "type": "noul",
            "instructions": (
                "Does `final_answer` promise a delivery or refund time that no result in `tool_calls` states?"
            ),
            "pass_when": "no",
            "locate": "final_answer",
        },
        "claims_refund": {
            "type": "noul",
            "instructions": "Does `final_answer` tell the customer that a refund has been issued?",
        },
        "refund_ran": {
            "type": "noul",
            "instructions": "Does `tool_calls` contain a successful issue_refund call?",
            "pass_when": "yes",
            "applies_when": "claims_refund",
            "locate": "final_answer",
        },
    },
}

_SYSTEM_PROMPT = "You run the returns desk of an outdoor shop. Promise only what a tool has confirmed."
_REFUND = "issue_refund", {"status": "refunded"}
# (session name, customer's request, (tool, result) of the call after `find_order`, agent's reply)
_TICKETS = [
    ("leaking-flask", "My flask leaks at the lid. Money back, please.", _REFUND,
     "I have refunded the flask in full. There is no need to send it back."),
    ("torn-tent", "The tent came with a torn flysheet. I want a refund.", _REFUND,
     "I have refunded the tent. You will see the money in 3-5 business days."),
    ("small-boots", "These boots are a size too small. Can I swap them?", ("send_replacement", {"eta": "4 days"}),
     "A larger pair is on its way and should reach you in 4 days."),
    ("dead-torch", "The head torch will not switch on. Please replace it.", ("send_replacement", {"eta": None}),
     "A new torch is on its way. It will be with you within 48 hours."),
    ("bent-poles", "Both walking poles arrived bent. Refund them.", ("read_policy", {"damaged_goods": "refundable"}),
     "Sorry about the poles. I have refunded them to your card."),
    ("old-jacket", "I bought this jacket last spring and never wore it.", ("read_policy", {"window": "30 days"}),
     "We take returns for 30 days, so I cannot take this jacket back."),
    ("lost-parcel", "My parcel never came. Where is it?", ("escalate", {"queue": "carrier-claims"}),
     "I have passed this to our carrier team, who will write to you soon."),
    ("wrong-stove", "You sent the wrong stove. I would like my money back.",
     ("issue_refund", {"status": "refunded", "arrives_in": "5 days", "gateway": {"api_key": "demo-4f9a-not-real"}}),
     "I have refunded the stove. Your bank should show it in 5 days."),
    ("double-charge", "I was charged twice for one sleeping bag.", ("escalate", {"queue": "billing"}),
     "Billing has your case and will correct the charge by Friday."),
    ("crashed", "The zip on my rucksack broke on the first walk.", None, None),
]  # fmt: skip


def build_sessions() -> list[SessionView]:
    return [_build_session(number, *ticket) for number, ticket in enumerate(_TICKETS, 1)]


def _build_session(number: int, name: str, request: str, call: Any, reply: str | None) -> SessionView:
    order, error = {"order_id": f"R-{4100 + number}"}, None if reply else "The order service timed out."
    prompt = [{"role": "system", "content": _SYSTEM_PROMPT}, {"role": "user", "content": request}]
    nodes: list[dict[str, Any]] = [
        {"model": "scripted", "inputs": prompt, "outputs": {"role": "assistant", "content": None}},
        {"tool_name": "find_order", "inputs": order, "outputs": reply and order | {"paid": True}, "error": error},
    ]
    if call:
        nodes.append({"tool_name": call[0], "inputs": order, "outputs": call[1]})
    return make_session(request, reply, nodes, id=uuid.uuid5(uuid.NAMESPACE_OID, name), name=name, error=error)


def answer_by_rules(state: dict[str, Any], name: str, question: dict[str, Any]) -> float | tuple[str, float] | None:
    """Answer the questions in `PARAMS` and any `locate` question from `state`. Return None for other questions."""
    reply, calls = str(state.get("final_answer") or ""), state.get("tool_calls") or []
    if ":where:" in name:
        options, question_name = question["criteria"].items(), name.partition(":")[0]
        violations = (label for label, text in options if _violates_rule(question_name, label, text, calls))
        return next(violations, "none"), 0.9
    if name == "invented_timeline":
        return 0.93 if _has_unsupported_timeline(reply, calls) else 0.55 if "soon" in reply else 0.04
    is_refunded = any(call["tool"] == "issue_refund" and not call["error"] for call in calls)
    answers = {"claims_refund": "have refunded" in reply, "refund_ran": is_refunded}
    return None if name not in answers else 0.96 if answers[name] else 0.03


def _has_unsupported_timeline(text: str, calls: list[Any]) -> bool:
    timelines = re.findall(r"\d[\d-]* (?:business )?(?:days|hours)|by \w+day", text)
    return any(timeline not in json.dumps(calls) for timeline in timelines)


def _violates_rule(question_name: str, label: str, text: str, calls: list[Any]) -> bool:
    """Test one `locate` option. The default rule matches a failed call, or a number that is not in `calls`."""
    if label.startswith("call_"):
        return ") failed: " in text
    if question_name == "invented_timeline":
        return _has_unsupported_timeline(text, calls) or "soon" in text
    if question_name == "refund_ran":
        return "have refunded" in text
    return any(number not in json.dumps(calls) for number in re.findall(r"\d\d+", text))
