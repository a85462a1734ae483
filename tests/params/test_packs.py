"""The starter packs and the `init` command."""

from pathlib import Path

import pytest
from pack_examples import EXAMPLES_BY_QUESTION
from support import write_sessions

from kitaru_jev import evaluate
from kitaru_jev.params.packs import PACKS, render_pack
from kitaru_jev.storage.files.params import load_rubric

QUESTIONS = [(pack, name) for pack, (_, names) in PACKS.items() for name in names.split()]


@pytest.mark.parametrize("pack", PACKS)
def test_pack_has_no_lint_warnings_and_its_examples_have_all_referenced_fields(cli, pack):
    assert cli("init", pack).status == 0
    params = load_rubric(Path("questions.yaml")).params
    sessions = write_sessions(
        "s.jsonl", [session for name in params.questions for session in EXAMPLES_BY_QUESTION[name]]
    )
    preview = cli("check", "questions.yaml", "--sessions", sessions, "--json").json
    assert preview["warnings"] == []
    assert [session["missing"] for session in preview["sessions"] if session["missing"]] == []
    verdict_questions = [question for question in params.questions.values() if question.pass_when]
    assert 5 <= len(verdict_questions) < len(params.questions) <= 8
    assert all(question.locate and question.criteria for question in verdict_questions)
    assert (params.model, params.redact, params.long_context) == ("jev-1.14.0", ["personal"], False)


def test_commented_long_context_setting_is_valid():
    Path("q.yaml").write_text(render_pack("coding").replace("# long_context:", "long_context:"))
    assert load_rubric(Path("q.yaml")).params.long_context == "auto"


@pytest.mark.parametrize("pack", ["agent", "support"])
def test_conversation_packs_do_not_reference_final_answer(cli, pack):
    cli("init", pack)
    questions = load_rubric(Path("questions.yaml")).params.questions.values()
    assert [question.instructions for question in questions if "final_answer" in question.get_referenced_fields()] == []


def test_init_rejects_existing_paths_and_non_yaml_suffixes(cli):
    Path("existing.yml").write_text("existing")
    Path("link.yaml").symlink_to("absent.yaml")
    assert [cli("init", "rag", "--out", name).status for name in ("existing.yml", "link.yaml", "q.json")] == [2, 2, 2]
    assert Path("existing.yml").read_text() == "existing"
    assert not Path("absent.yaml").exists()
    assert not Path("q.json").exists()


@pytest.mark.live
@pytest.mark.parametrize(("pack", "name"), QUESTIONS)
def test_hosted_jev_classifies_the_examples_of_each_question(pack, name, tmp_path):
    (path := tmp_path / "questions.yaml").write_text(render_pack(pack))
    rubric = load_rubric(path)
    yes, no = (
        next(row for row in evaluate(session, **rubric.dump_params()) if row.name == name)
        for session in EXAMPLES_BY_QUESTION[name]
    )
    if rubric.has_verdicts(name):
        assert yes.passed is False, yes.explanation
        assert no.passed is True, no.explanation
    else:
        assert yes.score >= 0.8, yes.explanation
        assert no.score <= 0.2, no.explanation
