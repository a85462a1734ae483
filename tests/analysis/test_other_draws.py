"""Error gates with one labels file for several releases."""

import io
from pathlib import Path

import pytest
from support import PARAMS, make_sessions, write_json

from kitaru_jev.labels.draws import Draw, save_draw

WEEK_1, WEEK_2 = ([f"{prefix}{n}" for n in range(60)] for prefix in "ab")
GATE = "--max-false-pass", 0.3, "--min-coverage", 0.8
CALIBRATION = "--max-false-pass", 0.3, "--max-false-fail", 0.3, "--test"


@pytest.fixture
def write_inputs(results, labels):
    """Write a perfect judge's results for `session_ids`, and a label for every session of the drawn `populations`."""

    def write_files(session_ids, *populations, is_recorded=True):
        cells = {}
        for population in populations:
            draw = Draw.from_session_ids(population)
            if is_recorded:
                save_draw(Path("labels.csv"), draw)
            for id_ in population:
                index = int(id_[1:])
                cells[id_, draw.id] = f"{('fail', 'pass')[index % 2]},{'test' if index >= 40 else 'dev'},random,label"
        options = labels({}, "polite,split,drawn,drawn_by,draw")
        with Path("labels.csv").open("a") as file:
            file.writelines(f"{id_},{cell},{draw_id}\n" for (id_, draw_id), cell in cells.items())
        return results({id_: (0.01, 0.99)[int(id_[1:]) % 2] for id_ in session_ids}), *options

    return write_files


@pytest.mark.parametrize(
    ("session_ids", "populations"),
    [
        (WEEK_2, [WEEK_1, WEEK_2]),
        ([*WEEK_2, "c1"], [WEEK_1, WEEK_2]),
        (WEEK_2, [WEEK_1, WEEK_2, WEEK_1 + WEEK_2]),
    ],
    ids=["weekly draws", "a session after the draw", "a later draw over both"],
)
def test_labels_of_another_release_are_left_out(cli, get_report, write_inputs, session_ids, populations):
    inputs = write_inputs(session_ids, *populations)
    result = cli("report", *inputs, *GATE)
    assert result.status == 0, result.out
    assert "Labels of other draws, not counted: 40." in result.out
    assert get_report(*inputs)["labels_of_other_draws"] == WEEK_1[:40]
    assert cli("calibrate", *inputs, *CALIBRATION).status == 0


@pytest.mark.parametrize(
    ("session_ids", "populations", "is_recorded", "absent_count"),
    [
        (WEEK_2[20:], [WEEK_1, WEEK_2], True, 10),
        (WEEK_2[20:], [WEEK_2[:20], WEEK_2], True, 10),
        (WEEK_2[20:], [WEEK_2[20:], WEEK_2], True, 10),
        (WEEK_2, [WEEK_1[:30], WEEK_1[30:]], True, 20),
        (WEEK_2, [WEEK_1, WEEK_2], False, 20),
    ],
    ids=["part of a draw", "a cohort's draw", "all but a cohort", "every draw", "no draws file"],
)
def test_lost_sessions_fail_an_error_gate(cli, write_inputs, session_ids, populations, is_recorded, absent_count):
    result = cli("report", *write_inputs(session_ids, *populations, is_recorded=is_recorded), *GATE, "--json")
    [gate] = (gate for gate in result.json["gates"] if gate["gate"] == "max-false-pass")
    assert not gate["passed"]
    assert f"({absent_count} absent from the results)" in gate["detail"]
    assert all("Add their results" in gate["detail"] for gate in result.json["gates"] if not gate["passed"])


def test_test_split_gate_names_absent_labels_and_a_fix_that_works(cli, results, write_inputs):
    path, *options = write_inputs(WEEK_2[:50], WEEK_2)
    result = cli("calibrate", path, *options, *CALIBRATION)
    assert result.status == 1
    assert "(5 absent from the results)" in result.err
    assert "Add their results" in result.err
    remainder = results({id_: (0.01, 0.99)[int(id_[1:]) % 2] for id_ in WEEK_2[50:]}, name="remainder.jsonl")
    assert cli("calibrate", path, remainder, *options, *CALIBRATION).status == 0


def test_label_of_another_version_on_a_server_is_absent_only_if_deleted(cli, kitaru, jev, monkeypatch):
    sessions, params, jev.answers = make_sessions(8), write_json("p.json", PARAMS), {"polite": 0.95}
    old_ids = kitaru.record_sessions(sessions[:4])
    new_ids = kitaru.record_version(old_ids[0], sessions[4:])
    monkeypatch.setattr("sys.stdin", io.StringIO("y" * 8))
    cli("label", params, "--agent", kitaru.name, "--labels", "labels.csv", "--sample", 8, "--no-split")
    cli("run", params, "--agent", kitaru.name, "--evaluator", kitaru.name)
    options = "--labels", "labels.csv", "--params", params, "--model", "stand-in", "--max-false-fail", 0.6
    options += "--min-coverage", 1
    assert cli("report", "--agent", f"{kitaru.name}@latest", *options).status == 0
    assert "(6 absent from the results)" in cli("report", *new_ids[:2], *options).err
    kitaru.run(kitaru.client.sessions.delete(new_ids[0]))
    assert "(1 absent from the results)" in cli("report", "--agent", f"{kitaru.name}@latest", *options).err
