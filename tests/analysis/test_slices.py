"""`report --by`, on scripted answers."""

import random

import pytest
from support import CHOICE, PARAMS, ROOT, SCORE, write_json

from kitaru_jev.analysis.results.model import Case
from kitaru_jev.analysis.slices import compute_slice_p_values
from kitaru_jev.analysis.statistics.inference import compute_fisher_p_value, compute_wilson_interval
from kitaru_jev.labels.splits import Splits
from kitaru_jev.testing import make_session

STATUSES = "passed", "failed", "held"


def make_tenant(value):
    return {"metadata": {"tenant": value}}


def list_sizes(slices):
    return [(name, counts["attempted"]) for name, counts in slices.items()]


@pytest.fixture
def get_slices(get_report, write_batches):
    def run_command(by, *batches, options=(), params=PARAMS):
        return get_report(write_batches(*batches, params=params), "--by", by, *options)["by"]

    return run_command


def test_versions_sort_numerically_and_the_worse_one_is_flagged(get_slices):
    new, old = {"agent": "desk", "version": 10}, {"agent": "desk", "version": 9}
    slices = get_slices("version", ([0.1] * 8 + [0.9] * 2, new), ([0.9] * 30, old), ([0.9], {"agent": "desk"}))
    assert [(name, s["passed"], s["failed"], s["worse"]) for name, s in slices.items()] == [
        ("desk@9", 30, 0, False),
        ("desk@10", 2, 8, True),
        ("(none)", 1, 0, False),
    ]
    assert list(slices["desk@10"]["pass_rate"].values()) == pytest.approx([2, 10, 0.0567, 0.5098], abs=1e-4)


def test_days_are_utc_and_weeks_are_iso(get_slices):
    start_times = "2027-01-03T23:30:00-02:00", "2027-01-03T23:30:00Z", "2026-12-28T00:00:00Z"
    batches = [([0.9], {"started_at": start}) for start in start_times]
    assert list(get_slices("day", *batches)) == ["2026-12-28", "2027-01-03", "2027-01-04"]
    assert list_sizes(get_slices("week", *batches)) == [("2026-W53", 2), ("2027-W01", 1)]


def test_values_do_not_collide_with_reserved_slice_names(get_slices):
    values = "(none)", '"(none)"', " ", False, 0, 2, 2.0
    slices = get_slices("metadata.tenant", *(([0.9], make_tenant(value)) for value in values), (["error"], None))
    assert dict(list_sizes(slices)) == {
        '""(none)""': 1,
        '"(none)"': 1,
        "0": 1,
        "2": 2,
        "false": 1,
        "(none)": 1,
        "(not recorded)": 1,
    }


def test_session_is_in_the_slice_of_each_of_its_tools(cli, get_slices):
    batches = ([0.9], {"tools": ["a", "b"]}), ([0.9], {"tools": ["a"]}), ([0.9], {"tools": []}), ([0.9], {"name": "x"})
    assert list_sizes(get_slices("tool", *batches)) == [("a", 2), ("b", 1), ("(none)", 1), ("(not recorded)", 1)]
    assert "Slices overlap" in cli("report", "results.jsonl", "--by", "tool").out


@pytest.mark.parametrize("undecided", [0.5, "unavailable", "error"])
def test_undecided_sessions_do_not_hide_a_worse_slice(get_slices, undecided):
    for worse, other in ([undecided] * 10, [0.9] * 50), ([0.1] * 10, [undecided] * 50):
        batches = (worse + [0.9] * 10, make_tenant("a")), (other + [0.9] * 50, make_tenant("b"))
        assert get_slices("metadata.tenant", *batches)["a"]["worse"]


