"""What every command does with errors and with its two streams."""

from __future__ import annotations

import atexit
import copy
import gc
import json
import logging
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tuner.errors import InputError, Interrupted, TunerError
from tuner.views.terminal.streams import drop_output, say, warn, write

if TYPE_CHECKING:
    from tuner.views.results import RunResults

logger = logging.getLogger(__name__)

OBJECTS_BETWEEN_COLLECTIONS = 1_000_000
_USUAL_THRESHOLDS = gc.get_threshold()
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder or URI")]
AsJson = Annotated[bool, typer.Option("--json", help="Print only JSON")]


def _print_version(is_given: bool) -> None:
    if is_given:
        from importlib import metadata

        say(f"tuner {metadata.version('tuner')}")
        raise typer.Exit


class _LogHandler(logging.Handler):
    """Writes the library's log to standard error, without secrets or escape codes."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            write(self.format(record), sys.stderr)


def _log_verbosely(is_given: bool) -> None:
    root = logging.getLogger("tuner")
    if is_given and not root.handlers:
        handler = _LogHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s"))
        root.addHandler(handler)
        root.setLevel(logging.DEBUG)


def _common_options() -> list[Any]:
    """Returns the options that every command takes. They act through their callbacks, so no command sees them."""
    declaration = typer.Typer(add_completion=False)

    @declaration.command()
    def options(
        verbose: bool = typer.Option(False, "--verbose", "-v", callback=_log_verbosely, help="Log each step"),
        version: bool = typer.Option(False, "--version", callback=_print_version, help="Print the version and exit"),
    ) -> None:
        pass

    parameters = typer.main.get_command(declaration).params
    for parameter in parameters:
        parameter.is_eager = True
        parameter.expose_value = False
    return list(parameters)


def command_line(description: str, **options: Any) -> typer.Typer:
    """Returns an application without rich's markup, so that help loads faster and errors are never boxed."""
    return typer.Typer(
        help=description,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
        **options,
    )


def _command_for(app: typer.Typer, arguments: list[str]) -> Any:
    """Returns the application as a command. If the arguments name a subcommand, the others are not built."""
    commands = app.registered_commands
    named = [info for info in commands if info.callback and [info.name or info.callback.__name__] == arguments[:1]]
    if len(commands) == 1 or not named:
        return typer.main.get_command(app)
    part = copy.copy(app)
    part.registered_commands = named
    return typer.main.get_group(part)


def run_app(app: typer.Typer, name: str) -> None:
    """Runs the application. `--verbose` and `--version` work both before and after the name of a subcommand."""
    command = _command_for(app, sys.argv[1:])
    options = _common_options()
    for target in [command, *getattr(command, "commands", {}).values()]:
        target.params += options
    command(prog_name=name)


def opened(location: str) -> RunResults:
    """Opens a run, and warns of what cannot be read."""
    from tuner.views.results import open_run

    run = open_run(location)
    for damage in run.damage:
        warn(damage)
    return run


def collect_garbage_seldom() -> None:
    """Speeds up a command that only reads. It makes many objects and hardly any garbage, so collecting is wasted."""
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # or Python collects once more on its way out


def collect_garbage_as_usual() -> None:
    """Undoes that for a command that runs the user's code, whose garbage may hold large tensors."""
    gc.set_threshold(*_USUAL_THRESHOLDS)
    atexit.unregister(gc.freeze)


def print_json(value: Any) -> None:
    """Prints strict JSON: indented for a terminal, and on one line for a program."""
    indent = 2 if sys.stdout.isatty() else None
    print(json.dumps(value, allow_nan=False, indent=indent), flush=True)


def _print_traceback(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    write("".join(traceback.format_exception(kind, error, trace)).rstrip(), sys.stderr)


@contextmanager
def exit_codes() -> Iterator[None]:
    """Turns the errors that users are meant to see into a message and an exit code. It decorates each command."""
    try:
        yield
    except TunerError as error:
        logger.debug("The error was raised here:", exc_info=True)
        if isinstance(error, InputError) and "\n" in str(error):
            write(f"error:\n{error}", sys.stderr)  # each fault starts a line, so that editors can jump to it
        else:
            write(f"error: {error}", sys.stderr)
        raise typer.Exit(error.exit_code) from None
    except Interrupted as error:
        raise typer.Exit(error.exit_code) from None
    except KeyboardInterrupt:
        raise typer.Exit(128 + signal.SIGINT) from None
    except BrokenPipeError:
        drop_output()
    except Exception:
        sys.excepthook = _print_traceback  # it is raised again, so that a debugger still gets it
        raise
