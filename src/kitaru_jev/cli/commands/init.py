"""`kitaru-jev init`."""

import shlex
from pathlib import Path

from kitaru_jev.cli.output import print_output
from kitaru_jev.errors import InputError
from kitaru_jev.params.packs import Pack, render_pack
from kitaru_jev.render.views.blocks import Verbatim


def run_command(pack: Pack, /, *, out: Path = Path("questions.yaml")) -> None:
    """Write a params file of starter questions, for you to edit. It never overwrites a file.

    Args:
        pack: The kind of agent.
        out: The YAML file to create.
    """
    if out.suffix.lower() not in (".yaml", ".yml"):
        raise InputError(f"The questions are YAML with comments, so --out must end in .yaml or .yml: {out} does not.")
    try:
        with out.open("x", encoding="utf-8") as file:
            file.write(render_pack(pack))
    except FileExistsError:
        raise InputError(f"{out} already exists, and was not changed. Name another file with --out.") from None
    arguments = f"{shlex.quote(str(out))} --sessions TRACES.jsonl"
    summary = f"Wrote {out}. Its questions are uncalibrated, and have never been put to jev: read them, then"
    check_command = Verbatim(f"  kitaru-jev check {arguments}")
    print_output([summary, check_command, Verbatim(f"  kitaru-jev run {arguments} --out results.jsonl")])
