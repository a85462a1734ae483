"""`kitaru-jev demo`."""

import os
import shlex
import shutil
import sys
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from kitaru_jev.cli.options import JsonFlag
from kitaru_jev.cli.output import print_output, print_warning
from kitaru_jev.render.views.blocks import Block, Heading, Verbatim
from kitaru_jev.text import format_count, format_decimal
lazy from kitaru_jev.params.model import Params
lazy from kitaru_jev.render.terminal.output import print_blocks
lazy from kitaru_jev.render.terminal.transcript import print_entries
lazy from kitaru_jev.render.views.run import build_outcome_table
lazy from kitaru_jev.render.views.transcript import build_entries, build_full_state
lazy from kitaru_jev.runs.worker.resident import has_api_key
lazy from kitaru_jev.storage.files.results import Row
lazy from kitaru_jev.testing import StandIn, ThrowawayKitaru
lazy from kitaru_jev.testing.demo import judge_returns_desk
lazy from kitaru_jev.testing.returns_desk import PARAMS, answer_by_rules, build_sessions

_STAND_IN_NOTICE = "These are not jev's verdicts: a stand-in answered by simple rules. Set TYPESAFE_API_KEY to ask jev."
_EXAMPLE_PATHS = "examples/questions.json", "examples/sessions.jsonl"


def run_command(*, keep: bool = False, as_json: JsonFlag = False) -> int:
    """Judge ten returns-desk sessions on a temporary Kitaru server, through a real worker.

    With TYPESAFE_API_KEY it asks jev. Without, a stand-in answers by simple rules.

    Args:
        keep: Keep the server running until Ctrl-C, to try the `kitaru` commands and the dashboard.
    """
    uses_jev = has_api_key()
    with ExitStack() as stack:
        jev_env = {name: value for name, value in os.environ.items() if name.startswith("TYPESAFE_")}
        if not uses_jev:
            jev_env = stack.enter_context(StandIn(answer_by_rules)).env
        print_warning("Starting PostgreSQL, a Kitaru server and a worker...")
        kitaru = stack.enter_context(ThrowawayKitaru())
        rows, errors = judge_returns_desk(kitaru, jev_env)
        data = {
            "stand_in": not uses_jev,
            "rows": [{"session": name} | _serialize_row(row) for name, row in rows],
            "errors": errors,
            "url": kitaru.url if keep else None,
        }
        print_output([*_build_summary(rows), *errors, *([] if uses_jev else [_STAND_IN_NOTICE])], data, as_json)
        if not as_json:
            _print_first_failure(rows)
        if keep:
            print_blocks(_build_server_steps(kitaru.url, kitaru.env | ({} if uses_jev else jev_env)), stderr=True)
            while kitaru.server.poll() is None:
                time.sleep(0.5)
        elif not as_json:
            print_blocks(_build_next_steps())
    return int(bool(errors))


def _serialize_row(row: Row) -> dict[str, object]:
    params = row.rubric.dump_params() if row.rubric else None
    return row.model_dump(exclude={"details", "rubric", "session"}) | {"evaluator_params": params}


def _build_summary(rows: list[tuple[str, Row]]) -> list[Block]:
    names = [name for name, question in PARAMS["questions"].items() if "pass_when" in question]
    counts = Counter((row.name, row.get_status(has_verdicts=True)) for _, row in rows if row.name in names)
    heading = Heading(f"Judged {format_count(len(dict(rows)), 'session')} of a shop's returns agent")
    return [heading, build_outcome_table(names, counts)] if rows else [heading]


def _print_first_failure(rows: list[tuple[str, Row]]) -> None:
    if not (failures := [(name, row) for name, row in rows if row.passed is False]):
        return
    name, row = failures[0]
    session = next(view for view in build_sessions() if view.session.name == name)
    answer = f"{PARAMS['questions'][row.name]['instructions']} p(yes)={format_decimal(row.score or 0)}"
    print_blocks(["", Heading(f"{name} failed {row.name}"), answer, ""])
    state = build_full_state(session, Params.parse(PARAMS))
    print_entries(build_entries(state, {row.name: row.details.locations}))


def _format_command(command: str) -> Verbatim:
    """Prefix `command` so that it runs in the user's shell, whose PATH may lack this environment."""
    if "UV_RUN_RECURSION_DEPTH" in os.environ:
        return Verbatim(f"  uv run {command}")
    directory = Path(sys.executable).parent
    if shutil.which("kitaru-jev") == str(directory / "kitaru-jev"):
        return Verbatim(f"  {command}")
    directory = directory.relative_to(Path.cwd()) if directory.is_relative_to(Path.cwd()) else directory
    return Verbatim(f"  {shlex.quote(str(directory))}/{command}")


def _build_next_steps() -> list[Block]:
    blocks: list[Block] = [
        "",
        Heading("Next"),
        "Keep the server running, to read every failure and open Kitaru's dashboard:",
        _format_command("kitaru-jev demo --keep"),
    ]
    if all(Path(path).exists() for path in _EXAMPLE_PATHS):
        command = _format_command("kitaru-jev check {} \\\n    --sessions {}".format(*_EXAMPLE_PATHS))
        blocks += ["See what jev would be sent, which needs no key:", command]
    return blocks


def _build_server_steps(url: str, env: Mapping[str, str]) -> list[Block]:
    return [
        "",
        Heading("Next"),
        f"Kitaru and its dashboard are at {url} until Ctrl-C. In another terminal:",
        *(Verbatim(f"  export {name}={shlex.quote(value)}") for name, value in env.items()),
        *map(_format_command, ("kitaru-jev report --all", "kitaru-jev show --all", "kitaru evaluation list")),
        "No worker is running. `kitaru-jev run` includes one, and `kitaru-jev worker` starts one.",
    ]
