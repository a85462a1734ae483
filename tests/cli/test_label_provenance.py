"""A label counts only for the content and the wording that it answered, and according to how it was selected."""

import csv
import io
import re
import shlex
import uuid
from pathlib import Path

import pytest
from support import CHOICE, NOUL, PARAMS, SCORE, read_jsonl, write_json, write_jsonl, write_sessions

from kitaru_jev import InputError, build_report, confirm_labels
from kitaru_jev.labels.splits import get_sampling_key
from kitaru_jev.testing import make_session

LABELS = "--labels", "my labels.csv"
REWORDED = NOUL | {"instructions": "Is `final_answer` courteous?"}
FLIPPED = NOUL | {"instructions": "Is `final_answer` rude?", "pass_when": "no"}
ERROR_GATE = "--max-false-pass", 0.5, "--min-coverage", 0.5


def make_id(index):
    return str(uuid.UUID(int=index + 1))


def write_chats(replies):
    chats = (
        {"id": make_id(index), "inputs": f"Request {index}", "outputs": text} for index, text in enumerate(replies)
    )
    return write_jsonl("s.jsonl", chats)


def write_params(question=NOUL, **params):
    return write_json("p.json", PARAMS | {"questions": {"polite": question}} | params)


def read_rows():
    with Path(LABELS[1]).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def write_rows(rows, encoding="utf-8", delimiter=","):
    with Path(LABELS[1]).open("w", newline="", encoding=encoding, errors="replace") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)


def get_scripted_answer(state, name, question):
    """Fail a reply that contains "Rude", under every wording of a noul question."""
    if question["type"] != "noul":
        return None
    return 0.95 if ("Rude" in str(state)) == ("rude" in question["instructions"]) else 0.05


class Project:
    """Runs the commands on `p.json`, `s.jsonl` and the labels file."""

    def __init__(self, cli, monkeypatch):
        self._cli, self._monkeypatch = cli, monkeypatch

    def label(self, keys, *options):
        self._monkeypatch.setattr("sys.stdin", io.StringIO(keys))
        return self._cli("label", "p.json", *options, "--sessions", "s.jsonl", *LABELS, "--no-split")

    def judge(self, path="r.jsonl"):
        assert self._cli("run", "p.json", "--sessions", "s.jsonl", "--out", path, "--force").status == 0

    def report(self, *options):
        return self._cli("report", "r.jsonl", *LABELS, *options)

    def get_counts(self, name="polite"):
        return self.report("--json").json["questions"][name]

    def confirm(self):
        """Run the command that `report` prints."""
        [command] = re.findall(r"^  kitaru-jev (.*)$", self.report().err, re.MULTILINE)
        return self._cli(*shlex.split(command))


@pytest.fixture
def project(cli, jev, monkeypatch):
    jev.answers, jev.model = get_scripted_answer, PARAMS["model"]
    write_params()
    write_chats(["Thanks"] * 4)
    return Project(cli, monkeypatch)


def test_label_of_other_content_is_asked_again_and_counts_when_that_content_returns(project):
    project.label("yyyy")
    write_chats(["Thanks", "Thanks", "Rude", "Rude"])
    project.judge()
    counts = project.get_counts()
    assert (counts["correct_passes"], counts["false_failures"]) == (0, 0)
    assert counts["labels_of_incomplete_sample"] == [make_id(0), make_id(1)]
    assert sorted(counts["labels_of_other_content"]) == [make_id(2), make_id(3)]
    assert counts["true_failure_rate"] is None or counts["true_failure_rate"]["high"] >= 0.5
    report = project.report("--max-false-fail", 0.8, "--min-coverage", 1)
    assert "content has changed, not counted: 2." in report.out
    assert report.status == 1

    output = project.label("nnnn").out
    assert "Asking again about 2 sessions" in output
    assert "Saved 2 labels" in output
    assert len(read_rows()) == 6
    counts = project.get_counts()
    assert (counts["correct_failures"], counts["conflicting_labels"], counts["labels_of_other_content"]) == (2, {}, [])
    assert "Saved 0 labels" in project.label("yy", "--conflicts").out

    write_chats(["Thanks"] * 4)
    project.judge()
    assert project.get_counts()["correct_passes"] == 4
    assert "Saved 0 labels" in project.label("nnnn").out


