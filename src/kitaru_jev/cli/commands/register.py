"""`kitaru-jev register`."""

from kitaru_jev.cli.options import JsonFlag, ServerUrl
from kitaru_jev.cli.output import print_output
from kitaru_jev.render.views.blocks import Block, Verbatim
lazy from kitaru_jev.findings.rubric import FindingsRubric
lazy from kitaru_jev.runs.registration import REQUIREMENT, register_evaluator
lazy from kitaru_jev.storage.server.client import KitaruServer
lazy from kitaru_jev.verdicts.rubric import QuestionRubric


def run_command(
    *, name: str | None = None, findings: bool = False, server: ServerUrl = None, as_json: JsonFlag = False
) -> None:
    """Register the evaluator with Kitaru, or add this release as its new version. Safe to repeat.

    Args:
        name: The evaluator's name: by default typesafe-judge, or typesafe-findings.
        findings: Register the evaluator that grades findings.
    """
    rubric_type = FindingsRubric if findings else QuestionRubric
    name, entrypoint = name or rubric_type.default_name, rubric_type.entrypoint
    with KitaruServer(server) as kitaru:
        _, version, is_new = kitaru.run(register_evaluator(kitaru.client, name, entrypoint))
    blocks: list[Block] = [
        f"{name}@{version} is {'now' if is_new else 'already'} {entrypoint} of {REQUIREMENT}.",
        "`kitaru-jev run` and `kitaru-jev worker` need nothing more. A stock worker needs Python 3.15, and this wheel "
        "installed beside it or in a directory that UV_FIND_LINKS names.",
        "To keep the key on the server:",
        Verbatim(f"  kitaru connection create typesafe --evaluator {name} --default"),
    ]
    data = {"name": name, "version": version, "created": is_new, "package": REQUIREMENT, "entrypoint": entrypoint}
    print_output(blocks, data, as_json)
