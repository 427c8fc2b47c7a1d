"""What kind of experiment a spec describes. Rules and templates both ask here."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from specgen.language.nodes import Node

DETECTION_KINDS = frozenset({"coco", "voc", "recall"})
IMAGE_KINDS = frozenset({"psnr", "ssim"})
BOX_DATASETS = frozenset({"coco", "voc", "yolo"})


def unit_of(interval: Node) -> str:
    """`epochs`, `iters` or `minutes`."""
    text = str(interval.value)
    if "epoch" in text:
        return "epochs"
    return "minutes" if "minute" in text else "iters"


def is_on(node: Node) -> bool:
    """Whether a setting is on, or a flag could turn it on."""
    return bool(node.value or node.parts)


def is_scheduler(schedule: Node) -> bool:
    return not schedule.is_call and schedule["scheduler"].exists


def inner_schedulers(call: Node) -> list[Node]:
    """Those that one of torch's two joining schedulers is made of."""
    joins = re.fullmatch(
        r"torch\..*(SequentialLR|ChainedScheduler)", str(call.callee.value)
    )
    return [node for node in call["schedulers"] if joins and node.is_call]


def is_foreign_optimizer(optimizer: Node) -> bool:
    return optimizer.is_call and not str(optimizer.callee.value).startswith("torch.")


def is_timms_factory(optimizer: Node) -> bool:
    return bool(re.match(r"timm\b.*create_optimizer_v2", str(optimizer.callee.value)))


def has_users_groups(optimizer: Node) -> bool:
    return is_foreign_optimizer(optimizer) or optimizer["paramwise"].is_call


def may_have_scales(optimizer: Node) -> bool:
    """Whether a parameter group may have an `lr_scale`."""
    return has_users_groups(optimizer) or optimizer["paramwise.layer_decay"].exists


def dataset_type(dataset: Node) -> str:
    """Empty for one of the user's."""
    return "" if dataset.is_call else str(dataset["type"].value)


def is_pictures(dataset: Node) -> bool:
    return dataset_type(dataset) == "images"


