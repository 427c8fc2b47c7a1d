"""What a script holds: the names that `has.` stands before, in templates and runtime."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from specgen.checks.reaches import reaches
from specgen.checks.torch_versions import SINCE, Version, oldest_torch
from specgen.checks.traits import (
    Traits,
    is_normalized,
    is_on,
    is_scheduler,
    looks_like_stream,
    may_have_scales,
    unit_of,
)
from specgen.language.nodes import Node


def has_epoch_intervals(spec: Node) -> bool:
    intervals = [spec[f"{key}.every"] for key in ("eval", "checkpoint", "log")]
    intervals += [hook["every"] for hook in spec["hooks"] if not hook.is_call]
    intervals += [rule["until"] for rule in spec["freeze"]]
    intervals += [node["every"] for node in spec.walk() if is_scheduler(node)]
    warm_ups = any(node["warmup_by_epoch"].value for node in spec.walk())
    warm_ups |= any(
        phase["smooth"].value
        for key in ("lr", "momentum")
        for phase in spec[f"{key}_schedule"]
    )
    return warm_ups or any(unit_of(node) == "epochs" for node in intervals)


def is_torchvisions(dataset: Node) -> bool:
    """Those are read by index, a sample at a time."""
    return str(dataset.callee.value).startswith("torchvision.datasets.")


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
    log_level = Written("log.level")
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
    def exported_role(self) -> str:
        """The dataset on which an export is checked."""
        return "val" if self.validates else "test" if self.tests else "train"

    @property
    def exports_graphs(self) -> bool:
        return any(node.value in ("torch", "onnx") for node in self.spec["export"])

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

    @property
    def mmcv_data(self) -> bool:
        return self.collate_name == "mmcv"

    default_scope = Written("default_scope")
    gpus = Written("gpus")
    own_backend = Written("dist.backend")
    meta_init = On("dist.meta_init")
    unused_parameters_set = Written("dist.find_unused_parameters")

    @property
    def listed_gpus(self) -> bool:
        return isinstance(self.spec["gpus"].value, list)

    @property
    def device_ids(self) -> bool:
        """Whether the spec says which devices one process uses."""
        return self.listed_gpus or (self.gpus and not self.distributed)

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
    def reopens_window(self) -> bool:
        finds_unused = is_on(self.spec["dist.find_unused_parameters"])
        return self.skips_syncs and (finds_unused or self.broadcasts_buffers)

    @property
    def keeps_wrapper(self) -> bool:
        return self.reopens_window or (self.sharded and self.validates)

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
        """Whether the parameters that train can change as the run goes on."""
        return self.may_unfreeze or self.thaws

    @property
    def rewraps(self) -> bool:
        return self.changes_training and self.wraps_in_ddp

    @property
    def moves_builders(self) -> bool:
        return self.own_loss or self.spec["data.batch_transform._target_"].exists

    @property
    def lr_scales(self) -> bool:
        return any(map(may_have_scales, self.optimizers))

    @property
    def schedulers(self) -> bool:
        return any(map(is_scheduler, self.lr_schedules))

    @property
    def plateau(self) -> bool:
        return bool(self.plateaus)

    @property
    def ema_follows(self) -> bool:
        return self.may_unfreeze and self.ema

    @property
    def open_ended_schedule(self) -> bool:
        """Whether only the run can tell that a schedule's counts are reached."""
        return any(reach.needs_run for reach in reaches(self))

    @property
    def zeroes_late(self) -> bool:
        return self.user_hooks and not self.steps_itself

    @property
    def pending_gradients(self) -> bool:
        return self.accumulates or self.steps_itself

    def has_rule(self, *names: str) -> bool:
        return any(
            node["paramwise"][name] for node in self.optimizers for name in names
        )

    @property
    def custom_keys(self) -> bool:
        return self.has_rule("custom_keys")

    @property
    def bypass_duplicate(self) -> bool:
        return self.has_rule("bypass_duplicate")

    @property
    def convolution_rules(self) -> bool:
        """A depthwise convolution's bias does not take `bias_decay_mult`."""
        return self.has_rule(
            "dwconv_decay_mult", "dcn_offset_lr_mult", "bias_decay_mult"
        )

    # Data

    drop_last = Written("data.drop_last")
    shuffle_set = Written("data.shuffle")
    groups = Written("data.group_by")
    workers = On("data.workers")

    @property
    def own_order(self) -> bool:
        return self.groups or self.spec["data.sampler"].exists

    @property
    def wraps_round(self) -> bool:
        """Whether an epoch can need more indices than its order has."""
        return self.distributed or self.groups

    reseeds = Written("data.reseed")

    @property
    def counts_epochs(self) -> bool:
        return self.by_epoch or has_epoch_intervals(self.spec)

    def may_be_stream(self, role: str, is_usual: bool = False) -> bool:
        """Where streams are not usual, `data.split` or the dataset's call must tell."""
        parts = list(self.spec[f"data.{role}"])
        is_own = len(parts) == 1 and parts[0].is_call and not is_torchvisions(parts[0])
        is_told = is_usual or self.spec["data.split"].exists
        return is_own and (is_told or looks_like_stream(parts[0]))

    @property
    def may_stream(self) -> bool:
        is_open = self.trains and not self.own_order
        return is_open and self.may_be_stream("train", not self.counts_epochs)

    @property
    def may_score_streams(self) -> bool:
        return self.may_be_stream("test") or (
            self.validates and self.may_be_stream("val")
        )

    @property
    def may_stream_batchwise(self) -> bool:
        return self.val_phases and not self.by_epoch and self.may_be_stream("val")

    @property
    def splits_itself(self) -> bool:
        return bool(self.spec["data.split"].value == "dataset")

    @property
    def compares_streams(self) -> bool:
        return self.distributed and not self.spec["data.split"]

    @property
    def may_load_batches(self) -> bool:
        return any(d.is_call and not is_torchvisions(d) for d in self.datasets)

    @property
    def takes_ready_batches(self) -> bool:
        """Whether all that `__getitems__` gives goes to a function of the user's."""
        return self.own_val_collate and not (self.trains and self.collate_name)

    @property
    def joins_datasets(self) -> bool:
        roles = ("train", "val", "test")
        return any(list(self.spec[f"data.{role}"])[1:] for role in roles)

    @property
    def val_loader(self) -> bool:
        return self.workers or self.reseeds

    @property
    def loader(self) -> bool:
        return self.val_loader or self.own_order or self.may_stream

    @property
    def loads_ahead(self) -> bool:
        """Whether nothing can change the dataset between epochs, so no worker waits."""
        wish = self.spec["data.persistent_workers"]
        stay = not wish or (wish.value and not wish.parts)
        return self.workers and stay and not (self.user_hooks or self.tells_epoch)

    @property
    def may_lack_workers(self) -> bool:
        return not self.workers

    @property
    def collate_name(self) -> str:
        """Empty for a function of the user's."""
        node = self.spec["data.collate"]
        is_open = self.may_find_boxes and not self.trains
        default = "list" if self.detects else "pictures" if is_open else "stack"
        return "" if node.is_call else node.value or default

    @property
    def may_find_boxes(self) -> bool:
        """Whether the predictions on a folder of pictures can be boxes."""
        is_open = self.prediction_kind == "any" and not self.spec["eval.type"]
        is_wanted = self.detects or is_open
        return self.pictures and is_wanted and not self.selects_inputs

    selects_inputs = Written("select.inputs")

    @property
    def selects_targets(self) -> bool:
        return isinstance(self.spec["select.targets"].value, str)

    @property
    def selects_output(self) -> bool:
        return self.spec["select.output"].exists and not self.spec["eval.predict"]

    @property
    def names_files(self) -> bool:
        """Whether pictures are written under their samples' names."""
        return self.pictures or self.picks_worst

    @property
    def stacks_samples(self) -> bool:
        return self.collate_name == "stack"

    @property
    def shares_collate(self) -> bool:
        """Whether held-out data goes through the user's function for training batches."""
        return self.trains and not (self.spec["data.val_collate"] or self.collate_name)

    @property
    def own_val_collate(self) -> bool:
        return (self.spec["data.val_collate"] or self.spec["data.collate"]).is_call

    @property
    def normalizes_pixels(self) -> bool:
        return not any(map(is_normalized, self.datasets))

    # Hooks and logs

    trackers = On("log.to")

    @property
    def ema(self) -> bool:
        return bool(self.hooks("ema"))

    @property
    def ema_buffers(self) -> bool:
        return any(hook["buffers"].value for hook in self.hooks("ema"))

    @property
    def ema_copies(self) -> bool:
        return any(hook["copies"] for hook in self.hooks("ema"))

    @property
    def ema_ramp(self) -> bool:
        return any(hook["ramp"] for hook in self.hooks("ema"))

    @property
    def ema_falls_exponentially(self) -> bool:
        return any(hook["ramp"].value == "exp" for hook in self.hooks("ema"))

    @property
    def mmcv_hooks(self) -> bool:
        is_named = any(map(self.is_mmcv_hook, self.spec["hooks"]))
        return self.user_hooks and is_named and not self.mmengine_training

    @property
    def mmengine_hooks(self) -> bool:
        return self.user_hooks and self.mmengine_training

    @property
    def project_hooks(self) -> bool:
        """Whether hooks may expect the runner of mmcv or mmengine."""
        return self.mmcv_hooks or self.mmengine_hooks

    @property
    def guards_rates(self) -> bool:
        return self.project_hooks and any(self.lr_schedules)

    @property
    def early_stopping(self) -> bool:
        return bool(self.hooks("early_stopping"))

    @property
    def profiler(self) -> bool:
        return bool(self.hooks("profiler"))

    @property
    def visuals(self) -> bool:
        return bool(self.hooks("visual"))

    @property
    def tells_epoch(self) -> bool:
        return bool(self.hooks("set_epoch"))

    @property
    def optional_rates(self) -> bool:
        """Whether the optimizer may lack a rate or a momentum."""
        usual = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop")
        return any(n.is_call or n["type"].value not in usual for n in self.optimizers)

    # Checkpoints

    keep = Written("checkpoint.keep")
    meta = Written("checkpoint.meta")
    saves_in_background = On("checkpoint.async")
    trainable_only = On("checkpoint.trainable_only")

    @property
    def skips_weights(self) -> bool:
        return any(node["skip"] for node in self.spec["load_from"])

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
    def reads_meta(self) -> bool:
        """Whether a script wants more of a weight file than its weights."""
        names_classes = self.built_in_datasets or self.pictures or self.exports
        return names_classes or self.tests_loss_parameters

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
    def may_detect_background(self) -> bool:
        """torchvision's RetinaNet and FCOS score label 0 too, though they count from 1."""
        names = (str(node.callee.value) for node in self.spec["model"].walk())
        return any(re.search("retinanet|fcos", name.lower()) for name in names)

    @property
    def chooses_parameters(self) -> bool:
        """Whether the optimizers may leave some of the model out."""
        return self.several_optimizers or self.own_optimizer

    @property
    def foreign_loss(self) -> bool:
        """Whether `loss` may have parameters: torch's classes named `...Loss` have none."""
        target = str(self.spec["loss._target_"].value or "")
        is_plain = re.fullmatch(r"torch\.nn\.(?!Linear|Adaptive)\w+Loss", target)
        is_decided = any(node["include_loss"] for node in self.optimizers)
        return self.own_loss and not (is_plain or is_decided)

    @property
    def own_optimizer(self) -> bool:
        return any(node.is_call for node in self.optimizers)

    @property
    def saves_by_epoch(self) -> bool:
        """Whether a save at an epoch's end is named after the epoch."""
        every = self.spec["checkpoint.every"]
        return unit_of(every) == "epochs" or (
            self.by_epoch and (not every or unit_of(every) == "minutes")
        )

    @property
    def saves_between_epochs(self) -> bool:
        """Whether no evaluation or save is ever due inside an epoch."""
        intervals = [self.spec["eval.every"], *self.save_intervals]
        by_epoch = all(unit_of(node) == "epochs" for node in intervals if node)
        return self.by_epoch and by_epoch

    @property
    def unnumbered_saves(self) -> bool:
        return self.best or self.sharded

    @property
    def never_resumes(self) -> bool:
        return bool(self.spec["resume.from"].value == "never")

    @property
    def named_start(self) -> bool:
        return self.spec["resume.from"].value not in ("auto", "never")

    @property
    def resumes_mmcv(self) -> bool:
        """Whether a named checkpoint is mmcv's or mmengine's."""
        return bool(self.spec["resume.format"].value != "specgen")

    @property
    def resumes_mmengine(self) -> bool:
        return bool(self.spec["resume.format"].value == "mmengine")

    @property
    def drops_optimizer(self) -> bool:
        wanted = self.spec["resume.optimizer"]
        return bool(wanted.parts) or not wanted.value

    @property
    def repeats_rates(self) -> bool:
        """Whether the optimizer's settings in a checkpoint are not restored, and differ."""
        return self.validates and any(self.schedules) and not self.user_hooks

    # Evaluation

    @property
    def validates_first(self) -> bool:
        """Before any training."""
        at_zero = str(self.spec["eval.start"].value).split()[0] == "0"
        opens_with_val = (
            self.val_phases and self.spec["workflow"].plain()[0][0] == "val"
        )
        return (self.evaluates and at_zero) or opens_with_val

    optional_predictions = Written("eval.save_predictions")

    @property
    def draws(self) -> bool:
        """Whether the first samples' predictions are written as pictures."""
        is_drawable = self.predicts and self.prediction_kind != "scores"
        is_drawable &= not self.picks_worst
        return is_drawable and is_on(self.spec["eval.save_images"])

    @property
    def draws_in_training(self) -> bool:
        """Whether an evaluation makes a test's records, for their pictures."""
        return self.draws and self.trains and self.prediction_kind != "boxes"

    @property
    def may_drop_records(self) -> bool:
        is_for_pictures = self.draws and self.prediction_kind != "boxes"
        return is_for_pictures and (self.trains or self.optional_predictions)

    @property
    def evaluates_in_workflow(self) -> bool:
        return self.evaluates and self.val_phases

    @property
    def shows_metrics(self) -> bool:
        return self.user_hooks and self.evaluates

    @property
    def shares_buffers(self) -> bool:
        return self.distributed and self.trains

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
        return is_plain and not any(self.spec[key] for key in keys)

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
