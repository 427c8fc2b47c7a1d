"""What a script compares with its checkpoint."""

from dataclasses import dataclass

from specgen.basis.identity import deciding_flags
from specgen.basis.literals import literal, only_if
from specgen.basis.switches import Switches

SCORING_KEYS = ("data.val", "data.val_collate", "eval.type", "eval.predict")


@dataclass(frozen=True)
class Identity:
    flags: list[str]  # those that make the experiment
    modules: str
    loss_keys: str  # a further argument of `LossState`
    scoring_has_flags: bool  # whether a var has a say in a validation score
    old_files: str  # patterns for what a plain script's --fresh moves aside


def old_files(has: Switches) -> list[str]:
    patterns = ["*.pth", "*.log*", "metrics.json", "test"]
    if has.draws or has.visuals:
        patterns.append("*visuals")
    if has.trackers:
        patterns += ["tensorboard", "*_run_id"]
    return patterns


def plan_identity(has: Switches) -> Identity:
    spec = has.spec
    folders = [".", *(folder.value for folder in spec["python_path"])]
    loss_keys = [f"vars.{name}" for name in sorted(spec["loss"].variables())]
    return Identity(
        flags=["seed", *deciding_flags(has)],
        modules=f"Modules({literal(folders if spec['resume.watch_code'].value else [])})",
        loss_keys=only_if(loss_keys, f", {literal(loss_keys)}"),
        scoring_has_flags=any(spec[key].variables() for key in SCORING_KEYS),
        old_files=literal(old_files(has)),
    )
