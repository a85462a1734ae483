"""Judge recorded agent sessions in Kitaru with TypeSafe's jev model."""

lazy from kitaru_jev.api.analysis import (
    CalibrationResult,
    ComparisonResult,
    ReportResult,
    build_report,
    calibrate_thresholds,
    compare_results,
)
lazy from kitaru_jev.api.evaluation import RunStoppedError, evaluate_sessions, evaluate_sessions_async
lazy from kitaru_jev.api.labels import confirm_labels
lazy from kitaru_jev.api.results import Results, load_results
lazy from kitaru_jev.api.selection import ServerSelection
lazy from kitaru_jev.errors import InputError, JevError, ServerError
lazy from kitaru_jev.jev import JevJudge
lazy from kitaru_jev.plugin import evaluate, evaluate_findings

__version__ = "0.3.0+local"
__all__ = [
    "CalibrationResult",
    "ComparisonResult",
    "InputError",
    "JevError",
    "JevJudge",
    "ReportResult",
    "Results",
    "RunStoppedError",
    "ServerError",
    "ServerSelection",
    "build_report",
    "calibrate_thresholds",
    "compare_results",
    "confirm_labels",
    "evaluate",
    "evaluate_findings",
    "evaluate_sessions",
    "evaluate_sessions_async",
    "load_results",
]
