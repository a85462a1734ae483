"""`kitaru-jev label` in the terminal."""

import csv
import io
import os
import pty
import re
import shutil
import subprocess
import termios
import uuid
from collections import Counter
from pathlib import Path

import pytest
from support import CHOICE, COMMAND, NOUL, PARAMS, ROOT, SCORE, make_sessions, wait_until, write_json, write_sessions

from kitaru_jev.labels.splits import get_sampling_key
from kitaru_jev.storage.sessions.digest import compute_session_digest
from kitaru_jev.testing import make_session

LABELS_PATH = Path("labels.csv")
CONDITIONAL_PARAMS = {"questions": {"polite": NOUL | {"applies_when": "asked"}, "asked": NOUL | {"pass_when": None}}}
TWO_QUESTION_PARAMS = {"questions": {"polite": NOUL, "kind": NOUL}}


def get_sampling_order(session_count):
    return sorted((str(view.session.id) for view in make_sessions(session_count)), key=get_sampling_key)


def read_columns(*columns):
    with LABELS_PATH.open(newline="", encoding="utf-8-sig") as file:
        return [tuple(row.get(name) or "" for name in columns) for row in csv.DictReader(file)]


def build_label_args(sessions, params=PARAMS):
    """`sessions` is a count or a list."""
    path = write_sessions("s.jsonl", make_sessions(sessions) if isinstance(sessions, int) else sessions)
    return "label", write_json("p.json", params), "--sessions", path, "--labels", LABELS_PATH


@pytest.fixture
def run_label(cli, monkeypatch):
    monkeypatch.setenv("LOGNAME", "first")

    def run_with_keys(keys, sessions, *options, params=PARAMS):
        monkeypatch.setattr("sys.stdin", io.StringIO(keys) if isinstance(keys, str) else keys)
        return cli(*build_label_args(sessions, params), *options)

    return run_with_keys


@pytest.fixture
def get_report(cli, results):
    def run_report(session_count, *options):
        views = make_sessions(session_count)
        metadata = {str(view.session.id): {"digest": compute_session_digest(view)} for view in views}
        path = results(dict.fromkeys(get_sampling_order(session_count), 0.9), metadata=metadata)
        return cli("report", path, "--labels", LABELS_PATH, *options, "--json").json["questions"]["polite"]

    return run_report


def test_each_answer_is_saved_and_a_later_run_resumes(run_label):
    params = {"questions": {"polite": NOUL, "done": CHOICE | {"criteria": ["refund", "=1+1"]}, "clear": SCORE}}
    first, second = get_sampling_order(2)
    run_label("?y2", 2, "--no-split", params=params)
    assert NOUL["instructions"] not in run_label("0q", 2, "--no-split", params=params).out.split("Session 2")[0]
    assert first not in run_label("u\ns\nm\n", 2, "--no-split", params=params).out
    assert read_columns("session_id", "labeller", "drawn", "drawn_by", "polite", "done", "clear") == [
        (first, "first (login)", "random", "label", "yes", "'=1+1", "0"),
        (second, "first (login)", "random", "label", "uncertain", "", "missing"),
    ]


def test_output_has_only_the_masked_state(run_label):
    session = make_session("HIDDEN", "Line one\n\x1b[2Jpassword=t9Xk2mQv")
    output = run_label("n", [session], params=PARAMS | {"include": ["final_answer"]}).out
    assert "  final answer\n  │ Line one\n  │ \\x1b[2Jpassword=[masked password #1]" in output
    assert "HIDDEN" not in output


def test_saving_preserves_the_format_and_other_content_of_the_file(run_label):
    session_id = uuid.UUID(int=1)
    LABELS_PATH.write_bytes(f"\ufeffMy labels\r\nnote;Session_ID\r\nkeep me;{session_id}".encode())
    run_label("n", 1)
    assert [";".join(line.split(";")[:7]) for line in LABELS_PATH.read_text().splitlines()] == [
        "\ufeffMy labels",
        "note;Session_ID;labeller;drawn;drawn_by;split;polite",
        f"keep me;{session_id}",
        f";{session_id};first (login);random;label;dev;no",
    ]


def test_question_is_skipped_if_its_condition_is_no(run_label):
    assert "applies only if" in run_label("nyn", 2, params=CONDITIONAL_PARAMS).out
    assert read_columns("asked", "polite") == [("no", "n/a"), ("yes", "no")]


@pytest.mark.slow
def test_only_previously_unlabelled_sessions_join_the_test_split(run_label):
    run_label("y" * 40, 40)
    splits = Counter(split for (split,) in read_columns("split"))
    assert 6 < splits["test"] == 40 - splits["dev"] < 18
    LABELS_PATH.unlink()
    run_label("y" * 40, 40, "--no-split")
    assert set(read_columns("split")) == {("",)}
    run_label("y" * 40, 40, params=TWO_QUESTION_PARAMS)
    assert read_columns("split") == [("dev",)] * 40


