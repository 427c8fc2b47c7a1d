"""Rules for devices and distribution."""

from specgen.nodes import Node
from specgen.rules.rule import STEP, Problems, Rule, conflict, idle, rule
from specgen.schema import section
from specgen.traits import Traits

RULES: list[Rule] = []


@rule(RULES, f"{STEP} dist fp16 bf16")
def options_fit_the_mode(spec: Node, traits: Traits) -> Problems:
    dist = spec["dist"]
    for key, rules in section("dist").items():
        if traits.mode not in rules.get("x-modes", [traits.mode]):
            yield from idle(dist, key, f"under `dist: {traits.mode}`", "dist.")
    if not traits.trains:
        keys = "find_unused_parameters broadcast_buffers sync_bn activation_checkpointing low_precision_params"
        yield from idle(dist, keys, "in a spec that only tests", "dist.")
    elif traits.mode == "ddp" and not traits.wraps_in_ddp:
        yield from idle(
            dist,
            "find_unused_parameters",
            "here: optimizers that take turns allow unused parameters",
            "dist.",
        )
    elif traits.sharded:
        if traits.takes_turns:
            hint = "use `dist: ddp`, or one loss for all optimizers"
            yield conflict(
                "under `fsdp`, optimizers cannot have their own `loss` or `every`",
                spec["optimizers"],
                dist["mode"],
                hint,
            )
        if dist["activation_checkpointing"].value is True and not dist["shard"]:
            yield conflict(
                "`activation_checkpointing: true` needs the classes in `shard`",
                dist["activation_checkpointing"],
                dist["mode"],
            )
        if not traits.half_type:
            yield from idle(
                dist, "low_precision_params", "without `fp16` or `bf16`", "dist."
            )


@rule(RULES, "dist gpus device")
def devices_fit_the_mode(spec: Node, traits: Traits) -> Problems:
    gpus = spec["gpus"]
    count = len(gpus.value) if isinstance(gpus.value, list) else gpus.value or 1
    if traits.mode == "none" and count > 1:
        yield conflict(
            "`dist: none` uses one device, but `gpus` names several",
            gpus,
            spec["dist.mode"],
            "use `dist: ddp` or `dist: dp`",
        )
    if traits.mode == "dp" and not gpus:
        yield conflict("`dist: dp` needs `gpus`", spec["dist.mode"], gpus)


@rule(RULES, "deterministic cudnn_benchmark")
def kernels_can_be_fixed(spec: Node, _: Traits) -> Problems:
    if spec["deterministic"].value and spec["cudnn_benchmark"].value:
        yield conflict(
            "`cudnn_benchmark` picks kernels by timing, which `deterministic` rules out",
            spec["cudnn_benchmark"],
            spec["deterministic"],
        )
