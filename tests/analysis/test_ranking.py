"""`compare --labels`, on scripted answers."""

from pathlib import Path

import pytest
from pytest import approx
from support import CHOICE, NOUL, PARAMS, write_json

LABELS = ["fail"] * 20 + ["pass"] * 40
ACCURATE = [0.05] * 20 + [0.95] * 40
LENIENT = [0.95] * 7 + ACCURATE[7:]
INVERTED = [round(1 - p, 2) for p in ACCURATE]
INVERTED_PARAMS = PARAMS | {"questions": {"polite": NOUL | {"instructions": "Is it rude?", "pass_when": "no"}}}


@pytest.fixture
def get_ranking(cli, results):
    def run_command(*options, **outcomes_by_name):
        paths = (results(outcomes, name=name) for name, outcomes in outcomes_by_name.items())
        return cli("compare", *paths, *options, "--json").json["questions"]["polite"]["ranking"]

    return run_command


def test_wordings_are_ranked_by_brier_score(get_ranking, labels):
    ranking = get_ranking(*labels(LABELS), lenient=LENIENT, vague=[0.5] * 60, accurate=ACCURATE)
    assert [(e["results"], e["false_passes"], e["coverage"]["count"], e["worse"]) for e in ranking] == [
        ("accurate", 0, 60, False),
        ("lenient", 7, 60, True),
        ("vague", 0, 0, True),
    ]
    assert [entry["brier"] for entry in ranking] == approx([0.0025, 0.1075, 0.25])
    assert [entry["auroc"] for entry in ranking] == approx([1, 0.825, 0.5])
    assert ranking[0]["difference"] is None
    assert ranking[1]["difference"]["value"] == approx(0.105)


def test_seven_false_passes_are_significant_among_four_wordings(get_ranking, labels):
    ranking = get_ranking(*labels(LABELS), a=ACCURATE, b=ACCURATE, c=ACCURATE, lenient=[0.92] * 7 + ACCURATE[7:])
    assert [entry["worse"] for entry in ranking] == [False, False, False, True]


def test_ranking_two_files_keeps_the_comparison_and_its_gates(cli, results, labels):
    command = "compare", results(LENIENT, name="a"), results(ACCURATE, name="b"), "--max-broken", 0
    unranked, ranked = cli(*command, "--json"), cli(*command, *labels(LABELS), "--json", "--html", "r.html")
    assert unranked.status == ranked.status == 1
    assert ranked.json["gates"] == unranked.json["gates"]
    assert ranked.json["questions"]["polite"].items() > unranked.json["questions"]["polite"].items()
    for text in (cli(*command, *labels(LABELS)).out, Path("r.html").read_text()):
        assert "2 variants on 60 dev labels" in text


@pytest.mark.parametrize("outcome", ["error", "unavailable", None])
def test_missing_answers_do_not_improve_a_rank(get_ranking, labels, outcome):
    partial = {f"s{n}": outcome if n < 7 else p for n, p in enumerate(LENIENT) if outcome or n >= 7}
    first, second = get_ranking(*labels(LABELS), partial=partial, complete=LENIENT)
    assert first["results"] == "complete"
    assert (second["unanswered"], second["coverage"]["total"]) == (7, 60)
    assert second["auroc"] < first["auroc"]


def test_opposite_pass_when_requires_pass_or_fail_labels(cli, results, labels):
    paths = results(LENIENT, name="polite"), results(INVERTED, INVERTED_PARAMS, name="rude")
    best, _ = cli("compare", *paths, *labels(LABELS), "--json").json["questions"]["polite"]["ranking"]
    assert (best["results"], best["brier"], best["auroc"]) == ("rude", approx(0.0025), 1)
    result = cli("compare", *paths, *labels(["no", *LABELS[1:]]))
    assert result.status == 2
    assert "counts as fail for polite and pass for rude" in result.err


def test_ranking_uses_only_dev_labels(get_ranking, labels):
    cells = [f"{label},{'test' if n < 7 else 'dev'}" for n, label in enumerate(LABELS)]
    _, second = get_ranking(*labels(cells, "polite,split"), a=LENIENT, b=ACCURATE)
    assert (second["coverage"]["total"], second["difference"]["value"], second["worse"]) == (53, 0, False)


def test_duplicates_within_a_group_do_not_narrow_the_interval(get_ranking, labels):
    expected = get_ranking(*labels(LABELS), a=LENIENT, b=ACCURATE)[1]["difference"]
    cells = [f"{label},g{n % 60}" for n, label in enumerate(LABELS * 5)]
    assert get_ranking(*labels(cells, "polite,group"), a=LENIENT * 5, b=ACCURATE * 5)[1]["difference"] == approx(
        expected
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a", "b", "c", "--max-broken", 0], "two runs"),
        (["a", "b", "a"], "a is given twice"),
        (["a", "b", "--pair-by", "name"], "on the same sessions"),
        (["a", "b", "others"], "no labelled session is in every run"),
        (["choice", "choice2", "choice3"], "only a noul question with pass_when"),
    ],
)
def test_unrankable_input_is_refused(cli, results, labels, arguments, message):
    for name in "abc":
        results(ACCURATE[:3], name=name)
    results({"x": 0.9}, name="others")
    for name in ("choice", "choice2", "choice3"):
        results(["refund"], {"questions": {"polite": CHOICE}}, name=name)
    result = cli("compare", *arguments, *labels(LABELS))
    assert result.status == 2
    assert message in result.err


def test_wordings_from_one_file_are_named_by_their_params_paths(cli, results, labels):
    paths = results(LENIENT, name="a"), results(INVERTED, INVERTED_PARAMS, name="b")
    Path("both").write_text("".join(Path(path).read_text() for path in paths))
    params = "--params", write_json("old.json", PARAMS), "--after-params", write_json("new.json", INVERTED_PARAMS)
    ranking = cli("compare", "both", *params, *labels(LABELS), "--json").json["questions"]["polite"]["ranking"]
    assert [entry["results"] for entry in ranking] == ["new.json", "old.json"]
