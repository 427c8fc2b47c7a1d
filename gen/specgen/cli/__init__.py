"""The `specgen` command."""

import argparse
import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from specgen.cli.console import warn

# Each module has `add_arguments(parser)` and `run(args)`, and its docstring is its help.
COMMANDS = {
    "render": ("render", "write DIR/<name>/train.py for each spec"),
    "validate": ("validate", "report every mistake in some specs"),
    "explain": ("explain", "show a spec's values, global batch and schedules"),
    "diff": ("diff", "compare two experiments: settings, then code"),
    "sweep": ("sweep", "run every unfinished run of some specs' sweeps"),
    "results": ("results", "make a table of runs, with mean and spread over seeds"),
    "init": ("init", "write a small project that trains as it is"),
    "import": ("import_configs", "turn mmcv or mmengine configs into specs"),
    "plot": ("plot", "draw the losses, learning rate and metrics of runs"),
    "schema": ("schema", "print the JSON Schema, for editors"),
}
EXAMPLES = """\
examples:
  specgen init classification demo
  specgen render exp.yaml -o generated
  specgen render specs -o generated --check
  specgen diff main:exp.yaml exp.yaml
  specgen sweep exp.yaml
  specgen results work_dirs/exp

`specgen COMMAND --help` says more.
exit status: 0 done; 1 a bad spec, a refusal, drift or a failed run; 2 a wrong command line"""


class ShowVersion(argparse.Action):
    """Looks the version up only when asked, since that is slow."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from specgen.output.manifest import version

        print(f"specgen {version()}")
        parser.exit()


def make_parser() -> argparse.ArgumentParser:
    layout: dict[str, Any] = {
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,
    }
    parser = argparse.ArgumentParser(
        "specgen",
        description="Render a YAML spec into a standalone PyTorch training script.",
        epilog=EXAMPLES,
        **layout,
    )
    parser.add_argument(
        "--version", action=ShowVersion, nargs=0, help="show the version"
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (home, summary) in COMMANDS.items():
        module = import_module(f"specgen.cli.commands.{home}")
        description, _, examples = (module.__doc__ or "").partition("\n\nexamples:")
        command = commands.add_parser(
            name,
            help=summary,
            description=description,
            epilog=examples and f"examples:{examples}",
            **layout,
        )
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser


def use_utf8() -> None:
    """Names go from files into scripts and back, and no locale may change them."""
    if sys.getfilesystemencoding() != "utf-8":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        use_utf8()
        gc.set_threshold(100_000)  # black makes many objects, and few of them cycles.
    args = make_parser().parse_args(argv)
    from specgen.language.diagnostics import SpecError

    try:
        return int(args.run(args))
    except SpecError as error:
        warn(str(error))
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`; Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
