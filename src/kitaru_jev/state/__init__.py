"""Build the state that is sent to jev from a recorded session."""

from kitaru_jev.state.build import State, build_state, sanitize_fields
from kitaru_jev.state.conversion import normalize_session, to_jsonable

__all__ = ["State", "build_state", "normalize_session", "sanitize_fields", "to_jsonable"]