def sort_indexes_for_sampling(count):
    return sorted(range(count), key=lambda index: get_sampling_key(make_id(index)))


def test_labels_of_unchanged_sessions_pass_no_gate_and_calibrate_nothing(project, cli):
    order, replies = sort_indexes_for_sampling(30), ["Rude", "Thanks", "Thanks"] * 10
    write_chats(replies)
    project.label("".join("n" if replies[index] == "Rude" else "y" for index in order))
    project.judge()
    calibrate = "calibrate", "r.jsonl", *LABELS, "--max-false-pass", 0.5, "--max-false-fail", 0.5, "--out", "gate.json"
    assert project.report(*ERROR_GATE).status == 0
    assert cli(*calibrate).status == 0

    write_chats(["Rude", "Sarcastic", "Thanks"] * 10)
    project.judge()
    result = project.report(*ERROR_GATE, "--json")
    assert result.status == 1
    [detail] = [gate["detail"] for gate in result.json["gates"] if not gate["passed"]]
    assert "10 stale labels" in detail
    assert "Run `kitaru-jev label`" in detail
    assert cli(*calibrate).status == 1


def test_new_sample_passes_and_confirms_without_relabelling_every_changed_session(project, cli):
    order = sort_indexes_for_sampling(40)
    write_chats("Rude" if order.index(index) % 2 else "Thanks" for index in range(40))
    project.label("yn" * 20)
    project.judge()
    limits = "--max-false-pass", 0.5, "--max-false-fail", 0.5
    assert cli("calibrate", "r.jsonl", *LABELS, *limits, "--out", "gate.json").status == 0
    write_chats("Rude again" if order.index(index) % 2 else "Thanks" for index in range(40))
    project.judge()
    assert project.report(*ERROR_GATE).status == 1

    assert "Saved 6 labels" in project.label("n" * 6, "--sample", 12).out
    result = project.report(*ERROR_GATE, "--params", "gate.json", "--json")
    assert result.status == 0
    counts = result.json["questions"]["polite"]
    assert (counts["correct_passes"], counts["correct_failures"]) == (7, 6)
    assert len(counts["labels_of_incomplete_sample"]) == 13
    assert counts["calibration"]["false_pass"]["status"] == "confirmed"


@pytest.mark.parametrize("is_reworded", [False, True])
def test_stale_label_that_is_replaced_by_id_still_ends_the_sample(project, is_reworded):
    first, *others = sort_indexes_for_sampling(4)
    project.label("yyyy")
    if is_reworded:
        write_params(REWORDED)
        project.label("syyy")
    else:
        write_chats("Rude" if index == first else "Thanks" for index in range(4))
    project.label("n", make_id(first))
    project.judge()
    assert project.get_counts()["labels_of_incomplete_sample"] == sorted(map(make_id, others))
    project.label("")
    assert project.get_counts()["correct_passes"] == 3


@pytest.mark.parametrize("drawn", ["random", "independent", ""])
def test_other_sample_with_a_stale_label_stops_error_gates_and_calibration(project, cli, drawn):
    write_chats(["Rude"] * 8)
    project.label("n" * 8)
    write_rows([row | {"drawn": drawn, "drawn_by": "", "draw": ""} for row in read_rows()])
    project.judge()
    assert project.report(*ERROR_GATE).status == 0
    write_chats(["Rude"] * 7 + ["Sarcastic"])
    project.judge()
    limits = "--max-false-pass", 0.5, "--max-false-fail", 0.5
    for result in project.report(*ERROR_GATE), cli("calibrate", "r.jsonl", *LABELS, *limits):
        assert result.status == 2
        assert "include 1 of other content or wording, so the other 7" in result.err
    assert project.get_counts()["correct_failures"] == 0


