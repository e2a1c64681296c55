"""Parse the command line, run a subcommand, and turn its failures into one line."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import jaxem
from jaxem.cli import cache, fit, optima, predict

# A subcommand is a module with a docstring, `add_arguments(parser)` and `run(args)`.
SUBCOMMANDS = {"fit": fit, "predict": predict, "optima": optima}

BAD_INPUT, BAD_USAGE = 1, 2
# What a shell reports for a process that SIGINT or SIGPIPE ended.
INTERRUPTED, PIPE_CLOSED = 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(BAD_USAGE, f"jaxem: error: {message}; see `{self.prog} --help`.\n")


def build_parser() -> argparse.ArgumentParser:
    """The parser of every subcommand."""
    parser = _Parser(
        prog="jaxem",
        description=jaxem.__doc__,
        epilog="Start with `jaxem fit FILE -k 3`; `jaxem fit --help` lists its options.",
    )
    parser.add_argument("--version", action="version", version=f"jaxem {jaxem.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in SUBCOMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            # An abbreviation that works today would break when an option is added.
            allow_abbrev=False,
        )
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    return parser


def _fail(message: object, status: int = BAD_INPUT) -> int:
    print("jaxem: error:", *str(message).splitlines(), file=sys.stderr)
    return status


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    try:
        args = build_parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A column name that the terminal cannot show must not cost the result.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes again as it exits, and would complain a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except KeyboardInterrupt:
        return _fail("interrupted.", INTERRUPTED)
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}." if error.filename else error)
    except MemoryError as error:
        return _fail(f"out of memory. {error}")
    except ValueError as error:
        return _fail(error)
    finally:
        cache.release()
    return 0
