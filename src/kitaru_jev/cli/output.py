"""Print a command's result in the requested format."""

import io
import json
import sys
from collections.abc import Sequence

from kitaru_jev.render.views.blocks import Block
lazy from kitaru_jev.api.analysis import AnalysisResult
lazy from kitaru_jev.render.markdown import to_markdown
lazy from kitaru_jev.render.terminal.output import print_blocks
lazy from kitaru_jev.storage.files.atomic import translate_disk_full_errors


def print_output(blocks: Sequence[Block], data: object = None, as_json: bool = False, markdown: bool = False) -> None:
    """Print `data` with `as_json`, and otherwise `blocks`."""
    with translate_disk_full_errors("Standard output"):
        if as_json:
            print(json.dumps(data, allow_nan=False), flush=True)
        elif markdown:
            if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
                sys.stdout.reconfigure(encoding="utf-8")  # a CI summary is read as UTF-8, whatever the locale
            print(to_markdown(blocks).removesuffix("\n"), flush=True)
        else:
            print_blocks(blocks)


def print_analysis(result: AnalysisResult, as_json: bool, markdown: bool = False) -> int:
    """Print `result` and its failed gates, and return the exit status."""
    if as_json:
        print_output((), result.to_dict(), as_json=True)
    else:
        print_output(result.build_blocks(), markdown=markdown)
    for failure in result.format_gate_failures():
        print_warning(failure)
    return 0 if result.passed else 1


def print_warning(message: str) -> None:
    print_blocks([message], stderr=True)
