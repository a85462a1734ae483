"""Register the commands, and map their exceptions to a message and an exit status."""

import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from cyclopts import App, CycloptsError, Parameter

from kitaru_jev import __version__
from kitaru_jev.api.messages import warning_handler
from kitaru_jev.cli.output import print_warning
from kitaru_jev.errors import InputError, JevError, RewordedError, ServerError
from kitaru_jev.render.terminal.output import print_blocks, set_unbreakable_arguments
from kitaru_jev.render.views.blocks import Verbatim

app = App(
    name="kitaru-jev",
    help="Judge recorded agent sessions with TypeSafe's jev, and measure whether to trust the verdicts.",
    version=__version__,
    help_format="plaintext",
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)
# Each command is the function `run_command` of the module with its name. `--help` lists them in this order.
_COMMAND_NAMES = "demo init register check run worker export label report show calibrate compare"
for _index, _name in enumerate(_COMMAND_NAMES.split()):
    app.command(f"kitaru_jev.cli.commands.{_name}:run_command", name=_name, sort_key=_index)


def dispatch_command(argv: Sequence[str] | None) -> int:
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            with suppress(io.UnsupportedOperation):  # raised for an input that has already been read
                stream.reconfigure(errors="backslashreplace")  # escapes what the console's encoding lacks
    arguments = sys.argv[1:] if argv is None else argv
    set_unbreakable_arguments(arguments)
    if not arguments or arguments[0] not in _COMMAND_NAMES.split():
        app.resolved_commands()  # `--help` describes only the commands whose modules are imported
    try:
        with warning_handler.set(print_warning):
            return int(app(argv, exit_on_error=False, print_error=False) or 0)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        _discard_stdout()
        return 141
    except RewordedError as error:
        print_blocks([f"Error: {error.message}", Verbatim(f"  {error.command}")], stderr=True)
        return 2
    except (CycloptsError, InputError) as error:
        return _print_error(str(error), 2)
    except OSError as error:
        try:
            sys.stdout.flush()
        except OSError:
            _discard_stdout()
        return _print_error(f"{error.filename}: {error.strerror}." if error.filename else str(error), 2)
    except (JevError, ServerError) as error:
        return _print_error(str(error), 1)


def _discard_stdout() -> None:
    """Redirect standard output to the null device, so that Python's final flush does not raise again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _print_error(message: str, status: int) -> int:
    print_warning(f"Error: {message}")
    return status
