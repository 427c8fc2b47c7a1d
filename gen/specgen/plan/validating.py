"""What interrupts training, and when: evaluations and `val` phases."""

from dataclasses import dataclass, replace

from specgen.language.nodes import Node
from specgen.plan.code import Code
from specgen.plan.hooks import watcher
from specgen.plan.intervals import due, section_due, section_interval
from specgen.plan.switches import Switches


@dataclass(frozen=True)
class Validation:
    due: str
    evaluation_due: str
    evaluation: str
    best: str  # the metric and the rule of `best.pth`
    if_evaluated: str  # tells an evaluation from a `val` phase alone
    logged: str
    reported: str
    unit: str  # of a `val` phase, in words
    phase_parameters: str
    phase_arguments: str
    phase_contexts: list[str]


def evaluation_due(has: Switches, code: Code) -> str:
    every, start = section_interval("eval", has, code), has.spec["eval.start"]
    if has.spec["eval.dynamic_intervals"]:
        count = "progress.epoch" if every.unit == "epochs" else "progress.iteration"
        changes = code.value("eval.dynamic_intervals")
        every = replace(every, count=f"interval_at({count}, {every.count}, {changes})")
    if not start:
        return section_due(every)
    counted = Node(f"{str(start.value).split()[0]} {every.unit}", parts=start.parts)
    return due(every, code.interval("eval.start", "EVAL_START", counted).count)


def held_out_contexts(has: Switches, computes_loss: bool) -> list[str]:
    has_criterion = has.own_loss and computes_loss
    return ["evaluation_mode(model)"] + ["loss_in_eval(build_loss())"] * has_criterion


def best_watcher(has: Switches, code: Code) -> str:
    """The metric and the rule of `best.pth`."""
    if not has.best:
        return ""
    options = has.spec["eval"]
    return watcher("eval.save_best", "BEST", options, [options["save_best"]], has, code)


def plan_validation(has: Switches, code: Code) -> Validation:
    evaluates = evaluation_due(has, code) if has.evaluates else ""
    scored = f"{'run.parallel' if has.sharded else 'run.model'}, run.val_set"
    passes_optimizer = has.passes_optimizer and "loss" in has.kinds
    phase = {  # parameters, and their arguments
        "model: nn.Module, dataset: Any": scored,
        "units: range": "val_units(run.progress)",
        "optimizer: Any": "run.optimizer" * has.passes_optimizer,
        'hooks: "Hooks"': "run.hooks" * has.user_hooks,
    }
    return Validation(
        due=" or ".join(
            filter(None, [evaluates, "val_units(progress)" * has.val_phases])
        ),
        evaluation_due=evaluates,
        evaluation=f"evaluate({scored}{', run.optimizer' * passes_optimizer})",
        best=best_watcher(has, code),
        if_evaluated="metrics and " * has.val_phases,
        logged=" | ".join(["losses"] * has.val_phases + ["metrics"] * has.evaluates),
        reported="reported" if has.missing_metrics else "metrics",
        unit="a pass over it" if has.by_epoch else "one batch per rank",
        phase_parameters=", ".join(name for name in phase if phase[name]),
        phase_arguments=", ".join(filter(None, phase.values())),
        phase_contexts=held_out_contexts(has, True)
        + ["val_stages(hooks, loader)"] * has.user_hooks,
    )
