"""Grade an agent's findings, the objectives that they detect, and its report."""

lazy from kitaru_jev.findings.corruption import Corruption, check_corruptions

__all__ = ["Corruption", "check_corruptions"]
