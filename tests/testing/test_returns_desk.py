"""The rules that stand in for jev locate the actual failures in the sample sessions."""

from kitaru_jev import evaluate
from kitaru_jev.testing import returns_desk
from kitaru_jev.verdicts.details import RowDetails


def collect_quotes(params):
    """Return the quote of the first location of each row that has one, by session name and question."""
    return {
        (view.session.name, row.name): locations[0].quote
        for view in returns_desk.build_sessions()
        for row in evaluate(view, **params)
        if (locations := RowDetails.from_explanation(row.explanation).locations)
    }


def test_rules_locate_the_sentence_of_each_failure(jev):
    assert collect_quotes(returns_desk.PARAMS) == {
        ("torn-tent", "invented_timeline"): "You will see the money in 3-5 business days.",
        ("dead-torch", "invented_timeline"): "It will be with you within 48 hours.",
        ("bent-poles", "refund_ran"): "I have refunded them to your card.",
        ("lost-parcel", "invented_timeline"): "I have passed this to our carrier team, who will write to you soon.",
        ("double-charge", "invented_timeline"): "Billing has your case and will correct the charge by Friday.",
    }


def test_rules_locate_the_failed_tool_call(jev):
    question = {"type": "noul", "instructions": "Did a call go wrong?", "pass_when": "no", "locate": "tool_calls"}
    assert collect_quotes({"questions": {"call_failed": question}}) == {
        ("crashed", "call_failed"): 'find_order({"order_id": "R-4110"}) failed: The order service timed out.'
    }
