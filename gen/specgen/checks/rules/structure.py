"""Which keys a spec needs, and which make sense together at all."""

from specgen.basis.rule import Problems, exclusive, idle, rule
from specgen.basis.traits import Traits
from specgen.language.diagnostics import Problem
from specgen.language.nodes import Node

TRAINING_KEYS = (
    "data.train data.shuffle data.drop_last data.group_by data.sampler data.persistent_workers "
    "data.batch_transform data.balance data.val_sets activation_checkpointing "
    "optimizer optimizers lr_schedule momentum_schedule auto_scale_lr accumulate grad_clip "
    "init_weights workflow freeze fp16 bf16 hooks resume log.every log.to"
)


def is_folder_name(name: str) -> bool:
    plain = name.isprintable() and not set(name) & set("/\\")
    return plain and name.strip(". ") != "" and len(name.encode()) <= 200


@rule
def name_is_one_folder(spec: Node, _: Traits) -> Problems:
    if not is_folder_name(str(spec["name"].value)):
        hint = (
            "set a `name` of up to 200 bytes, without `/`, `\\` or control characters"
        )
        yield Problem(
            "`name` must be the name of one folder",
            spec["name"].place or spec.place,
            hint,
        )


@rule
def has_model(spec: Node, _: Traits) -> Problems:
    if not spec["model"]:
        yield Problem(
            "a spec needs `model`",
            spec.place,
            "write `model: {_target_: package.Model}`",
        )


@rule
def has_what_it_needs(spec: Node, traits: Traits) -> Problems:
    if traits.trains:
        for key in ("data.train", "data.batch_size"):
            if not spec[key]:
                yield Problem(
                    f"a spec that trains needs `{key}`",
                    spec["data"].where or spec.place,
                )
        if not traits.optimizers:
            yield Problem(
                "a spec that trains needs `optimizer` or `optimizers`", spec.place
            )
    elif not spec["data.test"]:
        yield Problem(
            "a spec needs `epochs` or `iters` to train, or `data.test` to only test",
            spec.place,
        )
    for first, second in (("epochs", "iters"), ("optimizer", "optimizers")):
        if spec[first] and spec[second]:
            yield exclusive(first, second, spec[second], spec[first])


@rule
def testing_has_no_training_keys(spec: Node, traits: Traits) -> Problems:
    if not traits.trains and spec["data.test"]:
        yield from idle(
            spec, f"{TRAINING_KEYS} data.val", "in a spec without `epochs` or `iters`"
        )
        # Its weights may come from checkpoints that leave the frozen ones out.
        is_partial = spec["checkpoint.trainable_only"].value
        keys = "checkpoint.every checkpoint.keep checkpoint.meta checkpoint.async"
        yield from idle(
            spec,
            keys if is_partial else "checkpoint",
            "in a spec without `epochs` or `iters`",
        )
        if spec["data.val_batch_size"]:
            yield from idle(
                spec, "data.batch_size", "in a test that has `data.val_batch_size`"
            )


@rule
def one_order(spec: Node, _: Traits) -> Problems:
    if sampler := spec["data.sampler"]:
        reason = "beside `data.sampler`, which decides the order"
        yield from idle(spec, "data.shuffle", reason)
        if groups := spec["data.group_by"]:
            yield exclusive("sampler", "group_by", groups, sampler)


@rule
def workflow_can_run(spec: Node, traits: Traits) -> Problems:
    modes = [phase.value[0].value for phase in spec["workflow"]]
    if traits.trains and modes and "train" not in modes:
        yield Problem("`workflow` needs a `train` phase", spec["workflow"].where)
    if traits.val_phases and not spec["data.val"]:
        yield Problem("a `val` phase needs `data.val`", spec["workflow"].where)


@rule
def checkpoints_are_named(spec: Node, _: Traits) -> Problems:
    start = spec["resume.from"]
    if start.parts and start.value in ("auto", "never", None):
        hint = "every script has `--resume-from` already"
        yield Problem("`resume.from` can use a var only in a path", start.place, hint)
    if spec["load_from"].value == {}:
        yield Problem("`load_from` needs `path`", spec["load_from"].where)


@rule
def meta_is_plain(spec: Node, _: Traits) -> Problems:
    meta = spec["checkpoint.meta"]
    for node in meta.walk():
        if node.is_call:
            yield Problem(
                "`checkpoint.meta` takes plain values only, so that checkpoints load safely",
                node.place,
            )
    for key in ("epoch", "iter"):
        if meta[key]:
            yield Problem(f"the script sets `meta.{key}` itself", meta[key].where)


@rule
def vars_are_used(spec: Node, _: Traits) -> Problems:
    used = spec.variables()
    for name, node in spec["vars"].items():
        if name not in used and node.exists and not node.inherited:
            yield Problem(
                f"the var `{name}` has no effect, since nothing uses `${{{name}}}`",
                node.where,
                "use it or remove it",
            )
