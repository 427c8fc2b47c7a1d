"""Rules for what comes after training: predictions on pictures, and exports."""

from specgen.checks.rules.rule import Problems, conflict, rule
from specgen.checks.traits import Traits, is_normalized, is_pictures
from specgen.language.diagnostics import Problem
from specgen.language.nodes import Node


@rule
def pictures_are_tested(spec: Node, traits: Traits) -> Problems:
    for part in filter(is_pictures, [*spec["data.train"], *spec["data.val"]]):
        message = "`images` has no labels, so it can only be `data.test`"
        hint = "for a folder per class, use `torchvision.datasets.ImageFolder`"
        yield Problem(message, part["type"].where, hint)
    if not traits.pictures:
        return
    test = spec["data.test"]
    if len(list(test)) > 1:
        hint = "name a folder that holds them all; links are followed"
        yield Problem("`images` cannot be joined with other data", test.where, hint)
    elif not traits.predicts:
        message = "`images` has no labels for a loss, and nothing here predicts"
        yield conflict(message, test, spec["eval.type"], "set `eval.predict`")
    elif traits.named_inputs and len(spec["select.inputs"].value) > 1:
        yield conflict("`images` gives one input only", test, spec["select.inputs"])


@rule
def pixels_are_normalized_once(_: Node, traits: Traits) -> Problems:
    own = [part for part in traits.datasets if is_normalized(part)]
    bare = [part for part in traits.datasets if not is_normalized(part)]
    if traits.forward == "transformers" and own and bare:
        message = "one dataset has `Normalize` and another has not"
        hint = "without it, the script normalises as the model's image processor does"
        yield conflict(message, own[0], bare[0], hint)


@rule
def exports_can_be_checked(spec: Node, traits: Traits) -> Problems:
    if not traits.exports:
        return
    if spec["vars"]["export"]:
        message = "`--export` is the script's own flag here"
        yield conflict(
            message, spec["vars"]["export"], spec["export"], "rename the var"
        )
    if spec["eval.predict"].value in ("mmdet", "mmengine") and traits.scores_boxes:
        message = "OpenMMLab's detectors cannot be exported from here"
        yield conflict(message, spec["export"], spec["eval.predict"])