@dataclass(frozen=True)
class Traits:
    spec: Node

    @property
    def plain(self) -> bool:
        return bool(self.spec["script"].value == "plain")

    # The length of the run

    @property
    def trains(self) -> bool:
        return self.spec["epochs"].exists or self.spec["iters"].exists

    @property
    def by_epoch(self) -> bool:
        return self.spec["epochs"].exists

    @property
    def val_phases(self) -> bool:
        return self.trains and any(
            phase.value[0].value == "val" for phase in self.spec["workflow"]
        )

    # Devices

    @property
    def mode(self) -> str:
        return str(self.spec["dist.mode"].value)

    @property
    def distributed(self) -> bool:
        return self.mode in ("ddp", "fsdp")

    @property
    def sharded(self) -> bool:
        return self.mode == "fsdp"

    @property
    def multi_node(self) -> bool:
        return self.distributed and self.spec["dist.nodes"].value > 1

    @property
    def gpus_per_node(self) -> int:
        gpus = self.spec["gpus"].value or 1
        return len(gpus) if isinstance(gpus, list) else int(gpus)

    @property
    def under_srun(self) -> bool:
        return self.distributed and self.spec["slurm"].exists

    @property
    def fp16(self) -> bool:
        return self.trains and bool(self.spec["fp16.enabled"].value)

    @property
    def half_type(self) -> str | None:
        bf16 = self.trains and self.spec["bf16"].value
        if self.fp16:
            return "torch.float16"
        return "torch.bfloat16" if bf16 else None

    # The step

    @property
    def cuda_graphs(self) -> bool:
        """Whether a compiled model's outputs are overwritten by its next pass."""
        mode = self.spec["compile"]
        return mode.value in ("reduce-overhead", "max-autotune") or bool(mode.parts)

    @property
    def hub_detector(self) -> bool:
        """Whether the model is a detector of Hugging Face, bare or with peft's adapters."""
        model = self.spec["model"]
        is_adapted = str(model.callee.value).startswith(("peft.", "peft:"))
        calls = model.walk() if is_adapted else [model]
        names = [str(node.callee.value) for node in calls]
        is_named = any(
            re.match(r"transformers\b.*ForObjectDetection", n) for n in names
        )
        return is_named or self.spec["forward"].value == "transformers"

    @property
    def forward(self) -> str:
        node = self.spec["forward"]
        is_open = not node.written or node.value == "loss_dict"
        has_glue = self.spec["data.collate"].is_call or self.spec["select"]
        if self.hub_detector and self.detects and is_open and not has_glue:
            return "transformers"
        return "function" if node.is_call else str(node.value)

    @property
    def detects_by_adapter(self) -> bool:
        return self.forward == "transformers" and not self.spec["eval.predict"]

    @property
    def optimizers(self) -> list[Node]:
        named = [node for _, node in self.spec["optimizers"].items()]
        return named or list(self.spec["optimizer"])

    @property
    def several_optimizers(self) -> bool:
        return self.spec["optimizers"].exists

    @property
    def update_owners(self) -> list[Node]:
        """Where schedules and `grad_clip` may stand: the top, and in `optimizers`."""
        return [self.spec, *(node for _, node in self.spec["optimizers"].items())]

    @property
    def schedules(self) -> Iterator[tuple[str, Node]]:
        """Each schedule with its kind, `lr` or `momentum`, wherever it is written."""
        for owner in self.update_owners:
            for kind in ("lr", "momentum"):
                if node := owner[f"{kind}_schedule"]:
                    yield kind, node

    @property
    def lr_schedules(self) -> list[Node]:
        """The one of each optimizer, which may be empty."""
        shared = self.spec["lr_schedule"]
        named = self.spec["optimizers"].items()
        own = [node["lr_schedule"] or shared for _, node in named] or [shared]
        return own if self.trains else []

    @property
    def plateaus(self) -> list[Node]:
        built_in = [node for node in self.lr_schedules if not node.is_call]
        return [node for node in built_in if node["policy"].value == "plateau"]

    @property
    def trains_loss(self) -> bool:
        return self.trains and any(n["include_loss"].value for n in self.optimizers)

    @property
    def freeze_rules(self) -> list[Node]:
        """The entries of `freeze` that are mappings."""
        return [item for item in self.spec["freeze"] if item.items()]

    @property
    def takes_turns(self) -> bool:
        """Each optimizer has a forward and a backward pass of its own."""
        entries = [node for _, node in self.spec["optimizers"].items()]
        return any(node["loss"] or node["every"] for node in entries)

    @property
    def steps_itself(self) -> bool:
        has_loss = any(node["loss"] for node in self.optimizers)
        is_gan = self.several_optimizers and self.forward == "train_step"
        return (is_gan or self.forward == "mmengine_step") and not has_loss

    @property
    def uses_forward(self) -> bool:
        """Whether anything computes a loss as `forward` says."""
        if not self.trains:
            return "loss" in self.kinds
        return not (self.takes_turns and all(node["loss"] for node in self.optimizers))

    @property
    def own_loss(self) -> bool:
        """Whether a loss other than plain cross-entropy is in use."""
        is_used = self.uses_forward and self.forward == "supervised"
        return is_used and bool(self.spec["loss"] or self.implied_loss)

    @property
    def implied_loss(self) -> str:
        """What the targets are, where the task tells: `numbers`, `tags`, `tokens` or `classes`."""
        kinds = set(self.kinds)
        tables = self.datasets_of("csv")
        has_tags = any(
            t["separator"] or isinstance(t["label"].value, list) for t in tables
        )
        if "regression" in kinds:
            return "numbers"
        if "multilabel" in kinds or (has_tags and kinds <= {"loss"}):
            return "tags"
        if "perplexity" in kinds:
            return "tokens"
        has_one_logit = "miou" in kinds and self.spec["eval.num_classes"].value == 1
        is_implied = "binary" in kinds or has_one_logit or self.datasets_of("masks")
        return "classes" if is_implied else ""

    @property
    def torchs_loss(self) -> bool:
        return str(self.spec["loss"].callee.value).startswith("torch.nn.")

    @property
    def may_name_terms(self) -> bool:
        """Whether the spec's `loss` may give a mapping, as none of torch's does."""
        return self.own_loss and self.spec["loss"].exists and not self.torchs_loss

    @property
    def wraps_in_ddp(self) -> bool:
        return (
            self.trains
            and self.mode == "ddp"
            and not (self.takes_turns or self.steps_itself)
        )

    @property
    def accumulates(self) -> bool:
        return self.spec["accumulate"].value != 1 or bool(self.spec["accumulate"].parts)

    @property
    def needs_closure(self) -> bool:
        return any(
            not n.is_call and n["type"].value == "LBFGS" for n in self.optimizers
        )

    @property
    def averages_by_hand(self) -> bool:
        """Gradients are averaged by the script, where DDP's wrapper cannot follow."""
        return self.trains and self.mode == "ddp" and not self.wraps_in_ddp

    @property
    def broadcasts_buffers(self) -> bool:
        return is_on(self.spec["dist.broadcast_buffers"])

    @property
    def passes_optimizer(self) -> bool:
        return self.uses_forward and self.forward in ("train_step", "mmengine_step")

    @property
    def named_inputs(self) -> bool:
        return isinstance(self.spec["select.inputs"].value, list)

    @property
    def computes_val_loss(self) -> bool:
        """Whether an evaluation loss is wanted, and differs from the training step's."""
        differs = (
            self.forward != "supervised" or self.takes_turns or self.hooks("visual")
        )
        return bool(differs) and (
            self.val_phases or (self.tests and "loss" in self.kinds)
        )

    # Hooks

    def hooks(self, kind: str) -> list[Node]:
        """The built-in hooks of one type."""
        names = (kind, "EMAHook") if kind == "ema" else (kind,)
        hooks = self.spec["hooks"] if self.trains else ()
        return [
            hook for hook in hooks if not hook.is_call and hook["type"].value in names
        ]

    @property
    def user_hooks(self) -> bool:
        return self.trains and any(hook.is_call for hook in self.spec["hooks"])

    @staticmethod
    def is_mmcv_hook(hook: Node) -> bool:
        return bool(re.match(r"mm(cv|det|cls|seg|edit)\b", str(hook.callee.value)))

    @property
    def keeps_outputs(self) -> bool:
        return self.user_hooks or bool(self.hooks("visual"))

    # Evaluation

    @property
    def kinds(self) -> list[str]:
        """The built-in kinds of evaluation."""
        kinds = [kind.value for kind in self.spec["eval.type"] if not kind.is_call]
        if self.perplexity_from_loss and "loss" not in kinds:
            kinds.append("loss")
        return kinds

    @property
    def perplexity_from_loss(self) -> bool:
        """A model that takes `labels` knows best how they align with its logits."""
        is_wanted = any(kind.value == "perplexity" for kind in self.spec["eval.type"])
        takes_labels = self.spec["forward"].value == "loss_dict"
        return is_wanted and takes_labels and not self.spec["eval.predict"]

    @property
    def user_metrics(self) -> list[Node]:
        return [kind for kind in self.spec["eval.type"] if kind.is_call]

    @property
    def evaluates(self) -> bool:
        """Whether training is interrupted by evaluations."""
        return (
            self.trains
            and self.spec["eval.type"].exists
            and self.spec["data.val"].exists
        )

    @property
    def validates(self) -> bool:
        return self.evaluates or self.val_phases

    @property
    def tests(self) -> bool:
        return self.evaluates or self.spec["data.test"].exists

    @property
    def predicts(self) -> bool:
        if self.perplexity_from_loss and len(self.kinds) == 2 and not self.user_metrics:
            wish = self.spec["eval.save_predictions"]
            return self.tests and wish.written and is_on(wish)
        if self.kinds == ["loss"] and not self.user_metrics:
            return self.tests and (
                self.spec["eval.predict"].exists
                or self.pictures
                and self.detects
                or self.forward == "supervised"
                and self.uses_forward
            )
        return self.tests

    @property
    def picks_worst(self) -> bool:
        return self.predicts and self.spec["eval.save_images.pick"].value == "worst"

    @property
    def exports(self) -> bool:
        return self.spec["export"].exists

    @property
    def scores_boxes(self) -> bool:
        return bool(DETECTION_KINDS.intersection(self.kinds))

    @property
    def scores_images(self) -> bool:
        return bool(IMAGE_KINDS.intersection(self.kinds))

    @property
    def scores_masks(self) -> bool:
        return "coco" in self.kinds and "segm" in self.spec["eval.iou_types"].plain()

    @property
    def validation_datasets(self) -> list[Node]:
        sets = [
            self.spec["data.val"],
            *(n for _, n in self.spec["data.val_sets"].items()),
        ]
        return [part for node in sets for part in node]

    @property
    def datasets(self) -> list[Node]:
        spec = self.spec
        return [*spec["data.train"], *self.validation_datasets, *spec["data.test"]]

    def datasets_of(self, *types: str) -> list[Node]:
        return [node for node in self.datasets if dataset_type(node) in types]

    @property
    def box_datasets(self) -> bool:
        return bool(self.datasets_of(*BOX_DATASETS))

    @property
    def named_datasets(self) -> bool:
        """Whether there are tables or masks, whose classes are matched by name."""
        return bool(self.datasets_of("csv", "masks"))

    @property
    def holds_out(self) -> bool:
        return self.trains and dataset_type(self.spec["data.val"]) == "holdout"

    @property
    def balances(self) -> bool:
        return is_on(self.spec["data.balance"])

    @property
    def pictures(self) -> bool:
        return any(map(is_pictures, self.spec["data.test"]))

    @property
    def detects(self) -> bool:
        named = str(self.spec["model"].callee.value)
        is_detector = self.hub_detector or named.startswith(
            "torchvision.models.detection"
        )
        is_told = self.spec["forward"].value == "transformers"
        on_pictures = self.pictures and is_detector
        return self.scores_boxes or self.box_datasets or is_told or on_pictures

    @property
    def prediction_kind(self) -> str:
        """`boxes`, `label_map`, `image`, `scores`, `plain`, or `any` to look and see."""
        options = self.spec["eval"]
        is_adapted = options["type"] and options["predict"]
        if self.scores_boxes or (self.detects and not is_adapted):
            return "boxes"
        if "miou" in self.kinds:
            return "label_map"
        if self.scores_images or options["ensemble"].value:
            return "image"
        if {"accuracy", "confusion"} & {*self.kinds}:
            return "scores"
        return (
            "any" if is_on(options["save_images"]) or not options["type"] else "plain"
        )
