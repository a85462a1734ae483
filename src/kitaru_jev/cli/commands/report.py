"""`kitaru-jev report`."""

from kitaru_jev.cli import options
from kitaru_jev.cli.output import print_analysis
lazy from kitaru_jev.api.analysis import build_report


def run_command(
    *results: options.ResultsArgument,
    rows: options.RowOptions = options.RowOptions(),
    labelling: options.LabelOptions = options.LabelOptions(),
    by: str | None = None,
    min_pass_rate: float | None = None,
    min_coverage: float | None = None,
    max_false_pass: float | None = None,
    max_false_fail: float | None = None,
    page: options.PageOptions = options.PageOptions(),
    markdown: options.MarkdownFlag = False,
    as_json: options.JsonFlag = False,
) -> int:
    """Count the verdicts, measure their agreement with labels, and gate on them.

    Args:
        by: Count each version, model, tool, day, week or metadata.KEY separately, and mark those that do worse.
        min_pass_rate: Fail unless this proportion of the applicable cases passed.
        min_coverage: Fail unless this proportion of the applicable cases got a verdict.
        max_false_pass: Fail unless the false-pass rate's 95% upper bound is at most this.
        max_false_fail: Fail unless the false-fail rate's 95% upper bound is at most this.
    """
    paths, keywords = options.split_results_arguments(results, rows, labelling, page)
    keywords |= {"max_false_pass": max_false_pass, "max_false_fail": max_false_fail}
    report = build_report(paths, by=by, min_pass_rate=min_pass_rate, min_coverage=min_coverage, **keywords)
    return print_analysis(report, as_json, markdown)
