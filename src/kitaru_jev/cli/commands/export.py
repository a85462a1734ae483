"""`kitaru-jev export`."""

import sys
from pathlib import Path

from kitaru_jev.api.messages import track_progress
from kitaru_jev.api.selection import check_output_path
from kitaru_jev.cli.options import JsonFlag, SessionId, SessionOptions, create_session_source
from kitaru_jev.cli.output import print_output
from kitaru_jev.errors import InputError
from kitaru_jev.text import format_count
lazy from kitaru_jev.runs.export import build_export_line
lazy from kitaru_jev.storage.files.atomic import replace_atomically
lazy from kitaru_jev.storage.files.params import load_rubric
lazy from kitaru_jev.storage.sessions.readers import UnreadableSession


def run_command(
    *ids: SessionId,
    out: Path,
    options: SessionOptions = SessionOptions(),
    raw: bool = False,
    params: Path | None = None,
    as_json: JsonFlag = False,
) -> int:
    """Save sessions as a file for --sessions, with credentials masked.

    Args:
        out: The file to write.
        raw: Do not mask credentials.
        params: A params file whose `redact` presets and patterns are masked too.
    """
    source = create_session_source(options, ids)
    check_output_path(out, params, *source.paths)
    redact: bool | list[str] = not raw
    if params and not raw:
        redact = load_rubric(params).params.redact or True  # only --raw turns masking off
    session_count, credential_count, personal_count, errors = 0, 0, 0, []
    with (
        source.open() as (sessions, total),
        replace_atomically(out) as file,
        track_progress(total, sys.stderr.isatty()) as advance,
    ):
        for session in sessions:
            advance()
            if isinstance(session, UnreadableSession):
                errors.append(f"{session.source}: {session.reason}")
                continue
            try:
                line = build_export_line(session, redact)
            except InputError as error:
                errors.append(f"{session.session.id}: {error}")
                continue
            file.write(line.value)
            session_count += 1
            credential_count += len(line.credentials)
            personal_count += len(line.personal_data)
        if not session_count:
            raise InputError("\n".join([f"No session could be read, so {out} was not written.", *errors[:3]]))
    personal = f" and {format_count(personal_count, 'piece')} of personal data" if personal_count else ""
    masking = "credentials left in" if raw else f"{format_count(credential_count, 'credential')}{personal} masked"
    data = {"sessions": session_count, "masked": credential_count, "personal_data": personal_count, "errors": errors}
    print_output([f"Saved {format_count(session_count, 'session')} to {out}, with {masking}.", *errors], data, as_json)
    return int(bool(errors))