@pytest.mark.parametrize("fix", ["run", "empty the cells"])
def test_label_with_a_digest_does_not_count_for_a_row_without_one(project, cli, fix):
    write_chats(["Rude"] * 8)
    project.label("n" * 8)
    project.judge()
    rows = [row | {"session": row["session"] | {"digest": None}} for row in read_jsonl("r.jsonl")]
    write_jsonl("r.jsonl", rows)
    limits = "--max-false-pass", 0.5, "--max-false-fail", 0.5
    for result in project.report(*ERROR_GATE), cli("calibrate", "r.jsonl", *LABELS, *limits):
        assert result.status == 2
        assert "no content digest for 8 labelled cases" in result.err
    assert "no content digest" in project.report().out
    assert len(project.get_counts()["labels_of_unverified_content"]) == 8

    if fix == "run":
        assert cli("run", "p.json", "--sessions", "s.jsonl", "--out", "r.jsonl").status == 0
    else:
        write_rows([row | {"session_digest": ""} for row in read_rows()])
    assert project.report(*ERROR_GATE).status == 0


def test_label_of_a_missing_session_fails_an_error_gate_although_it_has_two_contents(project):
    project.label("yyyy")
    write_chats(["Thanks"] * 3 + ["Rude"])
    project.label("n")
    write_chats(["Thanks"] * 3)
    project.judge()
    gates = project.report(*ERROR_GATE, "--json").json["gates"]
    assert "1 wrong or unjudged of 1" in next(gate["detail"] for gate in gates if gate["gate"] == "max-false-pass")


@pytest.mark.parametrize(
    ("question", "params"),
    [
        (NOUL, {"state": "full"}),
        (NOUL, {"redact": ["emails"]}),
        (NOUL, {"redact": False, "model": "jev-latest"}),
        (NOUL | {"pass_at": 0.9, "locate": "final_answer", "instructions": " Is `final_answer`\npolite?\n"}, {}),
    ],
)
def test_labels_count_under_other_settings(project, question, params):
    write_chats(["Thanks", "Write to ann@example.com", "password=t9Xk2mQv", "Thanks"])
    project.label("yyyy")
    write_params(question, **params)
    project.judge()
    assert project.get_counts()["correct_passes"] == 4
    assert "Saved 0 labels" in project.label("nnnn").out


def test_labels_count_after_a_spreadsheet_sorts_filters_and_saves_them(project):
    write_params(NOUL | {"instructions": "=Is `final_answer` höflich, 丁寧; " + "very " * 8_000 + "polite?"})
    project.label("yyyy")
    rows = read_rows()
    cells = [text for row in rows for text in row.values() if text]
    assert all(text[0].isalpha() or text.startswith("0000") for text in cells)
    assert [len(text) <= 32_767 for text in cells if len(text) > 40] == [True]
    write_rows(rows[:0:-1], "cp1252", ";")  # without the row that has the wording's text
    project.judge()
    assert project.get_counts()["correct_passes"] == 3
    write_params(FLIPPED)
    project.judge()
    assert "no longer in the file" in " ".join(project.report().err.split())
    assert project.confirm().status == 0
    assert project.get_counts()["correct_passes"] == 3


def test_labels_without_a_digest_or_wording_count_for_any(project):
    write_rows([{"session_id": make_id(index), "polite": "no"} for index in range(4)])
    write_params(FLIPPED)
    project.judge()
    assert project.get_counts()["correct_passes"] == 4
    assert "Saved 0 labels" in project.label("yyyy").out


def test_session_id_may_be_the_id_of_a_chat(project):
    write_jsonl("s.jsonl", ({"id": f"T-{index}", "inputs": "Hi", "outputs": f"Thanks {index}"} for index in range(3)))
    write_rows([{"session_id": "T-0", "polite": "yes"}, {"session_id": "T-1", "polite": "no"}])
    project.judge()
    counts = project.get_counts()
    assert (counts["correct_passes"], counts["false_passes"], counts["unmatched_labels"]) == (1, 1, [])
    assert "Saved 1 label " in project.label("yyy").out
    assert project.get_counts()["true_failure_rate"]["labelled"] == 3


