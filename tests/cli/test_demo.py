"""`kitaru-jev demo --json`. `test_docs.py` runs the demo on all of its sessions and its own server."""

from contextlib import nullcontext

from kitaru_jev.testing import returns_desk


def test_demo_json_has_the_stored_rows_and_their_params(cli, throwaway, monkeypatch):
    sessions = [view for view in returns_desk.build_sessions() if view.session.name in ("torn-tent", "dead-torch")]
    monkeypatch.setattr(returns_desk, "build_sessions", lambda: sessions)
    monkeypatch.setattr("kitaru_jev.cli.commands.demo.ThrowawayKitaru", lambda: nullcontext(throwaway))
    result = cli("demo", "--json")
    assert result.status == 0, result.err
    assert result.json["stand_in"]
    assert sorted(row["session"] for row in result.json["rows"]) == ["dead-torch"] * 3 + ["torn-tent"] * 3
    for row in result.json["rows"]:
        assert row["evaluator_params"]["questions"].keys() == returns_desk.PARAMS["questions"].keys()
        assert not row.keys() & {"details", "rubric"}
