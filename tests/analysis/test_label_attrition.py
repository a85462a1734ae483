import pytest

from kitaru_jev.analysis.label_attrition import find_attrition
from kitaru_jev.labels.model import Annotation
from kitaru_jev.labels.parsing import Label
from kitaru_jev.labels.splits import get_sampling_key


@pytest.mark.parametrize("is_after_verdict", [True, False])
def test_answer_edited_after_its_verdict_ends_the_sample_but_a_chosen_session_does_not(is_after_verdict):
    keys = sorted((f"s{index}" for index in range(6)), key=get_sampling_key)
    recorded = {
        key: [Annotation(key, Label("pass"), "yes", None, selection="random", is_in_key_order=True)] for key in keys
    }
    current = {key: annotations for key, annotations in recorded.items() if key != keys[2]}
    recorded[keys[2]] = [
        Annotation(keys[2], Label("fail"), "no", None, selection="verdict", is_after_verdict=is_after_verdict)
    ]
    assert find_attrition(recorded, current, keys).excluded == set(keys[3:] if is_after_verdict else ())
