"""The only code that calls TypeSafe."""

from kitaru_jev.jev.client import JevClient
from kitaru_jev.jev.judge import Answers, JevJudge, Judge, create_judge
from kitaru_jev.jev.retry import request_scope

__all__ = ["Answers", "JevClient", "JevJudge", "Judge", "create_judge", "request_scope"]
