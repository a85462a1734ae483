"""The true failure rate, on a simulated judge and simulated labels."""

import io
import random
import shlex
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from support import PARAMS, make_sessions, write_json, write_sessions

from kitaru_jev import build_report
from kitaru_jev.analysis.results.model import Case, QuestionResults
from kitaru_jev.analysis.results.population import AgentVersion, Population, SessionOrigin
from kitaru_jev.analysis.sampling import RandomLabel, build_sample
from kitaru_jev.analysis.true_rate import estimate_true_rate
from kitaru_jev.labels.draws import Draw, save_draw
from kitaru_jev.labels.parsing import UNLABELLED, Label
from kitaru_jev.labels.splits import Splits, get_sampling_key

# 30% of the sessions are failures, and the judge detects half of those.
RNG = random.Random(1)
IS_FAILURE = {f"s{n}": RNG.random() < 0.3 for n in range(1000)}
CASES = [Case(id_, "failed" if fails and RNG.random() < 0.5 else "passed") for id_, fails in IS_FAILURE.items()]
RESULTS = QuestionResults("q", None, None, CASES)
IDS = list(IS_FAILURE)
SAMPLING_ORDER = sorted(IDS, key=get_sampling_key)
START_TIME = datetime(2027, 1, 4, tzinfo=UTC)
NO_GROUPS = Splits()


def make_labels(session_ids, is_in_key_order=True, draw_id=None, is_failure=IS_FAILURE):
    draw_ids = frozenset([draw_id] if draw_id else [])
    return {
        id_: RandomLabel(Label("fail" if is_failure[id_] else "pass"), is_in_key_order, draw_ids) for id_ in session_ids
    }


def estimate_rate(drawn, draws=(), results=RESULTS, splits=NO_GROUPS):
    sample = build_sample(results, drawn, {draw.id: draw for draw in draws}, splits)
    return estimate_true_rate(results.cases, sample, splits)


def simulate_draws(*steps, is_failure=IS_FAILURE):
    """Run `label --sample` for each `(population, sample_size)`. Return the labels and the draws."""
    drawn, draws = {}, []
    for population, sample_size in steps:
        draws.append(draw := Draw.from_session_ids(population))
        sample = sorted(population, key=get_sampling_key)[:sample_size]
        drawn = make_labels(sample, draw_id=draw.id, is_failure=is_failure) | drawn
    return drawn, draws


def with_origins(get_origin, results=RESULTS):
    return replace(results, population=Population({id_: get_origin(n) for n, id_ in enumerate(IDS)}))


def make_version_origin(index):
    return SessionOrigin(AgentVersion("desk", None, 1 + (index >= 500)))


def make_dated_origin(index):
    return SessionOrigin(started_at=START_TIME + timedelta(minutes=index))


def test_random_sample_corrects_for_undetected_failures():
    rate = estimate_rate(make_labels(SAMPLING_ORDER[:200]))
    assert (rate.labelled, rate.passed_over) == (200, 0)
    assert 0.2 < rate.low < 0.3 < rate.high < 0.4
    assert rate == estimate_rate(*simulate_draws((IDS, 200)))


@pytest.mark.parametrize("is_recorded", [True, False])
def test_skipping_failures_does_not_lower_the_upper_limit(is_recorded):
    drawn, draws = simulate_draws((IDS, 200))
    skipped = [id_ for id_ in drawn if IS_FAILURE[id_]][::2]
    rate = estimate_rate({id_: drawn[id_] for id_ in drawn if id_ not in skipped}, draws if is_recorded else ())
    assert rate.passed_over > 20
    assert rate.high >= estimate_rate(drawn, draws).high - 0.005


def test_label_of_other_content_is_unknown_inside_the_sample_and_does_not_extend_it():
    drawn, draws = simulate_draws((IDS, 200))
    stale = dict.fromkeys(SAMPLING_ORDER[:10] + SAMPLING_ORDER[50:200], RandomLabel(UNLABELLED, True))
    rate = estimate_rate(drawn | stale, draws)
    assert (rate.labelled, rate.passed_over) == (40, 10)


