import pytest
from pytest import approx
from support import NOUL, read_jsonl, write_jsonl

from kitaru_jev.analysis.comparison import compare_runs
from kitaru_jev.analysis.gates import BrokenGate, RegressionCounts


@pytest.fixture
def run_compare(cli, results):
    def run_command(before, after, *options, **after_options):
        paths = results(before, name="a.jsonl"), results(after, name="b.jsonl", **after_options)
        return cli("compare", *paths, *options, "--json")

    return run_command


def test_statistics_match_a_published_table(run_compare):
    before, after = [0.9] * 75 + [0.1] * 86, [0.9] * 59 + [0.1] * 16 + [0.9] * 6 + [0.1] * 80
    question = run_compare(before, after).json["questions"]["polite"]
    assert (question["pairs"], question["broken"], question["fixed"]) == (161, 16, 6)
    assert question["p_value"] == approx(0.052479, abs=5e-7)
    assert question["difference"] == approx({"value": -0.0621, "low": -0.1186, "high": -0.0046}, abs=5e-5)


def test_undecided_pairs_are_excluded_and_flips_near_a_threshold_are_flagged(run_compare):
    result = run_compare([0.99, 0.88, 0.89, 0.99, 0.5], [0.01, 0.01, 0.11, 0.75, 0.9, 0.9])
    question = result.json["questions"]["polite"]
    assert question["left_out"] == {"absent -> passed": 1, "held -> passed": 1, "passed -> held": 1}
    assert [flip["change"] for flip in question["flips"]] == ["broken", "broken", "broken", "pass_lost"]
    assert [flip["near_threshold"] for flip in question["flips"]] == [False, True, False, True]


def test_flips_keep_both_cases_and_the_gate_lists_the_regressions(load_questions):
    comparison = compare_runs(load_questions([0.9, 0.1, "error", 0.9]), load_questions([0.1, 0.9, 0.5]), max_broken=2)
    flips = [
        (flip.change, flip.before.score, flip.after and flip.after.score) for flip in comparison.questions[0].flips
    ]
    assert flips == [("broken", 0.9, 0.1), ("fixed", 0.1, 0.9), ("not_cleared", None, 0.5), ("pass_lost", 0.9, None)]
    sessions = [("s0", "passed", "failed"), ("s2", "errors", "held"), ("s3", "passed", "absent")]
    assert comparison.gates == [BrokenGate("polite", "max-broken", False, RegressionCounts(1, 1, 1), 2, sessions)]


@pytest.mark.parametrize(
    ("before", "after", "passed"),
    [
        ([0.9], [0.9], True),
        ([0.1], [0.5], True),
        ([0.9], [0.1], False),
        ([0.9], [0.5], False),
        ([0.9], ["error"], False),
        ([0.9], [], False),
        ([0.1], [], False),
        ([0.5], [], False),
        ([], [0.9], True),
        ([], [0.1], False),
        ([], [0.5], False),
        ([], ["error"], False),
        (["error"], [0.1], False),
        ([0.7], [0.02], False),
        ([0.7], ["error"], False),
        ([0.7], [0.6], True),
    ],
)
def test_outage_or_hold_never_helps_a_gate(run_compare, before, after, passed):
    result = run_compare([0.9, *before], [0.9, *after], "--max-broken", 0, "--fail-on-regression")
    gates = {gate["gate"]: gate["passed"] for gate in result.json["gates"]}
    assert gates == {"max-broken": passed, "fail-on-regression": passed}
    assert result.status == (0 if passed else 1)


def test_runs_without_pairs_fail(run_compare):
    assert run_compare({"a": 0.9}, {"b": 0.9}).status == 1


def test_differences_in_params_are_reported(run_compare):
    params = {"questions": {"polite": NOUL | {"instructions": "Kind?", "pass_at": 0.6}}}
    result = run_compare([0.1], [0.9], params=params)
    assert result.status == 0
    assert result.json["questions"]["polite"]["differs_in"] == ["instructions", "thresholds"]


def test_replay_pairs_with_its_baseline(cli, results):
    replays = [row | {"baseline_session_id": "old"} for row in read_jsonl(results({"new": 0.9}))]
    result = cli("compare", results({"old": 0.1}), write_jsonl("b.jsonl", replays), "--json")
    assert result.json["questions"]["polite"]["fixed"] == 1


@pytest.mark.parametrize(("answer", "status"), [(0.9, 0), (0.1, 1)])
def test_question_without_a_baseline_must_pass(run_compare, answer, status):
    params = {"questions": {"polite": NOUL, "kind": NOUL}}
    assert run_compare([0.9], [{"polite": 0.9, "kind": answer}], "--max-broken", 0, params=params).status == status


def test_failures_without_a_baseline_count_as_regressions(run_compare):
    result = run_compare([0.9], [0.9] + [0.1] * 50, "--max-broken", 49)
    question = result.json["questions"]["polite"]
    assert result.status == 1
    assert question["unpaired"] == 50
    assert (question["flips"][0]["session_id"], question["flips"][0]["before"]) == ("s1", "absent")
    assert run_compare([0.9], [0.9] + [0.1] * 50, "--max-broken", 50).status == 0


def test_gate_refuses_the_same_file_as_both_runs(cli, results, tmp_path):
    (tmp_path / "link.jsonl").symlink_to(path := results([0.9]))
    result = cli("compare", path, "link.jsonl", "--max-broken", 0)
    assert result.status == 2
    assert "Both runs are the same rows" in result.err
    assert cli("compare", path, path).status == 0


@pytest.fixture
def compare_by_key(cli, results):
    def run_command(key, first_values, second_values):
        def write_run(name, outcomes, values):
            metadata = {
                session_id: {"metadata": {"ticket": value}} if key.startswith("metadata.") else {key: value}
                for session_id, value in zip(outcomes, values, strict=True)
                if value is not None
            }
            return results(outcomes, name=name, metadata=metadata)

        before = write_run("a.jsonl", {"a1": 0.9, "a2": 0.1}, first_values)
        after = write_run("b.jsonl", {"b1": 0.1, "b2": 0.9}, second_values)
        return cli("compare", before, after, "--pair-by", key, "--max-broken", 0)

    return run_command


@pytest.mark.parametrize("key", ["name", "external_id", "metadata.ticket"])
def test_pair_by_matches_sessions_with_different_ids(compare_by_key, key):
    assert [compare_by_key(key, "xy", values).status for values in ("yx", "xy", "zx")] == [0, 1, 1]


@pytest.mark.parametrize(
    ("key", "second_values", "message"),
    [
        ("name", "xx", "Sessions b1 and b2 of the second run share the name 'x'"),
        ("metadata.ticket", ["x", None], "Session b2 of the second run has no metadata.ticket"),
        ("metadata.tiket", "xy", "Session a1 of the first run has no metadata.tiket"),
        ("ticket", "xy", "name, external_id or metadata.KEY"),
    ],
)
def test_duplicate_missing_or_invalid_pair_key_is_refused(compare_by_key, key, second_values, message):
    result = compare_by_key(key, "xy", second_values)
    assert result.status == 2
    assert message in result.err
