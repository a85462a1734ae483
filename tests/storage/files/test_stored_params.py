import json
import os
from itertools import islice
from pathlib import Path

import pytest
from support import NOUL, PARAMS, write_json, write_jsonl

from kitaru_jev import InputError
from kitaru_jev.storage.files.results import MAX_LOOKAHEAD_LINES, Row, read_rows
from kitaru_jev.storage.files.stored_params import parse_stored_rubric

ROW = {"session_id": "s", "name": "polite", "score": 0.9}


def test_rubrics_of_equivalent_params_are_equal():
    respelled = {"questions": {"polite": NOUL | {"pass_when": "Yes"}}, "state": "outcome", "model": "jev-1.13.0"}
    assert len({parse_stored_rubric(PARAMS), parse_stored_rubric(respelled)}) == 1
    assert parse_stored_rubric(PARAMS) != parse_stored_rubric(PARAMS | {"state": "full"})


@pytest.mark.parametrize(
    "params", [None, {}, [], "text", {"rubric": "Be kind"}, {"questions": {}}, {"rubric": "\ud800"}]
)
def test_another_evaluators_params_have_no_rubric(params):
    assert parse_stored_rubric(params) is None


def test_rows_share_one_rubric_regardless_of_key_order():
    stored = {"evaluator_params": PARAMS}
    write_jsonl("r.jsonl", [ROW | stored, stored | ROW, ROW | stored | {"source": "x"}, ROW | stored | {"extra": {}}])
    rows = [row for _, row in read_rows(Path("r.jsonl"))]
    assert [row.rubric is parse_stored_rubric(PARAMS) for row in rows] == [True] * 4
    assert [row.to_dict()["evaluator_params"] for row in rows] == [PARAMS] * 4
    assert rows[2].source == "x"


def test_invalid_params_error_names_the_line():
    write_jsonl("r.jsonl", [ROW, ROW | {"evaluator_params": PARAMS | {"state": "all"}}])
    with pytest.raises(InputError, match=r"line 2 .* state is not valid"):
        list(read_rows(Path("r.jsonl")))


CONDITIONAL = {
    "state": "full",
    "questions": {
        "zebra": NOUL | {"applies_when": "asked"},
        "polite": NOUL | {"pass_at": 1.0},
        "asked": {"type": "noul", "instructions": "Was anything asked?"},
    },
}


def format_line(name, params):
    return json.dumps(Row(**ROW | {"name": name}, evaluator_params=params).to_dict()) + "\n"


def build_lines(params=CONDITIONAL):
    return [format_line(name, params) for name in params["questions"]]


def read_row_names(lines):
    Path("r.jsonl").write_text("".join(lines))
    return [row.rubric.row_names for _, row in read_rows(Path("r.jsonl"))]


def test_line_stores_its_question_and_its_condition():
    stored_questions = [list(json.loads(line)["evaluator_params"]["questions"]) for line in build_lines()]
    assert stored_questions == [["zebra", "asked"], ["polite"], ["asked"]]


@pytest.mark.parametrize("layout", [{}, {"sort_keys": True}, {"separators": (",", ":")}])
def test_full_params_are_reassembled_in_order(layout):
    lines = [json.dumps(json.loads(line), **layout) + "\n" for line in reversed(build_lines())]
    assert read_row_names(lines) == [["zebra", "polite", "asked"]] * 3
    assert next(read_rows(Path("r.jsonl")))[1].rubric.dump_params() == CONDITIONAL


def test_rows_keep_their_fragment_if_a_question_is_absent_or_edited():
    lines = build_lines()
    assert read_row_names(lines[:2]) == [["zebra", "asked"], ["polite"]]
    assert read_row_names([*lines, lines[1].replace("full", "outcome")])[3] == ["polite"]


def test_two_params_in_one_file_are_reassembled_separately():
    assert read_row_names([*build_lines(PARAMS), *build_lines()]) == [["polite"], *[["zebra", "polite", "asked"]] * 3]


def test_pipe_is_read_like_a_file():
    read_fd, write_fd = os.pipe()
    with os.fdopen(write_fd, "w") as pipe:
        pipe.writelines(build_lines())
    with os.fdopen(read_fd):
        assert [len(row.rubric.row_names) for _, row in read_rows(Path(f"/dev/fd/{read_fd}"))] == [3] * 3


def build_findings_lines(count):
    params = {
        "findings": "/findings",
        "report": "/report",
        "objectives": [f"Objective {n}" for n in range(count)],
        "questions": {f"q{n}": f"Is `finding` of kind {n}?" for n in range(count)} | {"duplicate": "Seen before?"},
        "report_questions": {"clear": {"instructions": "Is `report` clear?", "criteria": ["no", "yes"]}},
        "floor": {f"finding_q{n}_rate": 0.5 for n in range(count)} | {"objectives_detected_rate": 1, "clear": 0},
    }
    rubric = parse_stored_rubric(params)
    return rubric, [format_line(name, params) for name in rubric.row_names]


def test_findings_lines_grow_linearly_and_reassemble_their_params():
    (rubric, few), (_, many) = build_findings_lines(10), build_findings_lines(100)
    assert len("".join(many)) < 10 * len("".join(few))
    Path("r.jsonl").write_text("".join(reversed(few)))
    assert {row.rubric for _, row in read_rows(Path("r.jsonl"))} == {rubric}


def test_single_findings_metric_matches_its_full_params(cli):
    rubric, lines = build_findings_lines(3)
    Path("r.jsonl").write_text("".join(line for line in lines if '"name": "finding_q1_rate"' in line))
    command = "report", "r.jsonl", "--question", "finding_q1_rate", "--params"
    params = rubric.dump_params()
    assert cli(*command, write_json("p.json", params)).status == 0
    params["questions"]["q1"]["instructions"] = "Is it odd?"
    assert "differ in questions" in cli(*command, write_json("p.json", params)).err


def test_rows_are_yielded_before_the_rest_of_the_file_is_read():
    Path("r.jsonl").write_text("".join(build_lines() * 2) + "not JSON\n")
    rows = read_rows(Path("r.jsonl"))
    assert [len(row.rubric.row_names) for _, row in islice(rows, 6)] == [3] * 6
    with pytest.raises(InputError, match=r"line 7 .* Invalid JSON"):
        next(rows)


def test_full_params_are_reassembled_from_beyond_the_lookahead():
    first, *others = build_lines()
    row_names = read_row_names([first] * (MAX_LOOKAHEAD_LINES + 1) + others)
    assert row_names == [["zebra", "polite", "asked"]] * (MAX_LOOKAHEAD_LINES + 3)
    assert read_row_names([first] * (MAX_LOOKAHEAD_LINES + 1)) == [["zebra", "asked"]] * (MAX_LOOKAHEAD_LINES + 1)


@pytest.mark.parametrize(
    "line", [b"[1]", b"{}", b'{"session_id": "\xff", "name": "q", "score": 1}', b"[" * 100_000], ids=len
)
def test_invalid_line_raises_input_error(line):
    Path("r.jsonl").write_bytes(line)
    with pytest.raises(InputError, match="line 1 is not a result"):
        list(read_rows(Path("r.jsonl")))
