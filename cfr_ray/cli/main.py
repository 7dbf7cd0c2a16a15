"""The entry point: one place for output, errors and exit statuses."""

import argparse
import gc
import io
import json
import logging
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NoReturn

import typer

from cfr_ray.cli import display, inbox_display  # noqa: F401  The second adds to `display.show`.
from cfr_ray.cli.commands import app
from cfr_ray.errors import CfrError, InputError
from cfr_ray.registry.full_disk import full_disk
from cfr_ray.registry.home import Home
from cfr_ray.results import Check, Released, Result, Upgraded
from cfr_ray.runtime.process import collect_garbage_rarely, redirected
from cfr_ray.runtime.progress import printable
from cfr_ray.workflows.label.result import Labelled

_HELD_BACK = 3
"""The exit status of a failed review, and of an upgrade that left domains out."""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    collect_garbage_rarely()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    status = run(sys.argv[1:] if arguments is None else arguments)
    gc.freeze()  # Python would spend seconds on the libraries' objects before it exits.
    sys.exit(status)


def run(arguments: Sequence[str]) -> int:
    """Run a command, and return its exit status."""
    flags = arguments[: arguments.index("--")] if "--" in arguments else arguments
    as_json, verbose = "--json" in flags, "--verbose" in flags
    logging.getLogger("cfr_ray").setLevel(logging.DEBUG if verbose else logging.WARNING)
    try:
        with (
            warnings.catch_warnings(action="default" if verbose else "ignore"),
            redirected(1, 2) if as_json else nullcontext(),
        ):
            result = app(list(arguments) or ["--help"], prog_name="cfr", standalone_mode=False)
    except Exception as error:
        if verbose:
            traceback.print_exc()
        return _fail(_disk_full(error, flags) or _explained(error), as_json)
    if not isinstance(result, Result):
        if result == 130:  # How typer reports Ctrl-C.
            return _fail(CfrError("Interrupted."), as_json)
        return result or 0
    if as_json:
        print(result.model_dump_json(ensure_ascii=True))
    else:
        display.show(result)
    return _exit_status(result)


def _exit_status(result: Result) -> int:
    if isinstance(result, Check) and result.problems:
        return InputError.exit_status
    if isinstance(result, Labelled) and result.left:
        return CfrError.exit_status
    if isinstance(result, Upgraded) and result.left_out:
        return _HELD_BACK
    return _HELD_BACK if isinstance(result, Released) and result.failed_review else 0


def _disk_full(error: Exception, arguments: Sequence[str]) -> CfrError | None:
    """Any library may fail on a full disk, and the advice needs the command's home and agent."""
    if isinstance(error, InputError | typer.TyperException):
        return None
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--home", nargs="?")
    parser.add_argument("--agent", nargs="?")
    given = parser.parse_known_args(arguments)[0]
    try:
        return full_disk(error, Home.find(given.home), given.agent or "default")
    except (CfrError, OSError):
        return None


def _explained(error: Exception) -> CfrError:
    if isinstance(error, CfrError):
        return error
    if isinstance(error, typer.TyperException) and getattr(error, "exit_code", 1) == 2:
        return InputError(f"{error.format_message().rstrip('.')}. See --help.")
    if isinstance(error, OSError):
        return CfrError(str(error))
    return CfrError(f"{type(error).__name__}: {error}\nRun with --verbose for the details.")


def _fail(error: CfrError, as_json: bool) -> int:
    if as_json:
        print(json.dumps({"error": {"code": error.code, "message": str(error)}}))
    print(f"Error: {printable(str(error))}", file=sys.stderr)
    return error.exit_status