def test_table_of_many_slices_is_truncated_but_keeps_the_worse_one(cli, write_batches, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    batches = [([0.9] * 6, make_tenant(f"{n} {'long' * 30}")) for n in range(99)]
    path = write_batches(*batches, ([0.1] * 4, make_tenant("zed")))
    lines = cli("report", path, "--by", "metadata.tenant").out.splitlines()
    assert len(lines) < 50
    assert max(map(len, lines)) <= 80
    assert [line.split()[0] for line in lines if line.endswith("yes")] == ["zed"]
    assert "80 more slices" in " ".join(lines)


def test_question_without_verdicts_has_a_mean_and_no_p_value(get_slices):
    batches = ([0, 1], make_tenant("a")), ([2], make_tenant("b"))
    slices = get_slices("metadata.tenant", *batches, params={"questions": {"polite": SCORE}})
    assert [(s["mean"]["value"], s["p_value"]) for s in slices.values()] == [(0.5, None), (2, None)]


def test_slice_has_a_true_rate_only_with_enough_random_labels(get_slices, labels):
    cells = {f"s{n}": f"{'fail' if n < 10 else 'pass'},random" for n in (*range(40), *range(100, 105))}
    batches = ([0.9] * 100, make_tenant("a")), ([0.9] * 100, make_tenant("b"))
    slices = get_slices("metadata.tenant", *batches, options=labels(cells, "polite,drawn"))
    assert slices["a"]["true_failure_rate"]["estimate"] == 0.25
    assert slices["b"]["true_failure_rate"] is None


@pytest.mark.parametrize(("by", "message"), [("day", "no session metadata"), ("month", "week or metadata.KEY")])
def test_missing_metadata_or_invalid_field_is_refused(cli, by, message):
    result = cli("report", ROOT / "tests/released/0.1.0/results.jsonl", "--by", by)
    assert result.status == 2
    assert message in result.err


def test_server_and_file_give_the_same_masked_slices(cli, get_report, kitaru, jev):
    nodes = [{"model": "small"}, {"tool_name": "refund"}, {"tool_name": "for-acme"}]
    metadata = {"tenant": "acme north", "password": "hunter2-Zx81"}
    kitaru.record_sessions([make_session("Hi", "Hello", nodes, metadata=metadata), make_session("Hi", "Bye")])
    jev.answers, params = {"polite": 0.95}, write_json("p.json", PARAMS | {"redact": ["acme"]})
    cli("run", params, "--agent", kitaru.name, "--evaluator", kitaru.name, "--out", "out.jsonl")
    for by, count in {"model": 2, "tool": 3, "metadata.tenant": 2, "metadata.password": 2, "day": 1}.items():
        result = cli("report", "--agent", kitaru.name, "--by", by, "--json")
        slices = result.json["questions"]["polite"]["by"]
        assert slices == get_report("out.jsonl", "--by", by)["by"]
        assert len(slices) == count
        assert "acme" not in result.out
        assert "hunter2" not in result.out


@pytest.mark.slow
@pytest.mark.parametrize(("slice_count", "mean_size"), [(2, 200), (20, 40), (200, 6)])
@pytest.mark.parametrize("weights", [(80, 20, 0), (70, 15, 15)])
def test_familywise_error_rate_is_at_most_five_percent(slice_count, mean_size, weights):
    rng, flagged_count, choices = random.Random(1), 0, [Case("s", status) for status in STATUSES]
    for _ in range(300):
        sizes = (rng.randint(1, 2 * mean_size) for _ in range(slice_count))
        slices = [rng.choices(choices, weights, k=size) for size in sizes]
        p_values = compute_slice_p_values(slices, [case for cases in slices for case in cases], Splits())
        flagged_count += any(p <= 0.05 for p in p_values)
    assert flagged_count / 300 <= 0.05


def test_copies_of_a_ticket_count_as_one_case_in_tests_and_intervals(get_report, write_batches, labels):
    path = write_batches(([0.1] * 30 + [0.9] * 70, make_tenant("a")), ([0.1] * 10 + [0.9] * 90, make_tenant("b")))
    inputs = path, "--by", "metadata.tenant"
    control = get_report(*inputs)
    assert control["by"]["a"]["worse"]
    assert get_report(*inputs, *labels([f"ticket-{n}" for n in range(200)], "group"))["by"] == control["by"]
    report = get_report(*inputs, *labels([f"ticket-{n // 10}" for n in range(200)], "group"))
    assert report["by"]["a"]["p_value"] == pytest.approx(2 * compute_fisher_p_value(3, 10, 4, 20))
    assert list(report["by"]["a"]["pass_rate"].values()) == pytest.approx([70, 100, *compute_wilson_interval(7, 10)])
    assert list(report["pass_rate"].values()) == pytest.approx([160, 200, *compute_wilson_interval(16, 20)])
    for rate in report["coverage"], report["shares"]["unlabelled"]:
        assert list(rate.values()) == pytest.approx([200, 200, *compute_wilson_interval(20, 20)])


def test_rates_against_labels_respect_groups(get_report, results, labels):
    path = results([0.9] * 100)
    report = get_report(
        path, *labels([f"{'no' if n < 30 else 'yes'},{n // 10},random" for n in range(100)], "polite,group,drawn")
    )
    assert list(report["false_pass_rate"].values()) == pytest.approx([30, 30, *compute_wilson_interval(3, 3)])
    assert list(report["false_fail_rate"].values()) == pytest.approx([0, 70, *compute_wilson_interval(0, 7)])
    true_rate = report["true_failure_rate"]
    assert (true_rate["labelled"], true_rate["low"], true_rate["high"]) == pytest.approx(
        (100, *compute_wilson_interval(3, 10))
    )


def test_accuracy_respects_groups(get_report, results, labels):
    answer = next(iter(CHOICE["criteria"]))
    path = results([answer] * 20, {"questions": {"polite": CHOICE}})
    accuracy = get_report(path, *labels([f"{answer},{n // 10}" for n in range(20)], "polite,group"))["accuracy"]
    assert list(accuracy.values()) == pytest.approx([20, 20, *compute_wilson_interval(2, 2)])


def simulate_marks(draw_size, spanning_probability, first_slice_rate, trial_count, has_groups=True):
    """Return the share of trials with a mark. All copies of each of 120 tickets have one outcome."""
    rng, flagged_count = random.Random(1), 0
    for _ in range(trial_count):
        slices, groups = [[] for _ in range(4)], {}
        for ticket in range(120):
            failure_rate = 0.2 if ticket % 4 else first_slice_rate
            [status] = rng.choices(STATUSES, (0.95 - failure_rate, failure_rate, 0.05))
            for copy in range(draw_size(rng)):
                groups[session_id := f"{ticket}-{copy}"] = str(ticket)
                index = rng.randrange(4) if rng.random() < spanning_probability else ticket % 4
                slices[index].append(Case(session_id, status))
        splits = Splits(groups if has_groups else {})
        p_values = compute_slice_p_values(slices, [case for cases in slices for case in cases], splits)
        flagged_count += any(p <= 0.05 for p in p_values)
    return flagged_count / trial_count


@pytest.mark.slow
@pytest.mark.parametrize(
    ("draw_size", "spanning_probability", "min_power"),
    [
        pytest.param(lambda rng: 10, 0, 0.9, id="ten copies"),
        pytest.param(lambda rng: rng.randint(1, 19), 0, 0.8, id="unequal"),
        pytest.param(lambda rng: rng.choice([1, 1, 1, 2, 5, 50]), 0, 0.03, id="skewed"),
        pytest.param(lambda rng: 10, 0.2, 0.7, id="spanning"),
    ],
)
def test_grouped_marks_keep_their_error_rate_and_their_power(draw_size, spanning_probability, min_power):
    assert simulate_marks(draw_size, spanning_probability, 0.2, 30, has_groups=False) > 0.4
    assert simulate_marks(draw_size, spanning_probability, 0.2, 200) <= 0.05
    assert simulate_marks(draw_size, spanning_probability, 0.7, 30) >= min_power
