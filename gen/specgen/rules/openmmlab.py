"""Rules for schedules in phases, and for the choices that OpenMMLab's code needs."""

from collections.abc import Iterator

from specgen.diagnostics import Problem
from specgen.nodes import Node
from specgen.rules.rule import Problems, conflict, idle, rule
from specgen.traits import Traits


def phases(spec: Node) -> Iterator[tuple[str, Node]]:
    for owner in (spec, *(node for _, node in spec["optimizers"].items())):
        for kind in ("lr", "momentum"):
            if isinstance((schedule := owner[f"{kind}_schedule"]).value, list):
                yield from ((kind, phase) for phase in schedule)


@rule
def phases_can_apply(spec: Node, traits: Traits) -> Problems:
    for kind, phase in phases(spec) if traits.trains else ():
        if phase.is_call:
            message = "a function is a whole schedule, and cannot be a phase"
            yield Problem(message, phase.where)
            continue
        run_unit = "epochs" if traits.by_epoch else "iters"
        unit, smooth = phase["unit"].value or run_unit, phase["smooth"].value
        if unit == "iters":
            yield from idle(phase, "smooth", "in a phase that counts iterations")
        elif not traits.by_epoch and not smooth:
            message = "a phase by epoch would never apply in an `iters` run"
            hint = "count in iterations, or add `smooth: true`"
            yield conflict(message, phase["unit"], spec["iters"], hint)
        begin, end = phase["begin"], phase["end"]
        for edge in (begin, end):
            if edge and edge.value % 1 and not (smooth and unit == "epochs"):
                yield Problem("only a `smooth` phase takes parts of epochs", edge.where)
        if end and end.value <= begin.value:
            yield conflict("a phase's `end` must come after its `begin`", end, begin)
        floor, ratio = phase[f"min_{kind}"], phase[f"min_{kind}_ratio"]
        if floor and ratio:
            message = f"`min_{kind}` and `min_{kind}_ratio` exclude each other"
            yield conflict(message, ratio, floor)


@rule
def batches_can_be_split(spec: Node, traits: Traits) -> Problems:
    for key, choice in (("forward", "mmengine"), ("data.collate", "mmcv")):
        if traits.mode == "dp" and spec[key].value == choice:
            message = f"`dist: dp` cannot split the batches of `{key}: {choice}`"
            yield conflict(message, spec["dist.mode"], spec[key], "use `dist: ddp`")


@rule
def evaluator_is_named(spec: Node, traits: Traits) -> Problems:
    options = spec["eval"]
    if "evaluator" in traits.kinds and not options["evaluator"]:
        yield Problem("the kind `evaluator` needs `eval.evaluator`", options.where)
    if options["predict"].value == "mmedit" and traits.scores_boxes:
        message = "`predict: mmedit` gives no boxes"
        yield conflict(message, options["predict"], options["type"])
    if options["predict"] and not options["predict"].is_call:
        for key in ("ensemble", "save_images"):
            if options[key].value:
                message = (
                    f"`{key}` cannot go with `predict: {options['predict'].value}`"
                )
                yield conflict(message, options[key], options["predict"])
