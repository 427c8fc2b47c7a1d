"""What a script holds: the questions that templates ask as `has.`."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from specgen.basis.torch_versions import SINCE, Version, oldest_torch
from specgen.basis.traits import Traits, is_on, is_scheduler, unit_of
from specgen.language.nodes import Node


class Written:
    """Whether a file sets this key, so that the script has a constant or flag for it."""

    def __init__(self, key: str) -> None:
        self.key = key

    def __get__(self, traits: Traits, _: type) -> bool:
        return traits.spec[self.key].written


class On(Written):
    """Whether this key is on, or a flag could turn it on."""

    def __get__(self, traits: Traits, _: type) -> bool:
        return is_on(traits.spec[self.key])


class Since(Written):
    """Whether every version of torch that the script must run on has this."""

    def __get__(self, traits: Any, _: type) -> bool:
        return bool(traits.torch >= SINCE[self.key])


@dataclass(frozen=True)
class Switches(Traits):
    # Versions of torch

    mps = Since("mps")
    dashed_flags = Since("dashed launcher flags")
    scales_anywhere = Since("loss scaling on any device")
    safe_loading = Since("safe loading")
    fuses = Since("fused optimizers")
    fuses_on_mps = Since("fused optimizers on mps")
    fuses_adagrad_on_cuda = Since("fused Adagrad on cuda")

    @cached_property
    def torch(self) -> Version:
        return oldest_torch(self)

    # The launch

    slurm = Written("slurm")
    deterministic = On("deterministic")
    broadcast_set = Written("dist.broadcast_buffers")

    @property
    def resumes(self) -> bool:
        return self.trains and not self.never_resumes

    @property
    def requeues(self) -> bool:
        return self.slurm and self.trains

    @property
    def jobs(self) -> list[str]:
        """What `main` can do. The last one runs where no flag names another."""
        jobs = {"export": self.exports, "test": self.tests, "train": self.trains}
        return [job for job, is_offered in jobs.items() if is_offered]

    @property
    def overfits(self) -> bool:
        """Whether the script has `--overfit`. A var of that name keeps the flag."""
        return self.trains and not self.plain and "overfit" not in self.spec.variables()

    @property
    def scores_training_samples(self) -> bool:
        """OpenMMLab's scorers take only what their own validation sets give."""
        is_adapted = isinstance(self.spec["eval.predict"].value, str)
        return not (is_adapted or {"dataset", "evaluator"} & set(self.kinds))

    @property
    def exported_role(self) -> str:
        """The dataset on which an export is checked."""
        if self.validates:
            return "val"
        return "test" if self.tests else "train"

    # Devices

    @property
    def warns_if_not_deterministic(self) -> bool:
        return bool(self.spec["deterministic"].value == "warn")

    @property
    def mmengine_model(self) -> bool:
        is_told = self.forward.startswith("mmengine")
        return is_told or self.spec["eval.predict"].value == "mmengine"

    @property
    def mmengine_training(self) -> bool:
        return self.trains and self.forward.startswith("mmengine")

    gpus = Written("gpus")
    meta_init = On("dist.meta_init")
    unused_parameters_set = Written("dist.find_unused_parameters")

    @property
    def listed_gpus(self) -> bool:
        return isinstance(self.spec["gpus"].value, list)

    @property
    def spans_nodes(self) -> bool:
        return self.multi_node or self.under_srun

    @property
    def wraps_model(self) -> bool:
        """Whether the step calls DDP or DataParallel in place of the model."""
        return self.wraps_in_ddp or (self.trains and self.mode == "dp")

    @property
    def applies_functions(self) -> bool:
        """Whether the wrapper takes a function of the model, and its arguments."""
        calls_model = (
            self.forward in ("supervised", "loss_dict") and not self.takes_turns
        )
        return self.sharded or (self.wraps_model and not calls_model)

    @property
    def sync_bn(self) -> bool:
        return self.distributed and is_on(self.spec["dist.sync_bn"])

    @property
    def skips_syncs(self) -> bool:
        return self.wraps_in_ddp and self.accumulates

    @property
    def broadcasts_by_hand(self) -> bool:
        return self.averages_by_hand and self.broadcasts_buffers

    # The model and the step

    imports = On("imports")
    init_weights = On("init_weights")
    channels_last = On("channels_last")
    compile = On("compile")
    freeze = Written("freeze")
    bf16 = On("bf16")

    @property
    def fixed_scale(self) -> bool:
        return isinstance(self.spec["fp16.loss_scale"].value, (int, float))

    @property
    def supervised(self) -> bool:
        return self.forward == "supervised"

    @property
    def inlines_loss(self) -> bool:
        """Whether the loop can show the loss itself, since nothing else computes it."""
        is_shared = self.val_phases or (self.tests and "loss" in self.kinds)
        is_plain = not (self.takes_turns or self.needs_closure or self.sharded)
        is_plain &= not (self.spec["select"] or self.own_loss or self.visuals)
        is_shared |= bool(self.hooks("precise_bn"))
        return self.trains and self.supervised and is_plain and not is_shared

    @property
    def defines_compute_losses(self) -> bool:
        is_used = self.uses_forward and (self.trains or self.supervised)
        return is_used and not self.inlines_loss

    @property
    def detection_losses(self) -> bool:
        return self.forward in ("loss_dict", "transformers") and self.detects

    @property
    def losses_need_train_mode(self) -> bool:
        return self.forward == "loss_dict"

    @property
    def models_losses(self) -> bool:
        """Whether the user's code names the logged values, and may count the samples."""
        return not self.supervised or self.takes_turns

    @property
    def may_unfreeze(self) -> bool:
        """Whether the user's code gets to change which parameters train."""
        return self.user_hooks or self.tells_epoch

    @property
    def may_unfreeze_untrained(self) -> bool:
        return self.may_unfreeze and self.chooses_parameters

    @property
    def thaws(self) -> bool:
        return self.trains and any(rule["until"] for rule in self.freeze_rules)

    @property
    def changes_training(self) -> bool:
        """Whether the parameters that train can change as the run continues."""
        return self.may_unfreeze or self.thaws

    @property
    def rewraps(self) -> bool:
        return self.changes_training and self.wraps_in_ddp

    @property
    def schedulers(self) -> bool:
        return any(map(is_scheduler, self.lr_schedules))

    @property
    def plateau(self) -> bool:
        return bool(self.plateaus)

    @property
    def ema_follows(self) -> bool:
        return self.changes_training and self.ema

    @property
    def zeroes_late(self) -> bool:
        return self.user_hooks and not self.steps_itself

    @property
    def pending_gradients(self) -> bool:
        return self.accumulates or self.steps_itself

    # Data

    drop_last = Written("data.drop_last")
    shuffle_set = Written("data.shuffle")
    groups = Written("data.group_by")
    workers = On("data.workers")

    @property
    def joins_train_sets(self) -> bool:
        return len(list(self.spec["data.train"])) > 1

    @property
    def own_val_set(self) -> bool:
        """The built-in datasets take their labels from training."""
        return any(part.is_call for part in self.spec["data.val"])

    @property
    def own_test_set(self) -> bool:
        parts = self.spec["data.test"] or self.spec["data.val"]
        return any(part.is_call for part in parts)

    @property
    def shares_classes(self) -> bool:
        return self.box_datasets or self.named_datasets

    @property
    def lists_files(self) -> bool:
        """Two tables, or two lists of YOLO's, may name the same image."""
        return bool(self.datasets_of("csv", "yolo"))

    @property
    def further_sets(self) -> bool:
        return self.evaluates and self.spec["data.val_sets"].exists

    @property
    def tests_further_sets(self) -> bool:
        return self.further_sets and not self.spec["data.test"]

    @property
    def own_order(self) -> bool:
        return self.groups or self.balances or self.spec["data.sampler"].exists

    @property
    def collate_name(self) -> str:
        """Empty for a function of the user's."""
        node = self.spec["data.collate"]
        if node:
            return "" if node.is_call else str(node.value)
        if self.detects:
            return "list"
        return "pictures" if self.may_find_boxes and not self.trains else "stack"

    @property
    def may_find_boxes(self) -> bool:
        """Whether the predictions on a folder of images can be boxes."""
        is_open = self.prediction_kind == "any" and not self.spec["eval.type"]
        is_wanted = self.detects or is_open
        return self.pictures and is_wanted and not self.selects_inputs

    selects_inputs = Written("select.inputs")

    @property
    def names_files(self) -> bool:
        """Whether images are written under their samples' names."""
        return self.pictures or self.picks_worst

    @property
    def stacks_samples(self) -> bool:
        return self.collate_name == "stack"

    @property
    def shares_collate(self) -> bool:
        """Whether evaluation data goes through the user's function for training batches."""
        return self.trains and not (self.spec["data.val_collate"] or self.collate_name)

    @property
    def own_val_collate(self) -> bool:
        return (self.spec["data.val_collate"] or self.spec["data.collate"]).is_call

    # Hooks and logs

    trackers = On("log.to")

    @property
    def ema(self) -> bool:
        return bool(self.hooks("ema"))

    @property
    def mmengine_hooks(self) -> bool:
        return self.user_hooks and self.mmengine_training

    @property
    def early_stopping(self) -> bool:
        return bool(self.hooks("early_stopping"))

    @property
    def visuals(self) -> bool:
        return bool(self.hooks("visual"))

    @property
    def tells_epoch(self) -> bool:
        return bool(self.hooks("set_epoch"))

    # Checkpoints

    keep = Written("checkpoint.keep")
    meta = Written("checkpoint.meta")
    saves_in_background = On("checkpoint.async")
    trainable_only = On("checkpoint.trainable_only")

    @property
    def skips_weights(self) -> bool:
        return any(node["skip"] for node in self.spec["load_from"])

    @property
    def loads_safetensors(self) -> bool:
        paths = [str(node["path"].value) for node in self.spec["load_from"]]
        return any(path.endswith(".safetensors") for path in paths)

    @property
    def takes_weights(self) -> bool:
        return any(node["take"] for node in self.spec["load_from"])

    @property
    def decides_on_loss(self) -> bool:
        """Whether the spec says if the parameters of `loss` train."""
        return any(node["include_loss"] for node in self.optimizers)

    @property
    def downloads(self) -> bool:
        paths = [str(node["path"].value) for node in self.spec["load_from"]]
        return any(path.startswith(("http://", "https://")) for path in paths)

    @property
    def loads_parts(self) -> bool:
        node = self.spec["load_from"]
        return isinstance(node.value, list) or bool(node["take"] or node["into"])

    @property
    def loads_before_testing(self) -> bool:
        """Whether a test needs the initial weights too."""
        return self.trainable_only or (self.loads_parts and not self.trains)

    @property
    def tests_loss_parameters(self) -> bool:
        return self.trains_loss and "loss" in self.kinds

    @property
    def defines_initial_weights(self) -> bool:
        """Whether the script has a `load_initial_weights`, and something calls it."""
        builds_again = {"safetensors", "pretrained"} & {
            *(self.spec["export"].plain() or ())
        }
        needs_base = builds_again and self.spec["load_from"].exists
        return self.loads_parts or self.trainable_only or bool(needs_base)

    @property
    def may_test_initial_weights(self) -> bool:
        return self.loads_before_testing and not self.trains

    @property
    def best(self) -> bool:
        return self.evaluates and self.spec["eval.save_best"].exists

    @property
    def save_intervals(self) -> list[Node]:
        extras = [hook["every"] for hook in self.hooks("checkpoint")]
        return [self.spec["checkpoint.every"], *extras]

    @property
    def chooses_parameters(self) -> bool:
        """Whether the optimizers may leave some of the model out."""
        return self.several_optimizers or self.own_optimizer

    @property
    def own_optimizer(self) -> bool:
        return any(node.is_call for node in self.optimizers)

    @property
    def saves_between_epochs(self) -> bool:
        """Whether no evaluation or save is ever due inside an epoch."""
        intervals = [self.spec["eval.every"], *self.save_intervals]
        by_epoch = all(unit_of(node) == "epochs" for node in intervals if node)
        return self.by_epoch and by_epoch

    @property
    def never_resumes(self) -> bool:
        return bool(self.spec["resume.from"].value == "never")

    @property
    def drops_optimizer(self) -> bool:
        wanted = self.spec["resume.optimizer"]
        return bool(wanted.parts) or not wanted.value

    # Evaluation

    @property
    def validates_first(self) -> bool:
        """Before any training."""
        at_zero = str(self.spec["eval.start"].value).split()[0] == "0"
        opens_with_val = (
            self.val_phases and self.spec["workflow"].plain()[0][0] == "val"
        )
        return (self.evaluates and at_zero) or opens_with_val

    @property
    def optional_predictions(self) -> bool:
        """A language model's logits are large, so they are written only on request."""
        return self.spec["eval.save_predictions"].written or "perplexity" in self.kinds

    @property
    def draws(self) -> bool:
        """Whether the first samples' predictions are written as images."""
        is_drawable = self.predicts and self.prediction_kind != "scores"
        is_drawable &= not self.picks_worst
        return is_drawable and is_on(self.spec["eval.save_images"])

    @property
    def evaluates_in_workflow(self) -> bool:
        return self.evaluates and self.val_phases

    @property
    def shows_metrics(self) -> bool:
        return self.user_hooks and self.evaluates

    @property
    def lockstep(self) -> bool:
        """Whether the ranks meet at each batch of an evaluation."""
        return self.sharded or (self.distributed and bool(self.user_metrics))

    @property
    def scores_whole_set(self) -> bool:
        return "dataset" in self.kinds

    @property
    def proven_outputs(self) -> bool:
        """Whether training has shown that batches and outputs have the right form."""
        is_plain = self.trains and self.uses_forward and self.supervised
        keys = ("loss", "eval.predict", "data.test")
        return is_plain and not (self.own_loss or any(self.spec[key] for key in keys))

    @property
    def counts_top1(self) -> bool:
        is_top1 = "accuracy" in self.kinds and not self.spec["eval.topk"].written
        return is_top1 and self.proven_outputs

    @property
    def missing_metrics(self) -> bool:
        """Whether a metric can be left without a value."""
        return self.val_phases or self.kinds != ["accuracy"] or bool(self.user_metrics)

    @property
    def uses_pycocotools(self) -> bool:
        return "coco" in self.kinds and self.spec["eval.library"].value == "pycocotools"

    @property
    def tests_strictly(self) -> bool:
        return self.trains or self.loads_parts or not self.skips_weights
