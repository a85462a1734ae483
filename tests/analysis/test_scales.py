import pytest
from pytest import approx
from support import CHOICE, NOUL, SCORE

from kitaru_jev.analysis.scales import get_scale
from kitaru_jev.params.model import Params


@pytest.mark.parametrize(
    ("question", "max_score", "hold_band"),
    [
        (NOUL | {"fail_at": 0.9}, 1, approx((0.1, 0.8))),
        (NOUL | {"fail_at": 0.9, "pass_when": "no"}, 1, approx((0.2, 0.9))),
        (NOUL | {"pass_when": None}, 1, None),
        (CHOICE, 1, (0, 0.5)),
        (SCORE, 2, None),
    ],
)
def test_scale_depends_on_the_question_type(question, max_score, hold_band):
    scale = get_scale(Params.parse({"questions": {"q": question}}).questions["q"])
    assert scale.get_max_score() == max_score
    assert scale.get_hold_band() == hold_band


def test_choice_and_score_questions_have_confusion_matrices(cli, results, labels):
    outcomes = [{"c": "refund", "s": 1.6}, {"c": "swap", "s": 0.2}, {"c": "refund", "s": 1.2}, "error"]
    path = results(outcomes, {"questions": {"c": CHOICE, "s": SCORE}})
    label_options = labels(["Refund,2", "swap,muddled", "other,2.0", "swap,0"], "c,s")
    questions = cli("report", path, *label_options, "--json").json["questions"]
    choice, score = questions["c"], questions["s"]
    assert choice["label_counts"] == {"refund": 2, "swap": 1, "other": 0}
    assert choice["confusion"] == {"refund": {"refund": 1}, "swap": {"swap": 1}, "other": {"refund": 1}}
    assert choice["false_passes"] == 1
    assert (choice["accuracy"]["count"], choice["accuracy"]["total"]) == (2, 4)
    assert score["mean"] == {"value": approx(1), "count": 3}
    assert score["confusion"] == {"0": {"0": 1}, "2": {"2": 1, "1": 1}}
    assert score["pass_rate"] == {"count": 0, "total": 0, "low": None, "high": None}
