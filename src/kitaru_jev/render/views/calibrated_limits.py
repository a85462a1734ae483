"""The view of a calibration's error limits, as tested on new random labels."""

from kitaru_jev.analysis.calibrated_limits import CalibratedLimits, LimitTest
from kitaru_jev.render.views.formatting import ERROR_NAMES, format_key
from kitaru_jev.text import format_count

_NOT_COVERED_NOTES = {
    "stale": "The calibration is stale: the wording, state options or model changed. Calibrate again.",
    "thresholds_edited": "The thresholds were edited after calibration, so its error limits do not cover them.",
    "labels_not_recorded": "To test the calibrated limits, give --params a file whose record has `label_filter`.",
}


def build_limit_notes(limits: CalibratedLimits | None) -> list[str]:
    if limits is None:
        return []
    if limits.not_covered:
        return [_NOT_COVERED_NOTES[limits.not_covered]]
    notes = list(map(_format_limit_test, limits.tests))
    if count := limits.reused_label_count:
        notes.append(f"These tests exclude {format_count(count, 'random label')} that may have chosen the thresholds.")
    return notes


def _format_limit_test(test: LimitTest) -> str:
    text = f"Calibrated {ERROR_NAMES[test.labelled]} limit {test.limit:g}: {format_key(test.status)}. "
    if test.cases:
        text += f"{test.errors:,} wrong or unjudged of {format_count(test.cases, 'new case')} labelled {test.labelled}"
        text += f" ({test.absent:,} absent from the results)" if test.absent else ""
    else:
        text += f"No new random case is labelled {test.labelled}"
    if test.status == "confirmed":
        return f"{text}, so the rate is at most {test.upper_bound:.4f}."
    if test.status == "contradicted":
        return f"{text}, so the rate is at least {test.lower_bound:.4f}. Calibrate again."
    if test.more_random_labels_needed is None:
        remaining = format_count(test.unlabelled_sessions, "remaining session")
        return f"{text}. At this rate, labelling the {remaining} cannot settle it. Judge and label more sessions."
    return f"{text}. About {format_count(test.more_random_labels_needed, 'more random label')} would settle it."
