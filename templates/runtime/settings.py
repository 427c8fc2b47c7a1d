"""Whether this script may go on from a checkpoint."""

from pathlib import Path

from runtime.aliases import State
from runtime.errors import Refusal, log

CHECKPOINT_FORMAT = 1


def check_resumable(path: Path, checkpoint: State, new: State, accept: bool) -> None:
    """Refuse another format, and other settings than the `new` ones unless accepted."""
    if checkpoint.get("run", {}).get("format") != CHECKPOINT_FORMAT:
        raise Refusal(
            f"{path} holds no run that this script can resume. Use --load-from for "
            "its weights, or `resume: {from: ..., format: mmcv}` if mmcv wrote it."
        )
    old = checkpoint["run"].get("settings", new)
    keys = [key for key in sorted(old | new) if old.get(key) != new.get(key)]
    changes = "".join(f"\n  {key}: {old.get(key)} -> {new.get(key)}" for key in keys)
    if changes and not accept:
        raise Refusal(
            f"These settings differ from the checkpoint's:{changes}\nGive another "
            f"--work-dir, or --resume-from {path} to go on with the new values."
        )
    if changes:
        log.warning(f"Going on with new settings:{changes}")
