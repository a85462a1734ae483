"""`kitaru-jev compare`."""

from pathlib import Path

from kitaru_jev.cli import options
from kitaru_jev.cli.output import print_analysis
lazy from kitaru_jev.api.analysis import compare_results


def run_command(
    *results: options.ResultsArgument,
    rows: options.RowOptions = options.RowOptions(),
    labels: list[Path] | None = None,
    test: bool = False,
    after_params: Path | None = None,
    pair_by: str | None = None,
    max_broken: int | None = None,
    fail_on_regression: bool = False,
    page: options.PageOptions = options.PageOptions(),
    markdown: options.MarkdownFlag = False,
    as_json: options.JsonFlag = False,
) -> int:
    """Test the difference between two runs, the earlier first, or rank versions of a question against labels.

    Args:
        labels: Rank two or more runs on the dev labels of this CSV file. May be repeated.
        test: Also name the changed sessions of the test split, which --labels otherwise only counts.
        after_params: Compare two params files on the same sessions: --params is the first, and this the second.
        pair_by: Pair sessions by name, external_id or metadata.KEY, in place of their ids.
        max_broken: Fail on more regressions than this. A pass that became undecided counts, as does a missing session.
        fail_on_regression: Fail if there are more regressions than fixes.
    """
    paths, keywords = options.split_results_arguments(results, rows, page)
    keywords |= {"max_broken": max_broken, "fail_on_regression": fail_on_regression, "test": test}
    comparison = compare_results(*paths, labels=labels, after_params=after_params, pair_by=pair_by, **keywords)
    return print_analysis(comparison, as_json, markdown)
