import json

from kitaru_jev.storage.sessions.metadata import SessionMetadata
from kitaru_jev.testing import make_session


def test_metadata_is_masked_scalar_and_truncated():
    recorded = {"api_key": "demo-4f9a-not-real", "tier": 2, "nested": {"a": 1}, "a": "x" * 999, "b": "x" * 998}
    nodes = [{"model": "small"}, {"tool_name": "find"}, {"tool_name": "find"}]
    view = make_session("Hi", "Hi", nodes, name="for ACME-12", external_id="ACME-12", metadata=recorded)
    session = SessionMetadata.from_view(view, [r"ACME-\d+"])
    assert session.models == ("small",)
    assert session.tools == ("find",)
    assert session.started_at == view.session.created
    assert set(session.metadata) == {"api_key", "tier", "a", "b"}
    assert session.metadata["tier"] == 2
    assert len(session.metadata["a"]) == 200
    assert session.metadata["a"] != session.metadata["b"]
    for secret in "ACME", "demo-4f9a":
        assert secret not in json.dumps(session.to_dict())
