"""The reason that `show` prints beside a verdict."""

from pathlib import Path


def test_show_reports_a_row_whose_details_cannot_be_decoded(cli, results):
    path = Path(results([0.1]))
    assert "cannot be decoded" not in cli("show", path).out
    path.write_text(path.read_text().replace("is at or below", "is no more than"))
    assert "details cannot be decoded" in " ".join(cli("show", path).out.split())
