"""Selecting sessions on a server and in a file."""

import uuid
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from kitaru.api_models.v1.session import SessionCreateRequest
from kitaru.task.evaluator import SessionView
from support import PARAMS, make_sessions, read_jsonl, write_json, write_sessions

from kitaru_jev.errors import InputError
from kitaru_jev.storage.sessions.selection import parse_timestamp
from kitaru_jev.testing import make_session

NOW = datetime(2026, 3, 10, 12, tzinfo=UTC)


def make_named_session(name, started_at):
    return make_session("Hello", "Hi", name=name, started_at=started_at)


def assert_exports(cli, options, expected_names, excludes_replay):
    result = cli("export", *options, "--out", "out.jsonl")
    assert result.status == 0, result.err
    assert sorted(line["session"]["name"] for line in read_jsonl("out.jsonl")) == expected_names
    assert (" 1 replay." in result.err) == excludes_replay, result.err


@pytest.mark.parametrize(
    ("text", "since", "until"),
    [
        ("24h", "2026-03-09T12:00Z", "2026-03-09T12:00Z"),
        (" 7d", "2026-03-03T12:00Z", "2026-03-03T12:00Z"),
        ("2026-03-01", "2026-03-01T00:00Z", "2026-03-02T00:00Z"),
        ("2026-03-01 00:00", "2026-03-01T00:00Z", "2026-03-01T00:00Z"),
        ("2026-03-01T09:30+01:00", "2026-03-01T08:30Z", "2026-03-01T08:30Z"),
    ],
)
def test_timestamps_are_utc_and_an_end_date_is_inclusive(text, since, until):
    assert parse_timestamp(text, NOW) == datetime.fromisoformat(since)
    assert parse_timestamp(text, NOW, end_of_day=True) == datetime.fromisoformat(until)


@pytest.mark.parametrize("text", ["", "7", "3M", "-1d", "03/01/2026", "2026-02-30", "99999999999d", "yesterday"])
def test_invalid_or_ambiguous_timestamp_is_rejected(text):
    with pytest.raises(InputError, match="is not a date"):
        parse_timestamp(text, NOW)


def test_filters_select_the_same_sessions_on_a_server_and_in_its_export(cli, kitaru, jev):
    agent = kitaru.name
    [first_id] = kitaru.record_sessions([make_named_session("unversioned", "2026-03-01T00:00Z")])
    kitaru.record_version(first_id, [make_named_session("old", "2026-03-01T23:59:59Z")])
    latest_sessions = [make_named_session("new", "2026-03-02T00:00Z"), make_named_session("unstarted", None)]
    new_id, _ = kitaru.record_version(first_id, latest_sessions)
    version_id = kitaru.run(kitaru.client.sessions.get(new_id)).agent_version_id
    request = SessionCreateRequest(
        agent_version_id=version_id, origin="replay", status="completed", name="replay", inputs="Hi", outputs="Hi"
    )
    replay = kitaru.run(kitaru.client.sessions.create(request))
    assert cli("export", "--agent", agent, "--replays", "--out", "all.jsonl").status == 0
    lines = read_jsonl("all.jsonl")
    assert {(line["agent_name"], line.get("agent_version")) for line in lines} == {(agent, n) for n in (None, 1, 2)}
    assert len([SessionView.model_validate(line) for line in lines]) == 5
    params = write_json("params.json", PARAMS)
    assert cli("run", params, "--sessions", "all.jsonl", "--out", "results.jsonl").status == 0
    for options, names, excludes_replay in (
        ([agent], ["new", "old", "unstarted", "unversioned"], True),
        ([f"{agent}@1"], ["old"], False),
        ([f"{agent}@latest"], ["new", "unstarted"], True),
        ([f"{replay.agent_id}@2", "--replays"], ["new", "replay", "unstarted"], False),
        ([agent, "--until", "2026-03-01"], ["old", "unversioned"], False),
        ([agent, "--since", "2026-03-01T01:00", "--until", "1h"], ["new", "old"], False),
        ([agent, "--since", "1h"], ["unstarted"], True),
    ):
        assert_exports(cli, ["--agent", *options], names, excludes_replay)
        assert_exports(cli, ["--sessions", "all.jsonl", "--agent", *options], names, excludes_replay)
        report = cli("report", "results.jsonl", "--agent", *options, "--json")
        assert report.json["questions"]["polite"]["attempted"] == len(names)
    for source in (), ("--sessions", "all.jsonl"):
        for options, message in (
            ([f"{agent}@3"], "No session in the file" if source else "Available versions: [1, 2]"),
            ([f"{agent}@v2"], "is not NAME@VERSION"),
            ([agent, "--until", "2020-01-01"], "matches the selection"),
            ([agent, "--since", "1d", "--until", "2d"], "is not before --until"),
        ):
            result = cli("check", params, *source, "--agent", *options)
            assert result.status == 2
            assert message in result.err
    assert_exports(cli, [replay.id], ["replay"], excludes_replay=False)
    kitaru.record_version(first_id, [])
    assert cli("check", params, "--agent", f"{agent}@latest").status == 2  # no fallback to the previous version


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--agent", "desk"], "does not name every session's agent"),
        (["--tag", "x"], "Only --agent, --since and --until can filter a file"),
        (["--experiment-run", uuid.UUID(int=1)], "Only --agent, --since and --until can filter a file"),
    ],
)
def test_filter_that_a_file_cannot_support_fails_before_any_request(cli, jev, options, message):
    sessions = write_sessions("sessions.jsonl", make_sessions(2))
    result = cli("run", write_json("params.json", PARAMS), "--sessions", sessions, *options)
    assert result.status == 2
    assert message in result.err
    assert jev.requests == []


def test_filter_keeps_unreadable_lines(cli, jev):
    now = datetime.now(UTC)
    sessions = [make_named_session("old", now - timedelta(days=9)), make_named_session("new", now)]
    path = Path(write_sessions("sessions.jsonl", sessions))
    path.write_text(path.read_text() + '{"session": \n')
    result = cli("run", write_json("params.json", PARAMS), "--sessions", path, "--since", "7d")
    assert result.status == 1
    assert "line 3" in result.out
    assert len(jev.requests) == 1