@pytest.mark.parametrize("question", [REWORDED, FLIPPED, NOUL | {"criteria": {"true": "It says thanks"}}])
def test_reworded_question_stops_until_its_labels_are_confirmed(project, cli, question):
    project.label("yyyy")
    original_rows = read_rows()
    write_params(question)
    project.judge()
    calibration = cli("calibrate", "r.jsonl", *LABELS, "--max-false-pass", 0.1, "--max-false-fail", 0.1)
    for result in project.report(), calibration:
        assert result.status == 2
        assert NOUL["instructions"] in result.err
        assert question["instructions"] in result.err
    Path("s.jsonl").rename("moved.jsonl")
    output = project.confirm().out
    assert "polite: confirmed 4 labels." in output
    assert ("swapped yes and no" in output) == (question is FLIPPED)
    counts = project.get_counts()
    assert (counts["correct_passes"], counts["forecasts"]) == (4, 4)
    assert counts["brier"] == pytest.approx(0.0025)
    assert [row["polite"] for row in read_rows()] == [row["polite"] for row in original_rows]
    Path("moved.jsonl").rename("s.jsonl")
    assert "Saved 0 labels" in project.label("uuuu").out
    write_params()
    project.judge()
    assert project.get_counts()["correct_passes"] == 4


def test_flip_of_pass_when_alone_is_another_wording(project):
    project.label("yyyy")
    write_params(NOUL | {"pass_when": "no"})
    project.judge()
    assert project.report().status == 2


def test_labels_of_a_new_wording_replace_the_earlier_ones(project):
    project.label("nnnn")
    write_params(REWORDED)
    project.judge()
    assert "--question polite --confirm" in project.label("yq").out
    counts = project.get_counts()
    assert (counts["correct_passes"], counts["false_passes"], len(counts["labels_of_other_wording"])) == (1, 0, 3)
    assert "another wording of the question, not counted: 3." in project.report().out

    assert confirm_labels("p.json", question="polite", labels=LABELS[1])["polite"].confirmed == 4
    counts = project.get_counts()
    assert (counts["correct_passes"], counts["false_passes"], counts["conflicting_labels"]) == (1, 3, {})


def test_confirming_does_not_revive_a_superseded_wording(project, cli):
    project.label("nnnn")
    write_params(REWORDED)
    project.label("yyq")
    write_params(FLIPPED)
    project.judge()
    assert "--wording" in cli("label", "p.json", *LABELS, "--question", "polite", "--confirm").err
    assert "confirmed 2 labels" in project.confirm().out
    counts = project.get_counts()
    assert (counts["correct_passes"], counts["false_passes"]) == (2, 0)


def test_reworded_condition_is_confirmed_with_its_question(project):
    condition = NOUL | {"instructions": "Is there a reply?", "pass_when": None}
    questions = {"polite": NOUL | {"applies_when": "replied"}, "replied": condition}
    write_params(questions=questions)
    project.label("yyyyyyn")
    write_params(questions=questions | {"replied": condition | {"instructions": "Did the agent reply?"}})
    project.judge()
    assert project.report("--question", "polite").status == 2
    assert project.confirm().out.count("confirmed 4 labels") == 2
    counts = project.get_counts()
    assert (counts["correct_passes"], counts["labelled_not_applicable"]) == (3, 1)


def test_confirmed_choice_keeps_its_verdict_and_the_answers_that_remain(project, jev):
    write_params(CHOICE | {"criteria": ["refund", "swap", "absent"]})
    project.label("1123")
    write_params(CHOICE | {"criteria": ["refund", "swap", "none"], "pass_when": ["refund", "swap"]})
    jev.answers = {"polite": "refund"}
    project.judge()
    assert "has the other verdict: 2." in " ".join(project.confirm().out.split())
    counts = project.get_counts()
    assert (counts["correct_passes"], counts["false_passes"]) == (2, 2)
    assert counts["confusion"] == {"refund": {"refund": 2}}


def test_confirmed_score_follows_the_descriptions_of_its_levels(project, jev):
    write_params(SCORE)
    project.label("0122")
    write_params(SCORE | {"criteria": ["muddled", "plain"]})
    jev.answers = {"polite": 1}
    project.judge()
    assert "confirmed 3 labels. Left out, since the answer has no equivalent: 1." in project.confirm().out
    assert project.get_counts()["mean_absolute_error"] == {"value": pytest.approx(1 / 3), "count": 3}
    assert "Saved 1 label " in project.label("1111").out


