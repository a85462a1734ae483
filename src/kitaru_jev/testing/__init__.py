"""Test doubles for the hosted API, a temporary Kitaru server, and session builders. No answer here is jev's."""

from kitaru_jev.testing.sessions import make_session, record_sessions
from kitaru_jev.testing.stand_in import RESET, Fault, StandIn, StubJudge
from kitaru_jev.testing.throwaway import ThrowawayKitaru

__all__ = ["RESET", "Fault", "StandIn", "StubJudge", "ThrowawayKitaru", "make_session", "record_sessions"]
