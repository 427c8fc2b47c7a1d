"""Rules for the choices that OpenMMLab's code needs."""

from specgen.checks.rules.rule import Problems, conflict, rule
from specgen.checks.traits import Traits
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