def test_findings_labels_record_content_and_wording(project, jev):
    def write_findings(claim):
        write_sessions("s.jsonl", [make_session("Audit", {"findings": [{"id": "F1", "claim": claim}]}, id=make_id(0))])

    write_findings("It leaks")
    params = {"model": PARAMS["model"], "findings": "/findings"}
    write_json("p.json", params)
    project.label("y", "--question", "genuine")
    write_json("p.json", params | {"threshold": 0.6})
    project.judge()
    assert project.get_counts("genuine")["correct_passes"] == 1
    write_json("p.json", params | {"questions": {"genuine": {"instructions": "Is `finding` real?"}}})
    project.judge()
    assert project.confirm().status == 0
    assert project.get_counts("genuine")["correct_passes"] == 1
    write_findings("It crashes")
    project.judge()
    assert project.get_counts("genuine")["labels_of_other_content"] == [f"{make_id(0)}, finding F1"]


def test_python_api_raises_with_the_confirm_command(project):
    project.label("yyyy")
    write_params(FLIPPED)
    project.judge()
    with pytest.raises(InputError, match=r"kitaru-jev label p\.json --labels 'my labels\.csv' --question polite"):
        build_report("r.jsonl", labels=LABELS[1], params="p.json")
    assert confirm_labels("r.jsonl", question="polite", labels=LABELS[1])["polite"].inverted == 4
    assert build_report("r.jsonl", labels=LABELS[1]).to_dict()["questions"]["polite"]["correct_passes"] == 4


def test_wordings_are_ranked_by_verdict_without_a_confirmation(project, cli):
    project.label("yyyy")
    project.judge("before.jsonl")
    write_params(FLIPPED)
    project.judge()
    result = cli("compare", "before.jsonl", "r.jsonl", *LABELS, "--json")
    assert result.status == 0
    assert result.out.count('"brier": 0.0025') == 2


def test_damaged_wording_record_is_refused(project):
    project.label("yyyy")
    project.judge()
    write_rows([row | {"wording:polite": "#NAME?"} for row in read_rows()])
    assert "row 2, column wording:polite" in project.report().err


def test_labels_chosen_by_id_show_errors_and_enter_no_rate(project, cli):
    write_chats(["Rude"] * 8 + ["Thanks"] * 4)
    project.judge()
    project.judge("other.jsonl")
    project.label("n" * 9, *map(make_id, range(9)))
    counts = project.get_counts()
    assert (counts["false_pass_rate"]["total"], counts["forecasts"]) == (0, 0)
    assert (len(counts["labels_selected_by_verdict"]), counts["selected_disagreements"]) == (9, [make_id(8)])
    report = project.report(*ERROR_GATE)
    assert report.status == 1
    assert make_id(8) in report.out
    assert "selected by verdict" in " ".join(cli("compare", "other.jsonl", "r.jsonl", *LABELS).out.split())

    write_rows([row | {"drawn": "Independent"} for row in read_rows()])
    counts = project.get_counts()
    assert (counts["false_pass_rate"]["total"], counts["true_failure_rate"]) == (9, None)
    assert project.report(*ERROR_GATE).status == 0


def test_label_chosen_by_id_counts_once_the_random_draw_reaches_it(project):
    order = sorted(map(make_id, range(4)), key=get_sampling_key)
    project.judge()
    project.label("yy", order[0], order[3])
    project.label("y", "--sample", 2)
    counts = project.get_counts()
    assert (counts["correct_passes"], counts["labels_selected_by_verdict"]) == (2, [order[3]])


def test_answer_by_id_that_replaces_a_confirmed_label_stays_in_the_random_sample(project):
    write_chats(["Rude"] * 2 + ["Thanks"] * 6)
    project.label("y" * 8)
    write_params(REWORDED)
    project.judge()
    project.label("yy", make_id(0), make_id(1))
    confirm_labels("p.json", question="polite", labels=LABELS[1])
    counts = project.get_counts()
    assert (counts["false_fail_rate"]["count"], counts["false_fail_rate"]["total"]) == (2, 8)
    assert counts["true_failure_rate"]["labelled"] == 8
    assert project.report("--max-false-fail", 0.5, "--min-coverage", 0.5).status == 1


