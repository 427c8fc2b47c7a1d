"""The length of the run, its devices, and where it starts."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specgen.importer.draft import Draft, Section, brief
from specgen.importer.values import as_setting
from specgen.language.diagnostics import Problem, SpecError

LOOPS = (
    "EpochBasedRunner",
    "IterBasedRunner",
    "EpochBasedTrainLoop",
    "IterBasedTrainLoop",
)
SYNC_BN_NAMES = ("SyncBN", "use_syncbn", "convert_syncbn")
SHARDING = ("FSDPStrategy", "MMFullyShardedDataParallel", "FullyShardedDataParallel")
REPLICATING = (
    "", "DDPStrategy", "SingleDeviceStrategy", "MMDistributedDataParallel",
    "DistributedDataParallel",
)  # fmt: skip


def carry_length(loop: Section, config: Section, draft: Draft) -> None:
    kind = loop.take_type()
    by_epoch = loop.take("by_epoch")
    older = {
        "epochs": config.first("total_epochs", "max_epochs"),
        "iters": config.first("total_iters", "max_iters"),
    }
    own = {"epochs": loop.take("max_epochs"), "iters": loop.take("max_iters")}
    lengths = own if any(own.values()) else older
    by_iter = "Iter" in kind or by_epoch is False or not lengths["epochs"]
    unit = "iters" if by_iter and lengths["iters"] else "epochs"
    length = lengths[unit]
    if isinstance(length, str) and "${" in length:
        message = f"the run's length is `{length}`, which only the project's own loader fills in"
        hint = "`${...}` is filled in for YAML files alone; merge the config with that loader first"
        raise SpecError(Problem(message, help=hint))
    if isinstance(length, str) or not length:
        where = "`runner`, `train_cfg`, `total_epochs` or `total_iters`"
        raise SpecError(
            Problem(f"the config gives no number for the run's length in {where}")
        )
    draft.set(unit, int(length) if length == int(length) else length)
    if kind == "CustomEpochBasedRunner":  # BEVFusion's, which only tells the epoch
        draft.add_hook("set_epoch")
    elif kind and kind not in LOOPS:
        draft.todo(unit, f"the loop `{kind}` has no counterpart; a plain one runs here")


def carry_workflow(config: Section, draft: Draft) -> None:
    workflow = config.take("workflow", [])
    if workflow == "train":
        return
    if isinstance(workflow, str) or any(p[0] not in ("train", "val") for p in workflow):
        draft.todo(
            "workflow",
            f"`workflow = {brief(workflow)}` has no counterpart; the script's `--test` tests",
        )
    elif any(phase[0] == "val" for phase in workflow):
        if "val" in draft.spec["data"]:
            draft.set("workflow", as_setting(workflow, "workflow", draft))
        else:
            draft.todo("workflow", f"`workflow = {brief(workflow)}` needs a `data.val`")


def carry_devices(config: Section, distribution: Section, draft: Draft) -> None:
    gpus = config.first("gpu_ids", "gpus")
    if isinstance(gpus, Mapping):
        gpus = gpus.get("train")
    if isinstance(gpus, (list, tuple, range)):
        gpus = len(gpus) if list(gpus) == list(range(len(gpus))) else list(gpus)
    draft.set("gpus", gpus or None)
    if (backend := distribution.take("backend")) not in (None, "nccl"):
        draft.set("dist.backend", backend)
    draft.finish("dist", distribution, "port timeout")
    # Under a model that steps by itself, unused parameters are always allowed.
    if config.take("find_unused_parameters") and "optimizers" not in draft.spec:
        draft.set("dist.find_unused_parameters", True)
    # Forks have their own names, which may also be variables that hold a layer's type.
    switches = [name for name in SYNC_BN_NAMES if config.rest.get(name) is True]
    if any([wish := config.take("sync_bn"), config.take_all(switches)]):
        draft.set("dist.sync_bn", True)
    if isinstance(wish, Mapping) and wish.get("exclude"):
        draft.todo("dist", f"`sync_bn` converts every BatchNorm, despite {brief(wish)}")


def carry_parallelism(settings: Section, draft: Draft) -> None:
    """A strategy, or the wrapper around the model."""
    original = brief(settings.rest)
    kind = settings.take_type()
    if kind in SHARDING:
        draft.set("dist.mode", "fsdp")
        draft.note("dist", "Name your model's repeated blocks in `dist.shard`.")
    elif kind not in REPLICATING:
        draft.todo("dist", f"`{settings.name} = {original}` has no counterpart")
        return
    if settings.take("find_unused_parameters"):
        draft.set("dist.find_unused_parameters", True)
    if settings.take("sync_bn"):
        draft.set("dist.sync_bn", True)
    is_sharded = draft.spec.get("dist", {}).get("mode") == "fsdp"
    if not is_sharded and settings.take("broadcast_buffers"):
        draft.set("dist.broadcast_buffers", True)
    if settings.rest.get("model_wrapper"):
        carry_parallelism(settings.section("model_wrapper"), draft)
    carry_recomputing(settings, draft)
    settings.drop_unset()
    draft.finish("dist", settings, "gradient_as_bucket_view bucket_cap_mb")


def carry_recomputing(owner: Section, draft: Draft) -> None:
    if modules := owner.take("activation_checkpointing"):
        draft.todo(
            "dist",
            f"`{owner.path('activation_checkpointing')} = {brief(modules)}`: name those modules' classes in `dist.activation_checkpointing`, under `mode: fsdp`",
        )


def carry_strategy(config: Section, draft: Draft) -> None:
    runner = Section("", {"type": config.take("runner_type")}).take_type("Runner")
    if runner not in ("Runner", "FlexibleRunner"):
        draft.todo(
            draft.unit,
            f"`runner_type = {runner!r}` has no counterpart; a plain loop runs here",
        )
    if isinstance(name := config.rest.get("strategy"), str):
        config.rest["strategy"] = {"type": name}
    for key in ("strategy", "model_wrapper_cfg"):
        carry_parallelism(config.section(key), draft)
    carry_recomputing(config, draft)


def carry_path(key: str, path: Any, draft: Draft) -> bool:
    is_fetched = key == "load_from" and re.match("https?://", str(path))
    if re.match(r"[\w-]+://", str(path)) and not is_fetched:
        draft.todo(
            key.partition(".")[0], f"download {path} and name the file in `{key}`"
        )
        return False
    draft.set(key, as_setting(path, key, draft))
    return True


def last_checkpoint(folder: Any, draft: Draft) -> str | None:
    """Where mmengine goes on from, if a config says `resume` and names no file."""
    if folder and (pointer := Path(folder, "last_checkpoint")).is_file():
        return pointer.read_text("utf-8").strip()
    draft.note(
        "resume",
        "A script continues with its own run. To take over one of mmengine's, import with its checkpoint in `load_from`.",
    )
    return None


def carry_start(config: Section, is_engine: bool, draft: Draft) -> None:
    weights = config.take("load_from") or None
    saved = config.take("resume_from")
    config.take("auto_resume")  # A spec's default.
    folder = config.take("work_dir") or None
    if is_engine and config.take("resume"):
        saved = weights or last_checkpoint(folder, draft)
    keeps_optimizer = config.take("resume_optim", True)
    if saved and carry_path("resume.from", saved, draft):
        draft.set("resume.format", "mmengine" if is_engine else "mmcv")
        draft.set("resume.optimizer", None if keeps_optimizer else False)
        if folder and Path(saved).resolve().parent == Path(folder).resolve():
            folder = Path(folder, "resumed").as_posix()
            draft.note("work_dir", "The run that this takes over keeps its own folder.")
    elif weights:
        carry_path("load_from", weights, draft)
    draft.set("work_dir", as_setting(folder, "work_dir", draft))


def carry_randomness(settings: Section, speed: Section, draft: Draft) -> None:
    draft.set("seed", settings.take("seed"))
    benchmark = speed.take("cudnn_benchmark")
    if settings.take("deterministic"):
        draft.set("deterministic", True)
    elif benchmark:
        draft.set("cudnn_benchmark", True)


def carry_compile(config: Section, draft: Draft) -> None:
    if isinstance(config.rest.get("compile"), Mapping):
        options = config.section("compile")
        draft.set("compile", options.take("mode", True))
        draft.finish("compile", options)
    elif config.take("compile"):
        draft.set("compile", True)
