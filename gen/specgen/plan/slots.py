"""The script's expression for each `spec.` name of the runtime and the templates."""

import re
from dataclasses import dataclass

from specgen.checks.reaches import reaches
from specgen.language.nodes import Node
from specgen.plan.code import Code
from specgen.plan.data import Data
from specgen.plan.literals import literal
from specgen.plan.records import keeps_predictions, min_score
from specgen.plan.step import ignored_label
from specgen.plan.switches import Switches


@dataclass(frozen=True)
class Slots:
    """An empty slot is one that this script has no use for."""

    accumulate: str
    backend: str
    batch_size: str
    broadcast_buffers: str
    collate: str
    device_ids: str
    drop_last: str
    ema_copies: str
    ema_gamma: str
    ema_interval: str
    ema_momentum: str
    ema_warm_up: str
    expects_mmengine: str
    export_collate: str
    find_unused_parameters: str
    flags: str
    folder: str
    groups: str
    ignore_index: str
    ignored_label: str
    keep: str
    keeps_optimizer: str
    keeps_predictions: str
    keeps_workers: str
    least_overlap: str
    log_level: str
    log_name: str
    loss_scale: str
    meta: str
    min_score: str
    named_start: str
    output_key: str
    profiler_active: str
    profiler_wait: str
    profiler_warmup: str
    rates: str
    read_weights: str
    reseed: str
    schedule_reaches: str
    shuffle: str
    skip: str
    target_key: str
    timeout: str
    trackers: str
    unit: str
    val_batch_size: str
    val_collate: str
    val_keys: str
    val_workers: str
    wait_timeout: str
    white: str
    workflow: str
    # Functions that the runtime calls, and must not import.
    build_model: str = "build_model"
    connect_nodes: str = "connect_nodes"
    from_mmcv: str = "from_mmcv"
    guarded_settings: str = "guarded_settings"
    load_initial_weights: str = "load_initial_weights"
    loss: str = "build_loss()"
    validate: str = "validate"


def unguarded_flags(spec: Node, code: Code) -> str:
    """Those that a run may change when it resumes, with a warning."""
    guarded = " ".join(code.guarded.values())
    names = [
        n for n in sorted(spec.variables()) if not re.search(rf"\bargs\.{n}\b", guarded)
    ]
    entries = [
        f'"--{name.replace("_", "-")}": args.{name}' for name in ["load_from", *names]
    ]
    return f"{{{', '.join(entries)}}}"


def schedule_reaches(has: Switches, code: Code) -> str:
    entries = []
    for reach in reaches(has):
        if reach.needs_run:
            count = code.guarded[reach.key]
            count = (
                f"max({count}, default=0)"
                if isinstance(reach.node.value, list)
                else count
            )
            length = (
                "progress.epochs" if reach.unit == "epochs" else "progress.max_iters"
            )
            entries.append(f"{literal(reach.key)}: ({count}, {length})")
    return f"{{{', '.join(entries)}}}"


def weights_reader(has: Switches) -> str:
    paths = [str(node["path"].value) for node in has.spec["load_from"]]
    if any(path.endswith(".safetensors") for path in paths):
        return "read_safetensors"
    return "read_foreign_checkpoint"


def plan_slots(has: Switches, code: Code, data: Data) -> Slots:
    spec = has.spec

    def given(key: str, name: str = "") -> str:
        return code.value(key, name) if spec[key] else ""

    def hook_option(kind: str, name: str) -> str:
        hooks = has.hooks(kind)
        return code.hook_option(hooks[0], kind, name) if hooks else ""

    def by_job(**choices: str) -> str:
        *others, last = has.jobs
        options = [f"{literal(choices[job])} if args.{job} else " for job in others]
        return "".join(options) + literal(choices[last])

    subfolder = by_job(export="export", test="test", train="")
    pairs_boxes = has.detects and (has.picks_worst or "confusion" in has.kinds)
    trackers = "".join(
        f"{name}_tracker, " for name in sorted(spec["log.to"].plain() or ())
    )
    keeps = keeps_predictions(has, code)
    val_keys = [
        "data.val",
        *["data.val_collate"] * spec["data.val_collate"].exists,
        *(f"vars.{name}" for name in sorted(spec["data.val"].variables())),
    ]
    return Slots(
        accumulate=given("accumulate") if has.accumulates else "",
        backend=given("dist.backend", "BACKEND"),
        batch_size=given("data.batch_size"),
        broadcast_buffers=code.setting("dist.broadcast_buffers", "BROADCAST_BUFFERS"),
        collate=data.collate,
        device_ids=given("gpus") if has.listed_gpus else f"range({given('gpus')})",
        drop_last=code.setting("data.drop_last") if has.trains else "",
        ema_copies=hook_option("ema", "copies") if has.ema_copies else "",
        ema_gamma=hook_option("ema", "gamma") if has.ema_ramp else "",
        ema_interval=hook_option("ema", "interval"),
        ema_momentum=hook_option("ema", "momentum"),
        ema_warm_up="" if has.ema_ramp else hook_option("ema", "warm_up"),
        find_unused_parameters=given(
            "dist.find_unused_parameters", "FIND_UNUSED_PARAMETERS"
        ),
        expects_mmengine=str(has.resumes_mmengine),
        export_collate=(
            data.collate if has.exported_role == "train" else data.val_collate
        ),
        ignore_index=given("eval.ignore_index"),
        least_overlap=given("eval.iou") if "voc" in has.kinds else "0.5",
        min_score=min_score(code) if pairs_boxes else "",
        target_key=given("select.targets"),
        output_key=given("select.output"),
        white=given("eval.data_range") if has.scores_images else "1",
        flags=unguarded_flags(spec, code),
        groups=(
            "all_groups(run.optimizer)"
            if has.several_optimizers
            else "run.optimizer.param_groups"
        ),
        ignored_label=ignored_label(has),
        schedule_reaches=schedule_reaches(has, code),
        val_collate=data.val_collate,
        val_keys=f"{{{', '.join(map(literal, val_keys))}}}",
        folder=(
            f"args.work_dir, {subfolder}" if has.jobs != ["train"] else "args.work_dir"
        ),
        keep=given("checkpoint.keep"),
        keeps_optimizer=given("resume.optimizer"),
        keeps_predictions=f"({keeps})" if " " in keeps else keeps,
        keeps_workers=data.keeps_val_workers,
        reseed=data.reseed,
        log_level=given("log.level"),
        log_name=by_job(export="export.log", test="test.log", train="train.log"),
        loss_scale=given("fp16.loss_scale", "LOSS_SCALE"),
        meta=given("checkpoint.meta"),
        named_start=given("resume.from"),
        profiler_active=hook_option("profiler", "active"),
        profiler_wait=hook_option("profiler", "wait"),
        profiler_warmup=hook_option("profiler", "warmup"),
        rates="rates_by_name" if has.several_optimizers else "rates",
        read_weights=weights_reader(has),
        shuffle="" if spec["data.sampler"] else code.setting("data.shuffle"),
        skip="" if has.loads_parts else given("load_from.skip"),
        timeout=code.setting("dist.timeout", "TIMEOUT_SECONDS"),
        trackers=f"[{trackers.removesuffix(', ')}]",
        unit='"epoch"' if has.by_epoch else '"iter"',
        val_batch_size=data.val_batch_size,
        val_workers=data.workers,
        wait_timeout=code.setting("dist.wait_timeout", "WAIT_TIMEOUT_SECONDS"),
        workflow=given("workflow"),
    )