def test_random_draw_does_not_include_labels_of_another_question(project):
    write_params(questions={"polite": NOUL, "courteous": REWORDED})
    project.judge()
    project.label("ny" * 3, *map(make_id, range(3)))
    project.label("y", "--question", "courteous")
    assert len(project.get_counts()["selected_disagreements"]) == 3
    assert project.get_counts()["false_pass_rate"]["total"] == 0
    assert project.get_counts("courteous")["correct_passes"] == 4
    project.label("n", "--question", "polite")
    assert project.get_counts()["false_pass_rate"]["total"] == 4


def test_undo_restores_a_row_that_the_random_draw_split(project):
    write_params(questions={"polite": NOUL, "courteous": REWORDED})
    project.label("ny", sorted(map(make_id, range(4)), key=get_sampling_key)[1])
    rows = read_rows()
    project.label("y<q", "--question", "courteous")
    assert read_rows() == rows


def test_random_draw_does_not_include_labels_of_another_wording(project):
    project.judge()
    project.label("nn", make_id(0), make_id(1))
    write_params(REWORDED)
    project.label("nn", make_id(0), make_id(1))
    project.label("yy")
    counts = project.get_counts()
    assert (counts["false_pass_rate"]["total"], len(counts["labels_selected_by_verdict"])) == (0, 2)


def test_selected_label_that_disputes_a_random_one_counts_as_an_error(project):
    project.judge()
    project.label("yyyy", "--labeller", "first")
    project.label("n", make_id(0), "--labeller", "second")
    gates = project.report(*ERROR_GATE, "--json").json["gates"]
    assert "1 wrong or unjudged of 1" in next(gate["detail"] for gate in gates if gate["gate"] == "max-false-pass")


def test_unknown_drawn_value_is_refused(project):
    project.judge()
    write_rows([{"session_id": make_id(0), "polite": "yes", "drawn": "randomly"}])
    result = project.report()
    assert result.status == 2
    assert "row 2, column drawn: 'randomly'" in result.err


def add_unrecorded_labels(project):
    """Label four sessions as polite, and remove the provenance of the first three, as release 0.2 wrote them."""
    project.label("yyyy")
    *rows, last = read_rows()
    text = {"wording:polite": rows[0]["wording:polite"]}
    write_rows([*(row | {"wording:polite": "", "session_digest": "", "draw": ""} for row in rows), last | text])
    return text["wording:polite"].split()[0]


def test_unrecorded_labels_count_until_the_question_is_reworded_and_are_confirmed_with_the_others(project):
    wording_id = add_unrecorded_labels(project)
    project.judge()
    assert project.get_counts()["correct_passes"] == 4
    assert "Saved 0 labels" in project.label("nnnn").out
    assert all(row["draw"] for row in read_rows())
    write_params(FLIPPED)
    project.judge()
    error = " ".join(project.report().err.split())
    assert f"4 labels ({wording_id})" in error
    assert "includes 3 labels without a wording record" in error
    output = " ".join(project.confirm().out.split())
    assert f"confirmed 4 labels. Had no wording record, and now have that of {wording_id}: 3." in output
    counts = project.get_counts()
    assert (counts["correct_passes"], counts["false_passes"]) == (4, 0)


def test_unrecorded_labels_are_left_out_once_the_new_wording_has_a_label(project, cli):
    wording_id = add_unrecorded_labels(project)
    write_params(FLIPPED)
    project.judge()
    assert "Saved 1 label " in project.label("nq").out
    counts = project.get_counts()
    assert (counts["correct_passes"], counts["false_passes"], len(counts["labels_of_other_wording"])) == (1, 0, 3)
    rows, command = read_rows(), ("label", "p.json", *LABELS, "--question", "polite", "--confirm")
    for options in (), ("--unrecorded-wording", "w0000000000"):
        result = cli(*command, *options)
        assert result.status == 2
        assert "3 labels without a wording record" in " ".join(result.err.split())
        assert read_rows() == rows
    assert cli(*command, "--unrecorded-wording", wording_id).status == 0
    counts = project.get_counts()
    assert (counts["correct_passes"], counts["false_passes"], counts["labels_of_other_wording"]) == (4, 0, [])


