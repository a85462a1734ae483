from pathlib import Path

import pytest

from kitaru_jev.analysis.label_matching import LabelSource
from kitaru_jev.analysis.results.grouping import RowFilter
from kitaru_jev.analysis.results.loading import ResultsFile, load_results_files
from kitaru_jev.labels.csv_file import LabelsFile


@pytest.fixture
def get_report(cli):
    """Run `report --json`, and return its entry for the question `polite`."""
    return lambda *args: cli("report", *args, "--json").json["questions"]["polite"]


@pytest.fixture
def list_failed_gates(cli):
    """Run a command with `--json`, check that its exit status matches its gates, and return the failed ones' names."""

    def run_command(*args):
        result = cli(*args, "--json")
        names = [gate["gate"] for gate in result.json["gates"] if not gate["passed"]]
        assert result.status == int(bool(names)), result.err
        return names

    return run_command


@pytest.fixture
def load_questions(results):
    return lambda *args: load_results_files([ResultsFile(Path(results(*args)))], RowFilter())


@pytest.fixture
def load_labels(labels):
    return lambda *args: LabelSource([LabelsFile.read(Path(labels(*args)[1]), ["polite"])])


@pytest.fixture
def write_batches(results):
    """Write a results file from `(outcomes, session metadata)` pairs."""

    def write_file(*batches, **options):
        sessions = [(outcome, metadata) for outcomes, metadata in batches for outcome in outcomes]
        metadata_by_id = {f"s{n}": metadata for n, (_, metadata) in enumerate(sessions) if metadata}
        return results([outcome for outcome, _ in sessions], metadata=metadata_by_id, **options)

    return write_file
