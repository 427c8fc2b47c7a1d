"""What interrupts training, and when: evaluations and `val` phases."""

from dataclasses import dataclass, replace

from specgen.basis.code import Code
from specgen.basis.intervals import due, section_due, section_interval
from specgen.basis.literals import call, literal, only_if
from specgen.basis.switches import Switches
from specgen.features.holdout import HOLDOUT_KEYS
from specgen.features.hooks import watcher
from specgen.language.nodes import Node


@dataclass(frozen=True)
class Validation:
    due: str
    evaluation_due: str
    evaluation: str
    scoring: str  # the same, as a function of a further set
    best: str  # the metric and the rule of `best.pth`
    data_keys: str  # a further argument of `BestScore`
    logged: str
    unit: str  # of a `val` phase, in words
    phase_parameters: str
    phase_arguments: str
    phase_contexts: list[str]


def evaluation_due(has: Switches, code: Code) -> str:
    every = section_interval("eval", has, code)
    start = has.spec["eval.start"]
    if has.spec["eval.dynamic_intervals"]:
        count = "progress.epoch" if every.unit == "epochs" else "progress.iteration"
        changes = code.value("eval.dynamic_intervals")
        every = replace(every, count=f"interval_at({count}, {every.count}, {changes})")
    if not start:
        return section_due(every)
    counted = Node(f"{str(start.value).split()[0]} {every.unit}", parts=start.parts)
    return due(every, code.interval("eval.start", "EVAL_START", counted).count)


def held_out_contexts(has: Switches, computes_loss: bool) -> list[str]:
    contexts = ["evaluation_mode(model)"]
    if has.own_loss and computes_loss:
        contexts.append("loss_in_eval(build_loss())")
    return contexts


def best_watcher(has: Switches, code: Code) -> str:
    """The metric and the rule of `best.pth`."""
    if not has.best:
        return ""
    options = has.spec["eval"]
    return watcher("eval.save_best", "BEST", options, [options["save_best"]], has, code)


def validation_data_keys(has: Switches) -> list[str]:
    """What decides the validation data, beside `data.val` itself."""
    keys = [*HOLDOUT_KEYS] if has.holds_out else []
    if has.further_sets:
        keys.append("data.val_sets")
    names = set().union(*(has.spec[key].variables() for key in ["data.val", *keys]))
    for name in has.spec["data.val_sets"].value or ():
        keys.append(f"samples in data.val_sets.{name}")
    return keys + [f"vars.{name}" for name in sorted(names)]


def plan_validation(has: Switches, code: Code) -> Validation:
    evaluates = evaluation_due(has, code) if has.evaluates else ""
    units = f"val_units({code.value('workflow')}, progress)" if has.val_phases else ""
    scored = "parallel" if has.sharded else "model"
    optimizer = "optimizers" if has.several_optimizers else "optimizer"
    passes_optimizer = has.passes_optimizer and "loss" in has.kinds
    phase = {  # parameters, and their arguments
        "model: nn.Module": scored,
        "loader: Any": "val_loader",
        "units: range": units,
        "optimizer: Any": only_if(has.passes_optimizer, optimizer),
        'hooks: "Hooks"': only_if(has.user_hooks, "hooks"),
    }
    logged = [only_if(has.val_phases, "losses"), only_if(has.evaluates, "metrics")]
    contexts = held_out_contexts(has, True)
    if has.user_hooks:
        contexts.append("val_stages(hooks, loader)")
    data_keys = validation_data_keys(has)
    passed = only_if(passes_optimizer, f"optimizer={optimizer}")
    folder = only_if(has.further_sets, "output_dir=args.work_dir")
    return Validation(
        due=" or ".join(filter(None, [evaluates, units])),
        evaluation_due=evaluates,
        evaluation=call("evaluate", scored, "val_loader", passed, folder),
        scoring=call("partial", "evaluate", scored, passed),
        best=best_watcher(has, code),
        data_keys=only_if(data_keys, f", data_keys={literal(data_keys)}"),
        logged=" | ".join(filter(None, logged)),
        unit="a pass over it" if has.by_epoch else "one batch per rank",
        phase_parameters=", ".join(name for name in phase if phase[name]),
        phase_arguments=", ".join(filter(None, phase.values())),
        phase_contexts=contexts,
    )
