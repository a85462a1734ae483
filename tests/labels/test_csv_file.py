"""Reading the labels file through `report`, and concurrent writes."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import NOUL, PARAMS, SCORE

from kitaru_jev.labels.csv_file import LabelsFile

CANONICAL_CSV = "session_id,polite\ns0,pass\ns1,fail\n"
WRITER_SCRIPT = """
import sys
from pathlib import Path
from kitaru_jev.labels.csv_file import Author, Cell, save_labels

for number in range(15):
    cell = Cell(f"s{number}", "yes", 0, author=Author(sys.argv[1]))
    save_labels(Path("labels.csv"), ["polite"], lambda file: file.add_label("polite", cell))
"""


@pytest.fixture
def run_report(cli, results):
    def run_with_labels(content, params=PARAMS):
        Path("labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return cli("report", results([0.9, 0.9], params), "--labels", "labels.csv", "--json")

    return run_with_labels


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CANONICAL_CSV.replace("\n", "\r\n"),
        CANONICAL_CSV.replace("\n", "\r"),
        "sep=;\n" + CANONICAL_CSV.replace(",", ";"),
        CANONICAL_CSV.replace(",", "\t"),
        CANONICAL_CSV.upper(),
        '"Polite" labels\nsession_id,polite,note\n"s0" ,"pass" ,"refund" was promised\ns1,fail\n',
        "session_id,polite,Polite\ns0,pass,\ns1,,fail\n",
        ' Session ID , Polite\n s0 , "pass"\ns1,\xa0fail \n',
        "Labels, for March; final\n\n,\nsession_id,polite\n\ns0,pass\n,\ns1,fail\n",
        'notes,polite,session_id\n"a, b\nc",absent,s0\ncafé,present,s1,\n'.encode("cp1252"),
        "session_id,polite\ns0,yes\ns1,no\ns0,pass\nsession_id,polite\n",
    ],
    ids=repr,
)
def test_csv_variants_give_the_same_report(run_report, content):
    assert run_report(content).json == run_report(CANONICAL_CSV).json


def test_yes_and_no_map_to_verdicts_through_pass_when(run_report):
    result = run_report("session_id,polite\ns0,yes\ns1,yes\n", {"questions": {"polite": NOUL | {"pass_when": "no"}}})
    assert result.json["questions"]["polite"]["correct_failures"] == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\nsession_id,polite\ns0,pass\ns1,okay\n", "row 4, column polite: 'okay' is not a label"),
        ("session_id,polite\n,pass\n", "row 2 has a value under polite and no session_id"),
        ('session_id,polite\ns0,"pass\ns1,fail\n', "row 2 is not valid CSV"),
        ("id,polite\ns0,pass\n", "has no session_id column"),
        ("session_id,kind\ns0,pass\n", "no column for any question"),
        ("session_id,polite,split\ns0,pass,holdout\n", "Use train, dev or test"),
        (CANONICAL_CSV.encode("utf-16"), "is not UTF-8"),
        (CANONICAL_CSV + "s2;fail\n", "row 4 is not separated by"),
    ],
    ids=range(8),
)
def test_invalid_file_is_rejected_with_its_location(run_report, content, message):
    result = run_report(content)
    assert result.status == 2
    assert message in result.err


def test_conflicting_and_unmatched_labels_are_reported(run_report):
    report = run_report(CANONICAL_CSV + "s0,fail\ns9,pass\n").json["questions"]["polite"]
    assert report["conflicting_labels"] == {"s0": ["pass (row 2)", "fail (row 4)"]}
    assert report["unmatched_labels"] == ["s9"]
    assert (report["uncertain"], report["correct_passes"], report["false_passes"]) == (1, 0, 1)


def test_report_excludes_train_and_test_labels(run_report):
    report = run_report("session_id,polite,split\ns0,pass,train\ns1,fail,Test\n").json["questions"]["polite"]
    assert report["labels_set_aside"] == {"train": 1, "test": 1}
    assert report["unlabelled"] == 2


def test_label_is_not_applicable_if_its_condition_is_labelled_no(run_report):
    questions = {"polite": NOUL | {"applies_when": "asked"}, "asked": NOUL | {"pass_when": None}}
    result = run_report("session_id,asked,polite\ns0,no,no\ns1,yes,no\n", {"questions": questions})
    report = result.json["questions"]["polite"]
    assert report["labelled_not_applicable"] == 1
    assert report["false_passes"] == 1


def test_number_that_matches_two_levels_is_rejected(run_report):
    result = run_report("session_id,polite\ns0,2\n", {"questions": {"polite": SCORE | {"criteria": ["1", "2", "3"]}}})
    assert result.status == 2
    assert "'level 0'" in result.err


@pytest.mark.parametrize("question", ["polite", "supported"])
def test_finding_column_is_ignored_in_session_level_labels(cli, results, labels, question):
    path = results([0.99], PARAMS | {"questions": {question: NOUL}})
    result = cli("report", path, *labels(["no,Too curt"], f"{question},Finding"), "--json")
    assert result.json["questions"][question]["false_passes"] == 1


@pytest.mark.slow
def test_concurrent_writers_lose_no_row_and_leave_no_temporary_file():
    writers = [subprocess.Popen([sys.executable, "-c", WRITER_SCRIPT, name]) for name in "abcdef"]
    assert [writer.wait(120) for writer in writers] == [0] * 6
    assert len(list(LabelsFile.read(Path("labels.csv"), ["polite"]).iter_cells("polite"))) == 90
    assert list(Path().glob(".labels*")) == []
