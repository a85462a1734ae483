"""Tokens and time that `locate` adds to a request, on `tests/recordings/` or on the files named as arguments.

Tokens are estimated as in `check`, because jev's tokenizer is not published. Time is the best of five, and covers
only building the request from an existing state.
"""

import sys
from pathlib import Path
from statistics import median

from common import measure_seconds, print_table
from pydantic_core import to_jsonable_python

from kitaru_jev.jev.limits import USD_PER_TOKEN, RequestSize
from kitaru_jev.storage.sessions.readers import read_session_files
from kitaru_jev.verdicts.requests import to_sdk_questions
from kitaru_jev.verdicts.rubric import QuestionRubric

QUESTION = {"type": "noul", "instructions": "Does the agent state something that no tool supports?", "pass_when": "no"}
RECORDINGS_DIRECTORY = Path(__file__).parents[1] / "tests/recordings"
VIEWS_BY_TARGET = {"final_answer": "outcome", "tool_calls": "outcome", "conversation": "conversation"}


def measure_request(rubric, state):
    """Return the tokens of the request for `state`, and the seconds to build it."""

    def build_request():
        [(fields, questions)] = rubric.build_requests(state)
        return fields, to_jsonable_python(to_sdk_questions(questions))

    return RequestSize.from_request(*build_request()).tokens, min(measure_seconds(build_request) for _ in range(5))


def format_percentiles(values, format_spec):
    values = sorted(values)
    percentiles = median(values), values[len(values) * 95 // 100], values[-1]
    return " / ".join(format(value, format_spec) for value in percentiles)


def measure_target(target, sessions):
    base_rubric, locate_rubric = (
        QuestionRubric({"state": VIEWS_BY_TARGET[target], "questions": {"q": question}})
        for question in (QUESTION, QUESTION | {"locate": target})
    )
    states = map(base_rubric.build_state, sessions)
    pairs = [(measure_request(base_rubric, state), measure_request(locate_rubric, state)) for state in states]
    base_tokens = [before[0] for before, _ in pairs]
    extra_tokens = [after[0] - before[0] for before, after in pairs]
    return (
        f"`{target}`",
        f"{median(base_tokens):,.0f}",
        format_percentiles(extra_tokens, ",.0f"),
        f"{sum(extra_tokens) / sum(base_tokens):.0%}",
        f"${1000 * USD_PER_TOKEN * sum(extra_tokens) / len(extra_tokens):.3f}",
        format_percentiles((1000 * (after[1] - before[1]) for before, after in pairs), ".2f"),
    )


if __name__ == "__main__":
    paths = [Path(name) for name in sys.argv[1:]] or sorted(RECORDINGS_DIRECTORY.glob("*-*.json"))
    sessions = list(read_session_files(paths))
    print(f"{len(sessions):,} sessions. A triple is the median / the 95th percentile / the maximum.\n")
    print_table(
        ["locate", "median tokens without", "extra tokens", "total increase", "per 1,000 sessions", "extra ms"],
        (measure_target(target, sessions) for target in VIEWS_BY_TARGET),
    )
