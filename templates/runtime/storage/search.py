"""Finding the newest checkpoint that is whole."""

import re
import sys
from pathlib import Path

from runtime.core.names import State, log
from runtime.slots import args, has
from runtime.storage.checkpoints import read_checkpoint
from runtime.storage.sharded_checkpoints import peek_sharded


def numbered(unit: str) -> list[Path]:
    """The checkpoints that are named after epochs or iterations, the newest first."""
    pattern = re.compile(rf"{unit}_\d+\.(pth|dcp)")
    paths = [path for path in args.work_dir.iterdir() if pattern.fullmatch(path.name)]
    return sorted(paths, key=lambda path: -int(path.stem.split("_")[1]))


def real_files(*stems: str) -> list[Path]:
    """Those of these checkpoints that are files, and not links."""
    paths = [args.work_dir / f"{stem}.pth" for stem in stems]
    return [path for path in paths if path.is_file() and not path.is_symlink()]


def peek(path: Path) -> State:
    """A checkpoint whose tensors stay on the disk."""
    return peek_sharded(path) if has.sharded else read_checkpoint(path, mmap=True)


def newest_whole() -> Path | None:
    if not has.sharded:
        if shards := next(args.work_dir.glob("*.dcp"), None):
            sys.exit(f"{shards} needs `dist: fsdp`. Give another --work-dir.")
    series = [numbered("epoch"), numbered("iter"), real_files("latest")]
    iterations = {}
    for paths in series:
        for path in paths:
            try:
                iterations[path] = peek(path).get("meta", {}).get("iter", 0)
                break
            except SystemExit as error:
                log.warning(f"{error}\nLooking for an earlier checkpoint.")
    if any(series) and not iterations:
        sys.exit(f"No checkpoint in {args.work_dir} can be read.")
    return max(iterations, key=iterations.__getitem__, default=None)


def refuse_used_folder() -> None:
    if any(path.suffix in (".pth", ".dcp") for path in args.work_dir.iterdir()):
        sys.exit(
            f"{args.work_dir} holds checkpoints, and the spec says `resume: never`. "
            "Give another --work-dir, or --resume-from one of them."
        )
