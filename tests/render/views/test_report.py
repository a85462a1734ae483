"""The report view: the failed sessions with their locations, and the counts."""

from support import CHOICE, NOUL, PARAMS, write_json, write_sessions

from kitaru_jev.testing import make_session, returns_desk


def write_results(cli, params, sessions):
    result = cli("run", write_json("p.json", params), "--sessions", write_sessions("s.jsonl", sessions), "--out", "r")
    assert result.status == 0, result.err
    return "r"


def get_listed_ids(result):
    return [line.split()[0] for line in result.out.splitlines() if line.startswith("  s")]


def test_failure_lists_name_full_id_and_location(cli, jev):
    session = returns_desk.build_sessions()[1]
    lines = cli("report", write_results(cli, returns_desk.PARAMS, [session])).out.splitlines()
    assert lines[7].startswith("  kitaru-jev show ")
    assert lines[2:7] == [
        "invented_timeline: 1 of 1 case failed",
        f"  torn-tent  {session.session.id}  p(yes)=0.93",
        '    "You will see the money in 3-5 business days."',
        "",
        "To read them",
    ]


def test_text_lists_three_worst_failures_and_json_lists_all(cli, results, labels):
    path = results([0.2, 0.5, 0.01, 0.9, 0.1, 0.15, 0.05])
    result = cli("report", path)
    assert get_listed_ids(result) == ["s2", "s6", "s4"]
    assert "  and 2 more\n" in result.out
    for label_options in ((), labels(["fail", "", "pass"])):
        question = cli("report", path, *label_options, "--json").json["questions"]["polite"]
        assert question["sessions"]["failed"] == ["s2", "s6", "s4", "s5", "s0"]


def test_choice_lists_sessions_by_answer(cli, results):
    path = results(["refund", "swap", "refund", "error"], {"questions": {"c": CHOICE}})
    question = cli("report", path, "--json").json["questions"]["c"]
    assert question["label_sessions"] == {"refund": ["s0", "s2"], "swap": ["s1"], "other": []}
    assert "  s1  swap (1.00)\n" in cli("report", path).out


def test_new_thresholds_change_the_listed_failures(cli, results):
    path = results([0.15, 0.3, 0.01])
    for fail_at, expected_ids in ((0.95, ["s2"]), (0.6, ["s2", "s0", "s1"])):
        params = write_json("p.json", PARAMS | {"questions": {"polite": NOUL | {"fail_at": fail_at}}})
        result = cli("report", path, "--params", params)
        assert get_listed_ids(result) == expected_ids
        assert "between" not in result.out


def test_test_split_sessions_are_listed_only_with_test_option(cli, results, labels):
    path = results([0.1, 0.01, 0.02, "error"])
    label_options = labels(["fail,dev", "fail,test", ",test", ",test"], "polite,split")
    result = cli("report", path, *label_options)
    assert get_listed_ids(result) == ["s0"]
    assert "and 2 hidden in the test split" in result.out
    assert get_listed_ids(cli("report", path, *label_options, "--test")) == ["s1", "s2", "s3"]


def test_counts_have_no_confidence_interval(cli, results, labels):
    output = cli("report", results([0.9] * 40, {"questions": {"polite": NOUL | {"pass_when": None}}})).out
    assert "40 measured" in output
    assert "%" not in output
    assert "kitaru-jev show" not in output
    output = cli("report", results([0.9] * 300), *labels(["pass"] * 38 + ["fail"] * 22), "--markdown").out
    assert "| correct passes | 38 |" in output
    assert "38/300" not in output


def test_population_omits_versions_when_no_agent_is_recorded(cli, results):
    assert cli("report", results([0.9, 0.1])).out.startswith("Covered: 2 sessions, ")


def test_markdown_and_terminal_escape_recorded_text(cli, jev):
    jev.answers = {"polite": 0.1, "polite:where:1": "sentence_1"}
    session = make_session("Hi", "See <b>[this](http://x)</b> \x1b[2J `now`", name="1. *me* @team")
    path = write_results(cli, {"questions": {"polite": NOUL | {"locate": "final_answer"}}}, [session])
    markdown = cli("report", path, "--markdown").out
    assert r"- 1\. \*me\* \@team · " in markdown
    assert r'  > "See &lt;b&gt;\[this\](http\://x)&lt;/b&gt; ' in markdown
    assert "\x1b" not in markdown + cli("report", path).out