def test_unrecorded_sample_of_a_cohort_gives_no_estimate():
    cohort_labels = make_labels([id_ for id_ in SAMPLING_ORDER if IS_FAILURE[id_]][:100])
    assert estimate_rate(cohort_labels) is None
    assert estimate_rate(cohort_labels, results=with_origins(make_version_origin)) is None


def test_recorded_draw_from_a_cohort_of_failures_counts_for_the_cohort_only():
    cohort = [id_ for id_ in IDS if IS_FAILURE[id_]]
    alone = estimate_rate(*simulate_draws((cohort, 200)))
    assert alone.estimate == pytest.approx(len(cohort) / 1000)
    assert (alone.unreached, alone.high) == (1000 - len(cohort), 1)
    for steps in [(cohort, 200), (IDS, 100)], [(IDS, 100), (cohort, 200)]:
        rate = estimate_rate(*simulate_draws(*steps))
        assert rate.estimate == pytest.approx(len(cohort) / 1000)
        assert rate.labelled > 250
        assert rate.high < 0.4


def test_every_label_of_overlapping_draws_counts_also_for_a_subset():
    drawn, draws = simulate_draws((IDS[:500], 300), (IDS[400:800], 100), (IDS, 50))
    for cases in CASES, CASES[450:900], CASES[::7]:
        rate = estimate_rate(drawn, draws, RESULTS.with_cases(cases))
        assert rate.labelled == sum(case.session_id in drawn for case in cases)
        assert (rate.passed_over, rate.unreached) == (0, 0)


@pytest.mark.parametrize("get_origin", [make_version_origin, make_dated_origin])
def test_unrecorded_draw_is_inferred_for_its_version_or_period(get_origin):
    drawn, _ = simulate_draws((IDS[:500], 300))
    rate = estimate_rate(drawn, results=with_origins(get_origin))
    assert (rate.labelled, rate.passed_over) == (300, 0)
    assert 500 <= rate.unreached < 510


def test_unrecorded_draw_from_every_version_remains_one_draw():
    drawn = make_labels(id_ for index, id_ in enumerate(SAMPLING_ORDER[:200]) if index % 5)
    assert estimate_rate(drawn, results=with_origins(make_version_origin)) == estimate_rate(drawn)


@pytest.mark.parametrize(
    ("get_origin", "missed"),
    [(make_version_origin, IDS[500:]), (make_dated_origin, IDS[500:]), (make_dated_origin, IDS[250:750])],
    ids=["version", "last period", "middle period"],
)
def test_sessions_missed_by_an_external_draw_remain_a_stratum_after_a_small_draw(get_origin, missed):
    is_failure = {id_: n % 20 < (12 if id_ in missed else 1) for n, id_ in enumerate(IDS)}
    results = with_origins(get_origin, RESULTS.with_cases(Case(id_, "passed") for id_ in IDS))
    covered = sorted(set(IDS).difference(missed))
    external = make_labels(random.Random(1).sample(covered, 300), is_in_key_order=False, is_failure=is_failure)
    assert 500 <= estimate_rate(external, results=results).unreached < 520
    drawn, draws = simulate_draws((IDS, 20), is_failure=is_failure)
    for known_draws in draws, ():
        rate = estimate_rate(drawn | external, known_draws, results)
        assert (rate.labelled, rate.unreached) == (len(drawn | external), 0)
        assert 0.1 < rate.low < 0.325 < rate.high < 0.6
    control = make_labels(random.Random(1).sample(IDS, 300), is_in_key_order=False, is_failure=is_failure)
    assert estimate_rate(control, results=results) == estimate_rate(control, results=RESULTS.with_cases(results.cases))


def test_named_external_draws_are_separate_strata():
    is_failure, results = {id_: n >= 500 for n, id_ in enumerate(IDS)}, with_origins(make_version_origin)
    drawn = make_labels(IDS[:300], False, "first", is_failure) | make_labels(IDS[500:530], False, "second", is_failure)
    assert estimate_rate(drawn, results=results).estimate == pytest.approx(0.5)


