"""What a plain script takes. A key that is not listed here needs `script: full`."""

from collections.abc import Iterator
from dataclasses import dataclass

from specgen.basis.traits import Traits, is_on
from specgen.language.nodes import Node
from specgen.language.schema import section


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The keys that are taken with all that they hold.
WHOLE_KEYS = names("""
    extends name script work_dir vars sweep python_path imports seed torch deterministic
    device model prepare_model loss forward select freeze epochs iters workflow optimizer
    optimizers lr_schedule momentum_schedule auto_scale_lr accumulate weigh_by grad_clip gpus
    fp16 bf16 compile channels_last cudnn_benchmark tf32 hooks load_from
    activation_checkpointing
""")
SECTIONS = {
    "data": names("""
        train val test batch_size val_batch_size workers persistent_workers shuffle
        drop_last collate val_collate batch_transform group_by sampler balance val_sets
    """),
    "dist": names(
        "mode find_unused_parameters broadcast_buffers sync_bn activation_checkpointing"
    ),
    "eval": names("""
        type every start dynamic_intervals save_best rule predict ensemble save_images
        save_predictions min_score topk iou_types max_dets library iou mode plus_one
        proposals data_range crop_border channel quantize num_classes ignore_index
    """),
    "checkpoint": names("every keep meta"),
    "log": names("every to"),
    "resume": names("optimizer watch_code"),
}
# Where a key names something built in, these are the names that are taken.
CHOICES = {
    "forward": names("supervised loss_dict train_step"),
    "data.collate": names("stack list"),
    "data.val_collate": names("stack list"),
    "data.group_by": names("aspect_ratio"),
    "dist.mode": names("none dp ddp"),
    "eval.type": names(
        "loss accuracy coco voc recall psnr ssim miou binary multilabel regression perplexity"
    ),
    "eval.predict": names(""),
    "eval.save_images.pick": names("first"),
}
HOOKS = names("checkpoint empty_cache visual ema EMAHook early_stopping set_epoch")


@dataclass(frozen=True)
class Obstacle:
    what: str
    node: Node


def other_keys(spec: Node) -> Iterator[Obstacle]:
    for key, node in spec.items():
        if key in SECTIONS:
            for name, inner in node.items():
                is_default = inner.value == section(key)[name].get("default")
                changes_something = inner.written and (inner.parts or not is_default)
                if name not in SECTIONS[key] and changes_something:
                    yield Obstacle(f"`{key}.{name}`", inner)
        elif key not in WHOLE_KEYS and node.written and is_on(node):
            yield Obstacle(f"`{key}`", node)


def other_choices(spec: Node) -> Iterator[Obstacle]:
    for key, taken in CHOICES.items():
        for node in spec[key]:
            if not node.is_call and node.value not in taken:
                yield Obstacle(f"`{key}: {node.value}`", node)


def other_hooks(traits: Traits) -> Iterator[Obstacle]:
    spec = traits.spec
    if traits.trains:
        for hook in spec["hooks"]:
            if not hook.is_call and hook["type"].value not in HOOKS:
                yield Obstacle(f"`{hook['type'].value}` in `hooks`", hook)
            if traits.is_mmcv_hook(hook):
                yield Obstacle("OpenMMLab's own `hooks`", hook)
    extras = [hook["every"] for hook in traits.hooks("checkpoint")]
    for every in [spec["checkpoint.every"], *extras]:
        if "minute" in str(every.value):
            yield Obstacle("`checkpoint.every` in minutes", every)
    if traits.hooks("set_epoch") and is_on(spec["data.persistent_workers"]):
        what = "`data.persistent_workers` beside `set_epoch`"
        yield Obstacle(what, spec["data.persistent_workers"])


def other_updates(traits: Traits) -> Iterator[Obstacle]:
    spec = traits.spec
    if traits.forward == "transformers" and not spec["forward"].written:
        yield Obstacle("a detector of Hugging Face as its `model`", spec["model"])
    if not traits.trains:
        return
    for node in traits.optimizers:
        if node["include_loss"].value:
            yield Obstacle("`include_loss`", node["include_loss"])
        if not node.is_call and node["type"].value == "LBFGS":
            yield Obstacle("`type: LBFGS`", node["type"])
        if node["paramwise.bypass_duplicate"].value is False:
            what = "`bypass_duplicate: false`"
            yield Obstacle(what, node["paramwise.bypass_duplicate"])
        if traits.takes_turns and not node["loss"]:
            yield Obstacle("`optimizers` that take turns without a `loss` each", node)
        if traits.takes_turns and node["every"] and (traits.accumulates or traits.fp16):
            what = "an optimizer's `every` beside `accumulate` or `fp16`"
            yield Obstacle(what, node["every"])


def obstacles(traits: Traits) -> list[Obstacle]:
    """All that keeps this spec from being a plain script."""
    return [
        *other_keys(traits.spec),
        *other_choices(traits.spec),
        *other_hooks(traits),
        *other_updates(traits),
    ]


def plain_would_serve(spec: Node) -> bool:
    """For a full script whose spec has not asked for that form by its name."""
    form = spec["script"]
    has_chosen = form.written and form.value != "lean"
    return not has_chosen and not obstacles(Traits(spec))