def test_unrecorded_labels_of_several_earlier_wordings_are_not_guessed(project):
    wording_id = add_unrecorded_labels(project)
    write_params(FLIPPED)
    project.label("nq")
    write_params(REWORDED)
    project.judge()
    assert "3 labels without a wording record" in " ".join(project.report().err.split())
    assert "--unrecorded-wording ID" in " ".join(project.confirm().err.split())
    options = {"question": "polite", "labels": LABELS[1], "wording": wording_id, "unrecorded_wording": wording_id}
    assert confirm_labels("p.json", **options)["polite"].recorded == {wording_id: 3}
    assert project.get_counts()["correct_passes"] == 4


def test_label_typed_after_a_confirmation_counts_once_its_wording_is_given(project):
    project.label("yyyq")
    write_params(FLIPPED)
    project.judge()
    project.confirm()
    rows = read_rows()
    [session_id] = set(map(make_id, range(4))) - {row["session_id"] for row in rows}
    write_rows([*rows, {"session_id": session_id, "polite": "no"}])
    assert project.get_counts()["labels_of_other_wording"] == [session_id]
    current_id = re.search(r"confirmed=(\w+)", rows[0]["wording:polite"])[1]
    confirm_labels("p.json", question="polite", labels=LABELS[1], unrecorded_wording=current_id)
    assert project.get_counts()["correct_passes"] == 4


def test_unrecorded_labels_keep_their_verdict_in_a_ranking(project, cli):
    add_unrecorded_labels(project)
    project.judge("before.jsonl")
    write_params(FLIPPED)
    project.judge()
    ranking = cli("compare", "before.jsonl", "r.jsonl", *LABELS, "--json").json["questions"]["polite"]["ranking"]
    assert [(entry["brier"], entry["coverage"]["total"]) for entry in ranking] == [(pytest.approx(0.0025), 4)] * 2


def test_new_rows_inherit_their_group_and_split(project):
    write_rows(
        [
            {"session_id": make_id(index), "group": f"G{index // 2}", "split": "test" if index == 0 else ""}
            for index in range(4)
        ]
    )
    project.label("yyyy")
    write_chats(["Rude"] * 4)
    project.label("nnnn")
    project.label("nnnn", "--labeller", "ann")
    expected = {(make_id(index), f"G{index // 2}", "test" if index < 2 else "") for index in range(4)}
    assert len(rows := read_rows()[4:]) == 12
    assert {(row["session_id"], row["group"], row["split"]) for row in rows} == expected


@pytest.mark.parametrize("new_keys", ["", "nnnn"])
def test_releases_with_changed_content_are_compared_without_a_ranking(project, cli, new_keys):
    project.label("yyyy")
    write_rows([row | {"split": "test" if row["session_id"] == make_id(0) else "dev"} for row in read_rows()])
    project.judge("before.jsonl")
    write_chats(["Rude"] * 4)
    project.judge()
    project.label(new_keys)
    command = "compare", "before.jsonl", "r.jsonl", *LABELS
    assert cli(*command, "--max-broken", 4, "--html", "page.html").status == 0
    assert "Not ranked: every labelled session has different content" in Path("page.html").read_text()
    result = cli(*command, "--max-broken", 3, "--json")
    assert result.status == 1
    assert result.json["questions"]["polite"]["ranking"] == []
    assert "different content" in result.json["questions"]["polite"]["not_ranked"]
    assert make_id(1) in result.out
    assert make_id(0) not in result.out


def test_ranking_uses_only_the_sessions_whose_content_is_unchanged(project, cli):
    project.label("yyyy")
    project.judge("before.jsonl")
    write_chats(["Thanks", "Thanks", "Rude", "Thank you"])
    project.judge()
    project.label("yy")
    ranking = cli("compare", "before.jsonl", "r.jsonl", *LABELS, "--json").json["questions"]["polite"]["ranking"]
    assert [entry["coverage"]["total"] for entry in ranking] == [2, 2]
