"""The session digest identifies a recording on every route, and its format is frozen."""

import math
import uuid
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from support import PARAMS, read_jsonl, write_json, write_jsonl, write_sessions

from kitaru_jev.analysis.results.grouping import RowFilter
from kitaru_jev.analysis.results.loading import ServerRows, load_digests
from kitaru_jev.storage.sessions.digest import compute_public_digest, compute_session_digest, is_same_content
from kitaru_jev.storage.sessions.readers import parse_record, parse_session
from kitaru_jev.storage.sessions.selection import Selection
from kitaru_jev.testing import make_session

START = datetime(2026, 3, 1, tzinfo=UTC)
NODES = [{"tool_name": "find", "inputs": {"order": 7}, "outputs": "é"}, {"tool_name": "refund", "outputs": [0.5, None]}]
PRIVATE_TEXT = "Log in with password=hunter2hunter2, or write to ada@example.org"


def make_view(inputs="Refund?", outputs="Refunded.", start=START, **fields):
    nodes = [node | {"started_at": start + timedelta(seconds=index)} for index, node in enumerate(NODES)]
    return make_session(inputs, outputs, nodes, **fields)


def update_node(view, **fields):
    return view.model_copy(update={"nodes": [view.nodes[0].model_copy(update=fields), *view.nodes[1:]]})


def read_digests(path):
    return [compute_session_digest(parse_session(line, path)) for line in Path(path).read_text().splitlines()]


def test_format_is_frozen():
    """If this fails, every stored label stops counting. Revert the change instead of updating the values."""
    assert compute_session_digest(make_view()) == "c1-974ad31b7f41f6bf"
    assert (
        compute_session_digest(parse_record({"inputs": {"b": 1.0, "a": "\ud800"}, "outputs": None}, ""))
        == "c1-c0d255e2962739c7"
    )


@pytest.mark.parametrize(
    "view",
    [
        make_view(id=uuid.uuid4(), name="other", metadata={"channel": "email"}),
        make_view(start=START + timedelta(days=1)),
        make_view().model_copy(update={"nodes": make_view().nodes[::-1]}),
        update_node(make_view(), external_id="other", trace_id="other", cost=1),
    ],
)
def test_ids_times_names_and_list_order_are_ignored(view):
    assert compute_session_digest(view) == compute_session_digest(make_view())


@pytest.mark.parametrize(
    "view",
    [
        make_view(inputs="Swap?"),
        make_view(outputs="Swapped."),
        make_view(status="failed"),
        make_view(error="Timeout"),
        make_view().model_copy(update={"nodes": make_view().nodes[:1]}),
        update_node(make_view(), started_at=START + timedelta(hours=1)),
        *(
            update_node(make_view(), **{key: "span" if key == "node_type" else "failed"})
            for key in ("node_type", "name", "tool_name", "status", "inputs", "outputs", "attributes", "error")
        ),
    ],
)
def test_any_recorded_change_is_other_content(view):
    assert not is_same_content(compute_session_digest(view), compute_session_digest(make_view()))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"b": 1, "a": 2}, {"a": 2, "b": 1}, True),
        ([1.0, -0.0, 1e23, 1.5e300, math.nan], [1, 0, 10**23, 15 * 10**299, None], True),
        ({"at": START, 1: (2,)}, {"at": "2026-03-01T00:00:00Z", "1": [2]}, True),
        ("[1.0]", "[1]", False),
        (True, 1, False),
        (1.5, 1, False),
    ],
)
def test_values_are_compared_as_json_data(first, second, expected):
    digests = {compute_session_digest(update_node(make_view(), attributes=value)) for value in (first, second)}
    assert (len(digests) == 1) is expected


@pytest.mark.parametrize(
    ("other", "expected"),
    [(None, True), ("c1-0123456789abcdef", True), ("c1-0123", True), ("c1-0123456789abcdee", False), ("c1-", False)],
)
def test_short_digest_matches_its_full_digest(other, expected):
    assert is_same_content("c1-0123456789abcdef", other) is expected
    assert is_same_content(other, "c1-0123456789abcdef") is expected


def test_public_digest_is_short_only_if_something_is_masked():
    view = make_view("Write to ada@example.org")
    assert compute_public_digest(view, True) == compute_session_digest(view)
    assert compute_public_digest(view, ["email"]) == compute_session_digest(view)[:7]


@pytest.mark.parametrize("text", ["Hello", PRIVATE_TEXT])
@pytest.mark.parametrize("options", [[], ["--raw"], ["--params", "params.json"]])
def test_export_keeps_the_digest_until_the_line_is_edited(cli, text, options):
    write_json("params.json", PARAMS | {"redact": ["email"]})
    [original] = read_digests(write_jsonl("chats.jsonl", [{"inputs": text, "outputs": "Done."}]))
    assert cli("export", "--sessions", "chats.jsonl", "--out", "first.jsonl", *options).status == 0
    assert cli("export", "--sessions", "first.jsonl", "--out", "second.jsonl").status == 0
    for path in "first.jsonl", "second.jsonl":
        is_masked = "[masked" in Path(path).read_text()
        assert read_digests(path) == [original[:7] if is_masked else original]
        assert original[:8] not in Path(path).read_text()
    Path("edited.jsonl").write_text(Path("second.jsonl").read_text().replace("Done.", "Not done."))
    assert not is_same_content(read_digests("edited.jsonl")[0], original)


@pytest.mark.parametrize(
    ("view", "expected_length"),
    [
        (make_view(), 19),
        (make_view(PRIVATE_TEXT), 7),
        (make_view("Write to ada@example.org"), 7),
        (update_node(make_view(), attributes={"password": "hunter2hunter2"}), 7),
    ],
)
def test_results_have_a_short_digest_if_something_was_masked(cli, jev, view, expected_length):
    params = write_json("params.json", PARAMS | {"redact": ["email"]})
    for _ in "judged", "reused":
        assert cli("run", params, "--sessions", write_sessions("s.jsonl", [view]), "--out", "r.jsonl").status == 0
        assert read_jsonl("r.jsonl")[0]["session"]["digest"] == compute_session_digest(view)[:expected_length]


def test_digest_is_the_same_on_a_server_in_its_results_and_in_its_export(cli, kitaru, jev):
    views = [make_view({"long_key": [1e23, -0.0, 1e-7, 2.0], "k": "é"}), make_view(PRIVATE_TEXT)]
    expected = [compute_session_digest(views[0]), compute_session_digest(views[1])[:7]]
    ids = list(map(str, kitaru.record_sessions(views)))
    selection = "--agent", kitaru.name
    run = "run", write_json("params.json", PARAMS), *selection, "--evaluator", kitaru.name, "--out", "r.jsonl"
    for _ in "judged", "reused":
        assert cli(*run).status == 0
        stored = {line["session_id"]: line["session"]["digest"] for line in read_jsonl("r.jsonl")}
        assert [stored[session_id] for session_id in ids] == expected
    assert cli("export", *selection, "--out", "s.jsonl").status == 0
    assert sorted(read_digests("s.jsonl")) == sorted(expected)

    listing = kitaru.run(kitaru.select_sessions(Selection(agent=kitaru.name)))
    questions = kitaru.run(ServerRows.fetch(kitaru, listing)).group(RowFilter())
    kitaru.run(load_digests(kitaru, questions, [ids[0], "not in the results"]))
    assert [questions[0].population.get_origin(session_id).digest for session_id in ids] == [expected[0], None]