def test_ambiguous_labels_are_written_in_an_unambiguous_spelling(run_label):
    questions = {"a": SCORE | {"criteria": ["Missing", "Complete"]}, "b": SCORE | {"criteria": ["1", "2", "3"]}}
    run_label("m1", 1, params={"questions": questions})
    assert read_columns("a", "b") == [("(missing)", "level 1")]


def test_sample_is_the_same_for_every_labeller_and_counts_skipped_sessions(run_label, get_report):
    sample = get_sampling_order(50)[:10]
    run_label("yns" + "y" * 20, 50, "--sample", 10)
    assert read_columns("session_id") == [(session_id,) for session_id in sample if session_id != sample[2]]
    true_rate = get_report(50)["true_failure_rate"]
    assert true_rate["labelled"] == 9
    assert true_rate["passed_over"] == 1
    output = run_label("y" * 20, make_sessions(50)[::-1], "--sample", 10, "--labeller", "second").out
    assert re.findall(r"of 10: (\S+)", output) == sample


def test_sessions_selected_by_id_are_not_random_until_the_sample_includes_them(run_label, get_report):
    order = get_sampling_order(20)
    run_label("nn", 20, order[1], order[15].upper())
    assert read_columns("session_id", "drawn") == [(order[1], ""), (order[15], "")]
    assert get_report(20)["true_failure_rate"] is None
    run_label("yy", 20, "--sample", 3)
    assert read_columns("drawn") == [("random",), ("",), ("random",), ("random",)]
    assert get_report(20)["true_failure_rate"]["labelled"] == 3
    run_label("y", 20, order[0], params=TWO_QUESTION_PARAMS)
    assert read_columns("kind", "drawn")[-1] == ("yes", "")


def test_release_0_1_file_is_resumed_unless_a_labeller_is_named(run_label):
    shutil.copy(ROOT / "tests/released/0.1.0/labels.csv", LABELS_PATH)
    original_rows = read_columns("session_id", "polite")
    assert re.findall(r"of 6: (\S+)", run_label("y", 6).out) == [str(uuid.UUID(int=6))]
    assert read_columns("session_id", "polite")[:5] == original_rows
    assert set(read_columns("drawn")) == {("random",)}
    assert "Saved 6 labels" in run_label("y" * 6, 6, "--labeller", "second").out


@pytest.mark.parametrize("original", [None, "", '"session_id","asked",note\n{1},no,"kept"\n\n'])
def test_undo_across_sessions_restores_the_original_file(run_label, original):
    if original is not None:
        original = original.format(*get_sampling_order(6))
        LABELS_PATH.write_text(original)
    assert "Saved 0 labels" in run_label("nysn" + "<" * 5, 6, params=CONDITIONAL_PARAMS).out
    assert (LABELS_PATH.read_bytes().decode() if LABELS_PATH.exists() else None) == original


def test_undone_question_is_asked_again(run_label):
    run_label("yy<<nsy\x7f\x7fyn", 4)
    assert read_columns("session_id", "polite") == list(zip(get_sampling_order(4), ["no", "yes", "no"], strict=False))


def test_row_saved_concurrently_under_the_same_name_survives_save_and_undo(run_label):
    class KeysWithConcurrentWrites(io.StringIO):
        """Appends a row at each `!`, as another process would."""

        def read(self, size):
            if (key := super().read(size)) == "!":
                text = LABELS_PATH.read_text() if LABELS_PATH.exists() else "session_id,labeller,polite\n"
                LABELS_PATH.write_text(f"{text}{get_sampling_order(2)[0]},first (login),no\n")
            return key

    run_label(KeysWithConcurrentWrites("!y!<y"), 2)
    assert read_columns("polite") == [("no",), ("no",), ("yes",)]


@pytest.mark.slow
def test_concurrent_labellers_lose_no_label():
    command, names = [*COMMAND, *build_label_args(40)], ("a", "b")
    processes = [
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | {"LOGNAME": name})
        for name in names
    ]
    for process in processes:  # both must be at the first prompt, so that their saves overlap
        assert any(b"[q] quit" in line for line in process.stdout)
    for process in processes:
        process.stdin.write(b"y" * 40)
        process.stdin.flush()
    for process in processes:
        process.communicate(timeout=120)
        assert process.returncode == 0
    assert Counter(read_columns("labeller")) == {(f"{name} (login)",): 40 for name in names}


def test_same_login_in_two_files_counts_as_two_labellers(run_label, get_report):
    run_label("yn", 2)
    LABELS_PATH.rename("other.csv")
    run_label("yy", 2)
    agreement = get_report(2, "--labels", "other.csv")["agreement"]
    assert (agreement["count"], agreement["total"]) == (1, 2)
    assert "Saved 0 labels" in run_label("nn", 2, "--labeller", "First").out


