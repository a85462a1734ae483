"""The reasons of the regression gates."""


def test_regression_gates_state_the_limit_and_the_regressed_sessions(cli, results):
    before, after = results([0.9, 0.9, 0.1], name="before.jsonl"), results([0.1, 0.9, 0.9], name="after.jsonl")
    gates = cli("compare", before, after, "--max-broken", 0, "--fail-on-regression", "--json").json["gates"]
    assert [gate["detail"] for gate in gates] == [
        "1 regression exceeds --max-broken 0: s0 (passed, now failed)",
        "1 regression is within 1 fixed session: s0 (passed, now failed)",
    ]


def test_regression_gate_lists_at_most_three_sessions(cli, results):
    before, after = results([0.9] * 5, name="before.jsonl"), results([0.1, 0.5, 0.1, 0.1], name="after.jsonl")
    [gate] = cli("compare", before, after, "--max-broken", 1, "--json").json["gates"]
    assert gate["detail"] == (
        "5 regressions exceed --max-broken 1: "
        "s0 (passed, now failed), s1 (passed, now held), s2 (passed, now failed) and 2 more"
    )
