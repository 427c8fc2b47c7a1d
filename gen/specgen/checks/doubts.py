"""What a valid spec says, and its author probably did not mean."""

import re
from collections.abc import Iterator

from specgen.basis.identity import is_credential
from specgen.basis.reaches import reaches
from specgen.basis.traits import Traits, is_on
from specgen.language.calls import keeps_order
from specgen.language.diagnostics import Problem
from specgen.language.nodes import Node


def unreached(traits: Traits) -> Iterator[Problem]:
    for reach in reaches(traits):
        if not reach.needs_run and reach.count >= reach.length.value:
            ending = f"the run ends after {reach.length.value} {reach.unit}"
            message = f"`{reach.key}` has {reach.count}, but {ending}"
            yield Problem(message, reach.node.place, other=reach.length.place)


def reordered(node: Node, is_argument: bool = False) -> Iterator[Problem]:
    """Mappings among a call's arguments whose own calls are built in another order."""
    keys = [str(key) for key, child in node.items() if child.is_call]
    if is_argument and not node.is_call and keys != sorted(keys):
        hint = "where order matters, add `_target_: collections.OrderedDict` to it"
        yield Problem("this mapping is passed with its keys sorted", node.where, hint)
    children = [child for _, child in node.items()]
    if keeps_order(node):  # Its own mapping stays as written.
        children = [c for key, c in node.items() if key != "_args_"]
        children += [c for mapping in node["_args_"] for _, c in mapping.items()]
    if isinstance(node.value, list):
        children = node.value
    for child in children:
        yield from reordered(child, is_argument or node.is_call)


def odd_batches(spec: Node) -> Iterator[Problem]:
    mixer = spec["data.batch_transform"].callee
    is_even = spec["data.drop_last"].value and not spec["data.batch_size"].value % 2
    if re.fullmatch(r"timm\b.*Mixup", str(mixer.value)) and not is_even:
        hint = "set `drop_last: true`, and an even `batch_size`"
        yield Problem("timm's Mixup fails on a batch of odd size", mixer.place, hint)


def unseen_hooks(traits: Traits) -> Iterator[Problem]:
    spec = traits.spec
    is_stream = spec["data.split"]
    wish = spec["data.persistent_workers"]
    wants_new_workers = not wish.value if wish else traits.user_hooks
    if (
        is_stream
        and is_on(spec["data.workers"])
        and traits.by_epoch
        and wants_new_workers
    ):
        message = "a stream keeps its workers, which do not see what a hook does to it"
        hint = "set `workers: 0` if they must, or else `persistent_workers: true`"
        yield Problem(message, spec["data.workers"].place, hint)


def written_secrets(spec: Node) -> Iterator[Problem]:
    for name, node in (item for each in spec.walk() for item in each.items()):
        is_text = isinstance(node.value, str) and node.value and not node.parts
        if is_text and is_credential(str(name)):
            message = (
                f"`{name}` goes into the script and its runs' records as it is written"
            )
            hint = "if it is a secret, write `${env:NAME}`"
            yield Problem(message, help=hint)


def validates_on_training_data(traits: Traits) -> Iterator[Problem]:
    train = traits.spec["data.train"]
    sets = {key: traits.spec[key] for key in ("data.val", "data.test")}
    for name, node in traits.spec["data.val_sets"].items():
        sets[f"data.val_sets.{name}"] = node
    for key, held_out in sets.items():
        if train and held_out.plain() == train.plain() and not train.variables():
            yield Problem(f"`{key}` is the same as `data.train`", held_out.where)


def doubts(spec: Node) -> list[Problem]:
    traits = Traits(spec)
    return [
        *unreached(traits),
        *unseen_hooks(traits),
        *written_secrets(spec),
        *validates_on_training_data(traits),
        *(odd_batches(spec) if traits.trains else ()),
        *(p for _, node in spec.items() for p in reordered(node)),
    ]
