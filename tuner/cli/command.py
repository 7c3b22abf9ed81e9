"""What every command has in common: its options, and what it does with errors."""

from __future__ import annotations

import logging
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Any

import click
from click.exceptions import Exit

from tuner.errors import InputError, Interrupted, TunerError
from tuner.views.terminal.streams import drop_output, say, write

logger = logging.getLogger(__name__)

PATH = click.Path(readable=False, path_type=Path)  # unchecked, since whatever opens it has a better message
run_argument = click.argument("location", metavar="RUN")
overrides_argument = click.argument("overrides", metavar="[KEY=VALUE]...", nargs=-1)
json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON")


class WholeNumber(click.IntRange):
    """An integer between two bounds, under a name that reads well in an error."""

    name = "whole number"


class _LogHandler(logging.Handler):
    """Writes the library's log to standard error, without secrets or escape codes."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            write(self.format(record), sys.stderr)


def _log_verbosely(context: click.Context, option: click.Parameter, is_given: bool) -> None:
    root = logging.getLogger("tuner")
    if is_given and not root.handlers:
        handler = _LogHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s"))
        root.addHandler(handler)
        root.setLevel(logging.DEBUG)


def _print_version(context: click.Context, option: click.Parameter, is_given: bool) -> None:
    if is_given:
        from importlib import metadata

        say(f"tuner {metadata.version('tuner')}")
        context.exit()


def _print_traceback(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    write("".join(traceback.format_exception(kind, error, trace)).rstrip(), sys.stderr)


@contextmanager
def _exit_codes() -> Iterator[None]:
    """Turns the errors that users are meant to see into a message and an exit code."""
    try:
        yield
    except TunerError as error:
        logger.debug("The error was raised here:", exc_info=True)
        if isinstance(error, InputError) and "\n" in str(error):
            write(f"error:\n{error}", sys.stderr)  # each fault starts a line, so that editors can jump to it
        else:
            write(f"error: {error}", sys.stderr)
        raise Exit(error.exit_code) from None
    except Interrupted as error:
        raise Exit(error.exit_code) from None
    except KeyboardInterrupt:
        raise Exit(128 + signal.SIGINT) from None
    except BrokenPipeError:
        drop_output()
    except EOFError:  # as from loading an empty file. Click would take it for Ctrl-D, and say only "Aborted!"
        write(traceback.format_exc().rstrip(), sys.stderr)
        raise Exit(1) from None
    except Exception:
        sys.excepthook = _print_traceback  # it is raised again, so that a debugger still gets it
        raise


class Command(click.Command):
    """A command that takes `-h`, `--verbose` and `--version`, and ends with the exit code of its error."""

    def __init__(self, name: str | None = None, **settings: Any) -> None:
        super().__init__(name, context_settings={"help_option_names": ["-h", "--help"]}, **settings)
        flag: dict[str, Any] = {"is_flag": True, "is_eager": True, "expose_value": False}
        self.params += [
            click.Option(["--verbose", "-v"], callback=_log_verbosely, help="Log each step", **flag),
            click.Option(["--version"], callback=_print_version, help="Print the version and exit", **flag),
        ]

    def invoke(self, context: click.Context) -> Any:
        with _exit_codes():
            return super().invoke(context)


class Group(Command, click.Group):
    """Subcommands, which take the common options both before and after their name."""

    command_class = Command

    def list_commands(self, context: click.Context) -> list[str]:
        """Keeps them in the order in which a user needs them."""
        return list(self.commands)
