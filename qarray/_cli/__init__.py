"""The `qarray` command. A subcommand is a module with `configure(parser)` and `run(options)`."""

from __future__ import annotations

import argparse
import io
import os
import shlex
import sys
import warnings
from collections.abc import Sequence

from .. import __version__
from .._text import SPELLING, printable
from . import compare, convert, doctor, evaluate, formats, inspect

COMMANDS = {
    "compare": compare,
    "convert": convert,
    "doctor": doctor,
    "evaluate": evaluate,
    "formats": formats,
    "inspect": inspect,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="qarray", description="NumPy for quantized tensors.")
    parser.add_argument("--version", action="version", version=f"qarray {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    return parser


def _say(kind: str, message: object) -> None:
    if isinstance(message, OSError) and message.filename and message.strerror:
        message = f"{message.filename}: {message.strerror}"
    print(f"qarray: {kind}: {printable(str(message))}", file=sys.stderr)


def _as_flag(name: str, value: object) -> str:
    flag = "--" + name.replace("_", "-")
    return flag if value is None or value is True else f"{flag} {shlex.quote(str(value))}"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A mistake of the user's gets one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console's encoding may lack a name's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    options = _parser().parse_args(arguments)
    spelling = SPELLING.set(_as_flag)
    try:
        with warnings.catch_warnings():
            for category in UserWarning, RuntimeWarning:
                warnings.simplefilter("default", category)
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            status = COMMANDS[options.command].run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`; without this, Python complains again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (ValueError, OSError, ImportError, MemoryError) as error:
        _say("error", error if str(error) else "out of memory")
        return 1
    finally:
        SPELLING.reset(spelling)
    return status
