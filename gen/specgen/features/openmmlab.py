"""Rules for the choices that OpenMMLab's code needs."""

from specgen.basis.rule import Problems, conflict, idle, rule
from specgen.basis.traits import Traits
from specgen.language.diagnostics import Problem
from specgen.language.nodes import Node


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


@rule
def the_model_is_built_once(spec: Node, _: Traits) -> Problems:
    for key in ("export", "dist.meta_init"):
        if spec["prepare_model"] and spec[key].value:
            message = f"`{key}` builds the model by itself, without `prepare_model`"
            hint = "make the change in a function that `model` calls"
            yield conflict(message, spec["prepare_model"], spec[key], hint)


@rule
def intervals_change_in_order(spec: Node, traits: Traits) -> Problems:
    changes = spec["eval.dynamic_intervals"]
    if not traits.evaluates:
        yield from idle(spec, "eval.dynamic_intervals", "where no run is evaluated")
    elif pairs := changes.plain():
        starts = [start for start, _ in pairs]
        if starts != sorted(set(starts)) or not all(every for _, every in pairs):
            message = "`dynamic_intervals` needs rising counts, and intervals above 0"
            yield Problem(message, changes.place)
