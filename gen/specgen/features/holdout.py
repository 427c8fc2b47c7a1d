"""`data.val: {type: holdout}`: a part of the training data, which training leaves out."""

import re

from specgen.basis.code import Builder, Code
from specgen.basis.literals import only_if
from specgen.basis.rule import Problems, conflict, exclusive, idle, rule
from specgen.basis.switches import Switches
from specgen.basis.traits import BOX_DATASETS, Traits, dataset_type
from specgen.features.datasets import changeable_call, dataset_call, joined
from specgen.language.calls import arguments
from specgen.language.diagnostics import Problem
from specgen.language.nodes import Node

TRANSFORM_KEYS = ("transform", "transforms")
# The settings on which the validation set's samples depend, beside `data.val`.
HOLDOUT_KEYS = ["data.train", "data.val.with"]


def grouping(node: Node, code: Code) -> str:
    """A function from the dataset to the group of each sample."""
    if node.is_call:
        return code.call(node)
    if node["pattern"]:
        return f"partial(groups_in_file_names, {code.expression(node['pattern'])})"
    return f"partial(groups_in_column, {code.expression(node)})"


def changes_for_validation(has: Switches, code: Code) -> str:
    kind = dataset_type(next(iter(has.spec["data.train"])))
    entries = arguments(has.spec["data.val.with"])
    if kind:
        name = "transforms" if kind in ("coco", "voc") else "transform"
        entries = [(name, node) for _, node in entries]
    return code.keywords(entries) + only_if(kind in BOX_DATASETS, "training=False")


def plan_holdout(has: Switches, code: Code) -> None:
    train = has.spec["data.train"]
    holdout = has.spec["data.val"]
    changes = changes_for_validation(has, code)
    if changes:
        calls = [changeable_call(part, has, code) for part in train]
    else:
        calls = [dataset_call(part, "train", has, code) for part in train]
    parameters = only_if(changes, "**changes: Any")
    made = joined(calls)
    if has.joins_train_sets and has.named_datasets:
        made = f"numbered_alike({made})"
    whole = Builder("build_whole_set", "data.train", made, "Any", parameters)
    code.builder(whole, train)
    options = code.keywords(arguments(holdout, ("type", "group", "with")))
    if holdout["group"]:
        options += f"group={grouping(holdout['group'], code)},"
    split = f"Holdout(build_whole_set, {options})"
    code.builder(
        Builder("build_holdout", "data.val", split, "Any", cached=True), holdout
    )
    part = "build_holdout().training_part()"
    code.builder(Builder("build_train_set", "data.train.part", part, "Any"), Node())
    part = f"build_holdout().validation_part({changes.removesuffix(', ')})"
    code.builder(
        Builder("build_val_set", "data.val.with", part, "Any"), holdout["with"]
    )


@rule
def holdout_is_the_validation_set(spec: Node, traits: Traits) -> Problems:
    for node in traits.datasets_of("holdout"):
        if node is not spec["data.val"]:
            message = "`holdout` can only be `data.val`, and all of it"
            yield Problem(message, node["type"].where)


@rule
def holdout_has_a_size(spec: Node, traits: Traits) -> Problems:
    if not traits.holds_out:
        return
    node = spec["data.val"]
    if node["fraction"] and node["folds"]:
        yield exclusive("fraction", "folds", node["folds"], node["fraction"])
    elif node["fraction"]:
        yield from idle(node, "fold", "without `folds`", "data.val.")
    elif not (node["folds"] and node["fold"]):
        hint = "write `fraction: 0.2`, or `folds: 5` and `fold: ${fold}`"
        yield Problem(
            "`holdout` needs `fraction`, or `folds` and `fold`", node.where, hint
        )
    elif node["fold"].value >= node["folds"].value:
        message = f"`fold` counts from 0, so it must be below {node['folds'].value}"
        yield conflict(message, node["fold"], node["folds"])
    if pattern := node["group.pattern"]:
        try:
            re.compile(pattern.value)
        except re.error as error:
            yield Problem(f"`pattern` is no regular expression: {error}", pattern.place)


@rule
def holdout_can_rebuild_the_data(spec: Node, traits: Traits) -> Problems:
    if not traits.holds_out:
        return
    node = spec["data.val"]
    parts = list(spec["data.train"])
    kinds = {dataset_type(part).replace("voc", "coco") for part in parts}
    if spec["data.split"]:
        yield conflict(
            "`holdout` cannot split a stream", node["type"], spec["data.split"]
        )
    if "evaluator" in traits.kinds or spec["data.group_by"].value == "mmengine":
        message = (
            "mmengine's evaluators and groups need a whole dataset, not a `holdout`"
        )
        yield Problem(message, node["type"].where)
    if len(kinds) > 1 and (node["with"] or kinds & BOX_DATASETS):
        message = "`holdout` needs the parts of `data.train` to be of one type"
        yield conflict(message, node["type"], spec["data.train"])
    if node["with"] and any(part["_ref_"] for part in parts):
        yield conflict("a `_ref_` has no arguments to replace", node["with"], parts[0])
    if node["with"].is_call:
        hint = "name the argument: `with: {transform: ...}`"
        yield Problem(
            "`with` takes arguments, and is no call", node["with"].where, hint
        )
    elif kinds != {""}:
        for number, (key, value) in enumerate(node["with"].items()):
            if key not in TRANSFORM_KEYS or number or (value and not value.is_call):
                message = (
                    "for a built-in dataset, `with` takes just a call as `transform`"
                )
                yield Problem(message, value.where)