@pytest.mark.slow
def test_interval_covers_the_true_rate_of_two_draws_of_grouped_sessions():
    rng, covered_counts = random.Random(1), {True: 0, False: 0}
    splits = Splits({id_: f"ticket-{n // 20}" for n, id_ in enumerate(IDS)})
    template, draws = simulate_draws((IDS[:500], 200), (IDS, 60))
    for _ in range(200):
        ticket_failures = [rng.random() < (0.1 if ticket < 25 else 0.4) for ticket in range(50)]
        is_failure = {id_: ticket_failures[n // 20] for n, id_ in enumerate(IDS)}
        cases = (Case(id_, "failed" if is_failure[id_] and rng.random() < 0.5 else "passed") for id_ in IDS)
        results, labels = RESULTS.with_cases(cases), make_labels(template, is_failure=is_failure)
        drawn = {id_: entry._replace(label=labels[id_].label) for id_, entry in template.items()}
        for has_groups in covered_counts:
            rate = estimate_rate(drawn, draws, results, splits if has_groups else NO_GROUPS)
            covered_counts[has_groups] += rate.low <= 0.25 <= rate.high
    assert covered_counts[True] / 200 >= 0.93 > covered_counts[False] / 200


@pytest.fixture
def weekly_results(results):
    return [
        results(dict.fromkeys(session_ids, 0.99), name=name)
        for name, session_ids in {"w1.jsonl": IDS[:500], "w2.jsonl": IDS[500:]}.items()
    ]


@pytest.mark.parametrize("is_recorded", [True, False], ids=["recorded", "release 0.2"])
def test_labels_of_one_week_count_in_a_report_on_two(cli, get_report, weekly_results, labels, is_recorded):
    drawn, [draw] = simulate_draws((IDS[:500], 300))
    cells = {id_: f"{entry.label.kind},random,label,{draw.id * is_recorded}" for id_, entry in drawn.items()}
    options = labels(cells, "polite,drawn,drawn_by,draw")
    save_draw(Path("labels.csv"), draw)
    control = get_report("w1.jsonl", *options)["true_failure_rate"]
    assert (control["labelled"], control["unreached"], control["label_command"]) == (300, 0, None)
    rate = get_report(*weekly_results, *options)["true_failure_rate"]
    assert (rate["labelled"], rate["passed_over"], rate["unreached"], rate["labels_to_draw"]) == (300, 0, 500, 100)
    assert rate["low"] < 0.3 < rate["high"]
    assert (
        build_report(weekly_results, labels="labels.csv").to_dict()["questions"]["polite"]["true_failure_rate"] == rate
    )
    output = cli("report", *weekly_results, *options).out
    assert "Draw 100 more labels" in output
    assert rate["label_command"] in output
    output = cli("report", "w2.jsonl", *options).out
    assert "Labels that match no result: 300." in output
    assert not drawn.keys() & set(output.replace(",", " ").split())


def test_advised_command_covers_the_new_sessions(cli, get_report, jev, monkeypatch):
    sessions, params, jev.answers = make_sessions(80), write_json("p.json", PARAMS), {"polite": 0.95}
    for name, week in {"w1": sessions[:40], "w2": sessions[40:]}.items():
        cli("run", params, "--sessions", write_sessions(f"{name}-sessions.jsonl", week), "--out", "r.jsonl", "--append")
    monkeypatch.setattr("sys.stdin", io.StringIO("y" * 25))
    cli("label", params, "--sessions", "w1-sessions.jsonl", "--labels", "first.csv", "--sample", 25)
    inputs = "r.jsonl", "--labels", Path("first.csv").rename("saved as.csv"), "--params", params, "--model", "stand-in"
    before = get_report(*inputs)["true_failure_rate"]
    assert (before["labelled"], before["unreached"]) == (25, 40)
    monkeypatch.setattr("sys.stdin", io.StringIO("n" * 80))
    result = cli(*shlex.split(before["label_command"].replace("SESSIONS", "w1-sessions.jsonl w2-sessions.jsonl"))[1:])
    assert f"Saved {before['labels_to_draw']} labels" in result.out
    after = get_report(*inputs)["true_failure_rate"]
    assert (after["labelled"], after["unreached"]) == (25 + before["labels_to_draw"], 0)
    assert after["high"] - after["low"] < before["high"] - before["low"]


def test_draw_on_a_server_counts_after_more_sessions_arrive(cli, get_report, kitaru, jev, monkeypatch):
    sessions, params, jev.answers = make_sessions(16), write_json("p.json", PARAMS), {"polite": 0.95}
    [session_id, *_] = kitaru.record_sessions(sessions[:8])
    monkeypatch.setattr("sys.stdin", io.StringIO("y" * 6 + "n" * 10))
    cli("label", params, "--agent", kitaru.name, "--labels", "labels.csv", "--sample", 6)
    kitaru.record_version(session_id, sessions[8:])
    cli("run", params, "--agent", kitaru.name, "--evaluator", kitaru.name)
    inputs = "--agent", kitaru.name, "--labels", "labels.csv", "--params", params, "--model", "stand-in"
    before = get_report(*inputs)["true_failure_rate"]
    assert (before["labelled"], before["passed_over"], before["unreached"]) == (6, 0, 8)
    monkeypatch.setattr("sys.stdin", io.StringIO("n" * 10))
    assert cli(*shlex.split(before["label_command"])[1:]).status == 0
    after = get_report(*inputs)["true_failure_rate"]
    assert (after["labelled"], after["unreached"]) == (6 + before["labels_to_draw"], 0)


def test_interval_allows_for_failures_that_no_sampled_pass_shows(get_report, results, labels):
    path = results([0.99] * 900 + [0.5] * 50 + [0.01] * 50)
    cells = {f"s{n}": f"{'fail' if n >= 900 else 'pass'},random" for n in range(0, 1000, 10)}
    rate = get_report(path, *labels(cells, "polite,drawn"))["true_failure_rate"]
    assert rate["estimate"] == pytest.approx(0.1)
    assert rate["high"] > 0.1 + 0.9 * 0.04


@pytest.mark.parametrize(
    ("error_count", "is_labelled", "imputed", "headline"),
    [(20, False, 20, "rate 0.0% to "), (2, False, 2, "rate 0.0% ("), (20, True, 0, "rate 50.0% (")],
)
def test_estimate_is_omitted_if_many_sessions_have_neither_a_verdict_nor_a_label(
    cli, get_report, results, labels, error_count, is_labelled, imputed, headline
):
    passed_count = 40 - error_count
    cells = ["pass,random"] * passed_count + ["fail,random"] * 10 * is_labelled
    inputs = results([0.99] * passed_count + ["error"] * error_count), *labels(cells, "polite,drawn")
    assert get_report(*inputs)["true_failure_rate"]["imputed"] == imputed
    output = cli("report", *inputs).out
    assert f"true failure {headline}" in output
    assert (f"neither a verdict nor a label for {imputed} sessions" in output) == bool(imputed)


def test_only_random_labels_count_towards_the_estimate(cli, get_report, results, labels):
    path = results([0.99] * 80 + [0.5] * 10 + [0.01] * 10)
    cells = {"s0": "fail,random", "s1": "pass, Random", "s2": "fail,", "s85": "pass,random", "s95": "fail,random"}
    label_options = labels(cells, "polite,drawn")
    rate = get_report(path, *label_options)["true_failure_rate"]
    assert rate["estimate"] == pytest.approx(0.5)
    assert rate["labelled"] == 4
    assert "true failure rate 50.0%" in cli("report", path, *label_options).out.split("\n\n")[1]
    assert "10 of 100 undecided" in cli("report", path, *labels({"s0": "fail"})).out


def test_report_advises_labelling_the_sampled_sessions_first(cli, get_report, results, labels):
    sample = sorted((f"s{n}" for n in range(100)), key=get_sampling_key)[:60]
    cells = {id_: "pass,random,label" for n, id_ in enumerate(sample) if n % 3}
    inputs = results([0.99] * 100), *labels(cells, "polite,drawn,drawn_by")
    assert get_report(*inputs)["true_failure_rate"]["passed_over"] == 20
    output = cli("report", *inputs).out
    assert "the 20 unlabelled" in output
    assert "halve" not in output
