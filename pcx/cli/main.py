"""The `pcx` command."""

import atexit
import gc
import io
import os
import sys
import warnings
from typing import Annotated

import typer

from pcx import __version__
from pcx.cli import evaluate, fit, inspect, report, revise, train
from pcx.errors import PCXError

_INTERRUPTED = 130

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    fit.demo,
    fit.fit,
    fit.update,
    fit.predict,
    inspect.factors,
    inspect.explain,
    revise.audit,
    revise.revise,
    report.report,
    inspect.explore,
    inspect.mark,
    fit.layers,
    train.train,
    evaluate.ood,
    evaluate.evaluate,
):
    app.command()(command)


@app.callback(invoke_without_command=True)
def about(
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    """Learn what a PyTorch model relies on, and whether one prediction can be trusted."""
    if version:
        print(f"pcx {__version__}")
        raise typer.Exit


def _with_ray_address(words: list[str]) -> list[str]:
    """Give a bare `--ray` the value "local", since typer has no options with an optional value."""
    following = [*words[1:], "-"]
    return [
        "--ray=local" if word == "--ray" and after.startswith("-") else word
        for word, after in zip(words, following, strict=False)
    ]


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # it would report each of its objects as a leak
        gc.freeze()


def main() -> None:
    """Run the command line, and end with a short message if it fails."""
    # Full collections, while torch is imported and at exit, would take a third of a short command.
    gc.set_threshold(*gc.get_threshold()[:2], 1_000)
    atexit.register(_skip_last_collection)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name must not fail on a narrow encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        app(_with_ray_address(sys.argv[1:]), prog_name="pcx")
    except SystemExit as ending:
        if ending.code == _INTERRUPTED:
            print(
                "\nInterrupted. fit, update and train resume if you run them again.",
                file=sys.stderr,
            )
        raise
    except Exception as error:
        if os.environ.get("PCX_DEBUG"):
            raise
        if isinstance(error, PCXError | OSError):
            sys.exit(f"Error: {error}")
        sys.exit(f"Error: {type(error).__name__}: {error}\nSet PCX_DEBUG=1 to see where it arose.")
