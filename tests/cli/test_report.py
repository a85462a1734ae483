import shlex
from dataclasses import fields

from support import write_json, write_sessions

from kitaru_jev.api.analysis import AnalysisOptions
from kitaru_jev.cli.options import PageOptions, RowOptions
from kitaru_jev.testing import returns_desk


def test_the_suggested_show_command_repeats_the_selection(cli, jev):
    write_sessions("s.jsonl", returns_desk.build_sessions())
    cli("run", write_json("my gate.json", returns_desk.PARAMS), "--sessions", "s.jsonl", "--out", "it's.jsonl")
    selection = ["it's.jsonl", "--replays", "--params", "my gate.json", "--question", "refund_ran"]
    report = cli("report", *selection, "--html", "page.html", "--transcripts", 1, "--sessions", "s.jsonl")
    [command] = (shlex.split(line) for line in report.out.splitlines() if line.startswith("  kitaru-jev show"))
    assert command == ["kitaru-jev", "show", *selection, "--sessions", "s.jsonl"]
    output = cli(*command[1:]).out
    assert ">>> I have refunded them to your card." in output
    assert "torn-tent" not in output


def test_every_shared_option_is_a_keyword_of_the_api():
    names = {option.name for group in (RowOptions, PageOptions) for option in fields(group)}
    assert names | {"ids"} == AnalysisOptions.__optional_keys__
