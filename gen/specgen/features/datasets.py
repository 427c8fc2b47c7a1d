"""The calls that build datasets: the user's, and those that are built in."""

from specgen.basis.code import Builder, Code
from specgen.basis.literals import literal, only_if
from specgen.basis.rule import Problems, conflict, idle, rule
from specgen.basis.switches import Switches
from specgen.basis.traits import BOX_DATASETS, Traits, dataset_type, is_pictures
from specgen.language.calls import arguments
from specgen.language.diagnostics import Problem
from specgen.language.nodes import Node

Construction = tuple[str, str]  # a class of the support code, and its arguments


def pictures_construction(node: Node, has: Switches, code: Code) -> Construction:
    options = code.keywords(arguments(node, ("type",)))
    if has.selects_inputs:
        key = code.value("select.inputs")
        first_key = f"{key}[0]" if has.named_inputs else key
        return "NamedPictures", f"{first_key}, {options}"
    return "DetectorPictures" if has.may_find_boxes else "PictureFolder", options


def box_construction(node: Node, role: str, has: Switches, code: Code) -> Construction:
    has_masks = node["masks"].value if node["masks"] else has.scores_masks
    kind = dataset_type(node)
    masks = only_if(has_masks and kind != "voc", "Mask")
    options = code.keywords(arguments(node, ("type", "masks")))
    if kind == "yolo" and not node["split"]:
        options += f"split={literal(role)},"
    options += only_if(role == "train", "training=True,")
    if kind == "voc" and not node["split"]:
        return "VocFolder", options
    return f"{kind.title()}{masks}Dataset", options


def table_class(node: Node, has: Traits) -> str:
    if "regression" in has.kinds:
        return "CsvNumbers"
    if isinstance(node["label"].value, list):
        return "CsvFlags"
    return "CsvTags" if node["separator"] else "CsvLabels"


def takes_only_classes(has: Traits) -> bool:
    is_cross_entropy = has.forward == "supervised" and not has.spec["loss"]
    return is_cross_entropy or bool({"accuracy", "confusion", "binary"} & {*has.kinds})


def construction(node: Node, role: str, has: Switches, code: Code) -> Construction:
    kind = dataset_type(node)
    if kind == "images":
        return pictures_construction(node, has, code)
    if kind in BOX_DATASETS:
        return box_construction(node, role, has, code)
    options = code.keywords(arguments(node, ("type",)))
    if kind == "csv":
        name = table_class(node, has)
        may_be_numbers = name == "CsvLabels" and not takes_only_classes(has)
        return name, options + only_if(may_be_numbers, "fractions=True,")
    if "miou" in has.kinds:
        for name in ("num_classes", "ignore_index"):
            options += f"{name}={code.value(f'eval.{name}')},"
    return "MaskDataset", options


def dataset_call(node: Node, role: str, has: Switches, code: Code) -> str:
    if node.is_call:
        return code.call(node)
    name, options = construction(node, role, has, code)
    return f"{name}({options})"


def changeable_call(node: Node, has: Switches, code: Code) -> str:
    """A part of `data.train`, in which `changes` replace arguments."""
    if node.is_call:
        unfinished = node.holding(node.value | {"_partial_": Node(True)})
        return f"{code.call(unfinished)}(**changes)"
    name, options = construction(node, "train", has, code)
    return f"partial({name}, {options})(**changes)"


def joined(calls: list[str]) -> str:
    return calls[0] if len(calls) == 1 else f"ConcatDataset([{', '.join(calls)},])"


def datasets_call(node: Node, role: str, has: Switches, code: Code) -> str:
    return joined([dataset_call(part, role, has, code) for part in node])


def plan_dataset(role: str, has: Switches, code: Code) -> str:
    node = has.spec[f"data.{role}"]
    expression = datasets_call(node, role, has, code)
    builder = Builder(f"build_{role}_set", f"data.{role}", expression, "Any")
    return code.builder(builder, node)


@rule
def pictures_are_tested(spec: Node, traits: Traits) -> Problems:
    labelled = [*spec["data.train"], *traits.validation_datasets]
    for part in filter(is_pictures, labelled):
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
def tables_have_one_kind_of_label(_: Node, traits: Traits) -> Problems:
    for node in traits.datasets_of("csv"):
        name = table_class(node, traits)
        if name == "CsvNumbers":
            yield from idle(node, "classes separator", "in a regression")
        elif name == "CsvFlags":
            yield from idle(node, "classes separator", "beside a list of columns")
        elif name == "CsvLabels" and "multilabel" in traits.kinds:
            message = "`multilabel` needs several labels for each image"
            hint = "give `label` a list of 0/1 columns, or set `separator` for tags"
            yield Problem(message, node["label"].where, hint)


@rule
def masks_have_one_value_for_each_class(spec: Node, traits: Traits) -> Problems:
    count = spec["eval.num_classes"]
    for node in traits.datasets_of("masks"):
        values = node["values"]
        classes = node["classes"]
        if values and classes and len(values.value) != len(classes.value):
            message = "`values` and `classes` must have one entry for each class"
            yield conflict(message, values, classes)
        for listed in filter(None, (values, classes)):
            if count and len(listed.value) > max(count.value, 2):
                message = f"this lists {len(listed.value)} classes, too many for `eval.num_classes`"
                yield conflict(message, listed, count)
        if node["ignore"] and node["ignore"].plain() in (values.plain() or []):
            yield conflict(
                "`ignore` is also the value of a class", node["ignore"], values
            )
        if node["images"].value == node["masks"].value and not node["suffix"]:
            hint = "give the ending of the masks' names as `suffix`, such as `_mask`"
            yield Problem(
                "images and masks lie in one folder", node["masks"].where, hint
            )
