"""What a script compares with its checkpoint."""

from dataclasses import dataclass

from specgen.basis.identity import credentials, harmless_variables
from specgen.basis.literals import literal, only_if
from specgen.basis.switches import Switches

SCORING_KEYS = (
    "data.val",
    "data.val_sets",
    "data.val_collate",
    "eval.type",
    "eval.predict",
)


@dataclass(frozen=True)
class Identity:
    harmless_flags: list[str]  # All others make the experiment.
    unadopted_flags: list[str]  # those that a test does not take from its checkpoint
    modules: str
    loss_keys: str  # a further argument of `LossState`
    scoring_has_flags: bool  # whether a var has a say in a validation score
    old_files: str  # a pattern for what a plain script's --fresh moves aside


def old_files(has: Switches) -> str:
    patterns = [
        r"(latest|best|(epoch|iter)_\d+)\.pth",
        r"(train\.log|metrics|status)\.json",
    ]
    if has.draws or has.visuals or has.user_hooks:
        patterns.append("(eval_)?visuals")
    if has.further_sets:
        patterns.append("val_sets")
    if has.trackers:
        patterns += ["tensorboard", r"\w+_run_id"]
    return f'r"{"|".join(patterns)}"'


def plan_identity(has: Switches) -> Identity:
    spec = has.spec
    folders = [".", *(folder.value for folder in spec["python_path"])]
    loss_keys = [f"vars.{name}" for name in sorted(spec["loss"].variables())]
    needs_start = (
        has.trains
        and has.defines_initial_weights
        and not spec["load_from"].environment()
    )
    harmless = ["work_dir", "device", "resume_from", "fresh", "smoke", "test"]
    if not has.plain:
        harmless += ["no_validate", "export"] if has.exports else ["no_validate"]
    if has.overfits:
        harmless.append("overfit")
    harmless += sorted({*harmless_variables(has), *credentials(spec)})
    scoring_keys = [*SCORING_KEYS, "data.train"] if has.holds_out else SCORING_KEYS
    return Identity(
        harmless_flags=harmless,
        unadopted_flags=harmless if needs_start else [*harmless, "load_from"],
        modules=f"Modules({literal(folders if spec['resume.watch_code'].value else [])})",
        loss_keys=only_if(loss_keys, f", {literal(loss_keys)}"),
        scoring_has_flags=any(spec[key].variables() for key in scoring_keys),
        old_files=old_files(has),
    )
