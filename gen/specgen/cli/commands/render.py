"""Write DIR/<name>/train.py for each spec, and manifest.json beside it.
A script that was changed by hand is never overwritten silently, and after
any failure everything is as it was.

examples:
  specgen render exp.yaml -o generated
  specgen render exp.yaml -o generated --merge   # keep hand edits, in edits.patch
  specgen render specs -o generated --check   # in CI: write nothing, fail on drift
  specgen render specs -o generated --prune   # also drop scripts of deleted specs
"""

import argparse

import specgen
from specgen.cli.commands import count, show_warnings
from specgen.cli.console import PATCHES, show, warn
from specgen.language.diagnostics import listing
from specgen.output.cores import usable_cores

REMEDIES = {
    "missing": "`specgen render` writes missing and stale files",
    "stale": "`specgen render` writes missing and stale files",
    "edited": "`--merge` keeps and records hand edits; `--force` overwrites them, with a backup",
    "conflicted": "resolve the conflict markers, and run `specgen render --merge`",
    "orphaned": "`--prune` removes orphaned files, unless they were changed by hand",
    "taken": "give one of two specs of the same name another `name`",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("specs", nargs="+", metavar="SPEC", help="a spec, or a folder of specs")
    add("-o", "--output", default="generated", metavar="DIR", help="default: generated")
    add("--check", action="store_true", help="write nothing; show the drift and fail")
    add("--merge", action="store_true", help="keep hand edits, and record them")
    add("--force", action="store_true", help="overwrite hand edits, keeping a backup")
    add("--prune", action="store_true", help="remove unedited scripts without a spec")
    add(
        "-j",
        "--jobs",
        type=count,
        default=usable_cores(),
        metavar="N",
        help="processes for many specs (default: all cores)",
    )
    parser.set_defaults(wrong_usage=parser.error)


def check(args: argparse.Namespace) -> int:
    drifts = specgen.check(args.specs, args.output, jobs=args.jobs)
    for drift in drifts:
        show(f"{drift.state.value} {drift.path}: {drift.reason}")
        if drift.found is not None and drift.fresh is not None:
            show(f"{drift.patch}\n", PATCHES)
    for remedy in dict.fromkeys(REMEDIES[drift.state.value] for drift in drifts):
        show(f"help: {remedy}")
    if not drifts:
        show(f"{args.output} is up to date")
    return 1 if drifts else 0


def run(args: argparse.Namespace) -> int:
    if args.check and (args.force or args.prune or args.merge):
        args.wrong_usage(
            "--check writes nothing, so it takes no --force, --prune or --merge"
        )
    if args.force and args.merge:
        args.wrong_usage("--force drops hand edits and --merge keeps them: give one")
    if args.check:
        return check(args)
    outcomes = specgen.render_into(
        args.specs,
        args.output,
        force=args.force,
        prune=args.prune,
        merge=args.merge,
        jobs=args.jobs,
    )
    show_warnings(args.specs, args.output)
    for outcome in outcomes:
        backup = f" (the old file is {outcome.backup})" if outcome.backup else ""
        reason = f": {outcome.reason}" if outcome.reason else ""
        show(f"{outcome.action} {outcome.path}{backup}{reason}")
    if names := [each.path.parent.name for each in outcomes if each.could_be_plain]:
        which = listing(names) if len(names) <= 3 else f"{len(names)} of these"
        show(f"note: `script: plain` would serve {which}, with a far shorter script")
    actions = {outcome.action for outcome in outcomes}
    if "kept" in actions:
        warn(f"help: {REMEDIES['orphaned']}")
    if "conflict" in actions:
        warn(f"help: {REMEDIES['conflicted']}")
    return int("conflict" in actions or ("kept" in actions and args.prune))