def test_settling_a_conflict_adds_a_row_and_preserves_the_original_labels(run_label, get_report, monkeypatch):
    run_label("yyn", 3, "--no-split")
    LABELS_PATH.rename("other.csv")
    monkeypatch.setenv("LOGNAME", "second")
    run_label("ynn", 3, "--no-split")
    assert not re.search(r"\((first|second)", run_label("yny", 3, "--labeller", "=Third", "--no-split").out)
    other_file = "--labels", "other.csv"
    before, original_rows = get_report(3, *other_file), read_columns("session_id", "labeller", "polite")
    output = run_label("ny", 3, "--conflicts", *other_file).out
    assert "no (=third, row 6 of labels.csv)\n  yes (first (login), row 3 of other.csv)" in output
    assert read_columns("session_id", "labeller", "polite")[:6] == original_rows
    assert read_columns("settles", "drawn", "polite")[6:] == [("yes", "", "no"), ("yes", "", "yes")]
    after = get_report(3, *other_file)
    assert (before["uncertain"], after["uncertain"]) == (2, 0)
    assert after["agreement"] == before["agreement"]
    assert "Saved 0 labels" in run_label("y", 3, "--conflicts", *other_file).out


@pytest.mark.parametrize("line_count", [20, 24, 50])
def test_long_session_is_folded_to_the_terminal_height_until_unfolded(run_label, monkeypatch, line_count):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("LINES", str(line_count))
    calls = [{"tool_name": "find", "inputs": {"n": n}, "outputs": "word " * 200 + f"end{n}."} for n in range(40)]
    output = run_label("+", [make_session("Where? " * 200, "Soon. " * 200, calls)]).out
    _, folded, unfolded = output.split("Session 1 of 1")
    assert len(folded.strip().splitlines()) < line_count
    for text in "Where?", "Soon.", "[+] unfold":
        assert text in folded
    assert unfolded.count("Soon.") == 200
    assert len(re.findall(r"end\d+\.", unfolded)) == 40
    assert "fold" not in unfolded
    assert "fold" not in run_label("", 1).out


def test_findings_are_labelled_individually(run_label, cli, jev):
    findings = [{"id": "F1", "title": "Leak", "severity": "high"}, {"id": "F2", "title": "Leak again"}]
    sessions = [make_session("Audit", {"findings": findings, "evidence": {"log": "It leaks."}}, id=uuid.UUID(int=1))]
    params = {"findings": "/findings"}
    assert "Finding F2" in run_label("yyny<", sessions, params=params).out
    assert "Finding F1" not in run_label("nny", sessions, params=params).out
    assert read_columns("finding", "genuine", "supported", "duplicate", "severity") == [
        ("F1", "yes", "yes", "", "no"),
        ("F2", "no", "no", "yes", ""),
    ]
    jev.answers = lambda *_: 0.9
    cli("run", "p.json", "--sessions", "s.jsonl", "--out", "r.jsonl")
    report = cli("report", "r.jsonl", "--labels", LABELS_PATH, "--json").json["questions"]["genuine"]
    assert (report["correct_passes"], report["false_passes"]) == (1, 1)


def test_sessions_file_may_have_a_bom_duplicates_and_invalid_lines(cli, monkeypatch):
    views = [make_session("Où ?", f"Là {n}", id=uuid.UUID(int=n + 1)) for n in range(2)]
    first, second = (view.model_dump_json() for view in views)
    Path("s.jsonl").write_bytes(f"\ufeff{first}\r\n\r\n{second[:200]}\r\nnot JSON\r{second}\n{first}".encode())
    monkeypatch.setattr("sys.stdin", io.StringIO("yyy"))
    result = cli("label", write_json("p.json", PARAMS), "--sessions", "s.jsonl", "--labels", LABELS_PATH)
    assert sorted(re.findall(r"Là \d", result.out)) == ["Là 0", "Là 1"]
    assert "s.jsonl, line 4" in result.err


@pytest.mark.parametrize(
    "options",
    [["--dashboard"], ["--conflicts"], ["--labels", "b.csv"], ["--labeller", " "], ["--sample", 0], [uuid.UUID(int=9)]],
    ids=str,
)
def test_invalid_options_are_rejected(run_label, options):
    assert run_label("y", 1, *options).status == 2
    assert not LABELS_PATH.exists()


@pytest.mark.slow
def test_terminal_accepts_a_single_key_and_ignores_an_arrow_key():
    controller_fd, terminal_fd = pty.openpty()
    command = [*COMMAND, *build_label_args(1)]
    with subprocess.Popen(command, stdin=terminal_fd, stdout=subprocess.PIPE, text=True) as process:
        for prompt, key in (("[q] quit", b"\x1b[A"), ("Press one of", b"n")):
            assert any(prompt in line for line in process.stdout)
            wait_until(lambda: not termios.tcgetattr(terminal_fd)[3] & termios.ICANON)
            os.write(controller_fd, key)
        process.communicate(timeout=30)
    os.close(controller_fd)
    os.close(terminal_fd)
    assert read_columns("polite") == [("no",)]
