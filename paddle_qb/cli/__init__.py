"""`paddle-qb`: arguments in, one call, text out.

A command is a module with a one-line docstring, `add_arguments(parser)` and `run(arguments)`.
It imports what it runs inside `run`, so that `--help` is quick and needs no Paddle.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from paddle_qb import __version__
from paddle_qb._lazy import how_to_get
from paddle_qb.cli._terminal import plain_output
from paddle_qb.log import printable

__all__ = ["main"]

_COMMANDS = ("train", "observe", "report", "place", "renumber", "doctor", "stragglers", "plan")
_USER_ERROR = 2
_INTERRUPTED = 130
_PIPE_CLOSED = 141


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    with plain_output():
        return _run(arguments)


def _run(arguments: argparse.Namespace) -> int:
    try:
        status = arguments.run(arguments) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Python's last flush must not fail as well.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except ModuleNotFoundError as error:
        cause = how_to_get(error)
        if cause is None:
            raise
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except ValueError as error:
        cause = str(error)
    print(f"paddle-qb {arguments.command}: {cause}", file=sys.stderr)
    return _USER_ERROR


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="paddle-qb", description="Keep mixture-of-experts training balanced.")
    parser.add_argument("--version", action="version", version=f"paddle-qb {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name in _COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser
