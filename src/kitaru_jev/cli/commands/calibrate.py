"""`kitaru-jev calibrate`."""

from pathlib import Path

from kitaru_jev.cli import options
from kitaru_jev.cli.output import print_analysis, print_warning
lazy from kitaru_jev.api.analysis import NoRowsError, calibrate_thresholds


def run_command(
    *results: options.ResultsArgument,
    max_false_pass: float,
    max_false_fail: float,
    rows: options.RowOptions = options.RowOptions(),
    labelling: options.LabelOptions = options.LabelOptions(),
    out: Path | None = None,
    as_json: options.JsonFlag = False,
) -> int:
    """Choose pass and fail thresholds whose error rates are bounded with 95% confidence.

    Args:
        max_false_pass: The proportion of real failures that may pass, such as 0.05.
        max_false_fail: The proportion of good sessions or findings that may fail, such as 0.10.
        out: Write the params with these thresholds, a record of their calibration and the model pinned, to this file.
    """
    paths, keywords = options.split_results_arguments(results, rows, labelling)
    keywords |= {"max_false_pass": max_false_pass, "max_false_fail": max_false_fail}
    try:
        calibration = calibrate_thresholds(paths, out=out, **keywords)
    except NoRowsError as error:
        print_warning(str(error))
        return 1
    return print_analysis(calibration, as_json)
