"""The space of options, for the sweep over pairs and the kill test."""

import random

from allpairspy import AllPairs

from lab import BASE, VAL, call, changed, ref

SGD, ADAM = {"type": "SGD", "lr": 0.05, "momentum": 0.9}, {"type": "AdamW", "lr": 0.01}
HEAD, BODY = ref("toys.models.head_loss"), ref("toys.models.body_loss")
WARM = {"warmup": "linear", "warmup_iters": 3}
RULES = {"norm_decay_mult": 0, "custom_keys": {"head": {"lr_mult": 2}}}
LAYERS = {"rate": 0.5, "layers": ["body.0", "body.2"]}
RESTARTS = call("torch.optim.lr_scheduler.CosineAnnealingWarmRestarts", T_0=4)
PREDICT = ref("toys.models.predict_scores")


def model(name):
    return call(f"toys.models.{name}", noisy=True)


def evaluation(**options):
    return {"data__val": VAL, "eval": {"predict": PREDICT} | options}


def hook(**options):
    return {"hooks": [options]}


AXES = {
    "length": {"epochs": {}, "iters": {"epochs": None, "iters": 11}},
    "optimizer": {
        "sgd": {"optimizer": SGD},
        "paramwise": {"optimizer": ADAM | {"paramwise": RULES}},
        "target": {"optimizer": call("torch.optim.RMSprop", lr=0.01, momentum=0.5)},
        "function": {"optimizer": SGD | {"paramwise": ref("toys.models.two_groups")}},
        "layers": {"optimizer": ADAM | {"paramwise": {"layer_decay": LAYERS}}},
    },
    "step": {
        "supervised": {"model": model("Net")},
        "loss": {
            "model": model("Net"),
            "loss": call("torch.nn.CrossEntropyLoss", label_smoothing=0.1),
        },
        "learned_loss": {
            "model": model("Net"),
            "loss": call("toys.recipes.Tempered"),
            "optimizer__include_loss": True,
        },
        "loss_dict": {"model": model("LossNet"), "forward": "loss_dict"},
        "train_step": {"model": model("StepNet"), "forward": "train_step"},
        "function": {
            "model": model("Net"),
            "forward": call("toys.models.make_process", scale=2),
        },
        "shared_loss": {
            "model": model("Net"),
            "optimizer": None,
            "optimizers": {"head": SGD, "body": ADAM},
        },
        "turns": {
            "model": model("Net"),
            "optimizer": None,
            "optimizers": {
                "head": SGD | {"loss": HEAD},
                "body": ADAM | {"loss": BODY, "every": "2 iters"},
            },
        },
        "steps_itself": {
            "model": model("Pair"),
            "forward": "train_step",
            "optimizer": None,
            "optimizers": {"head": SGD, "body": ADAM},
        },
    },
    "dist": {
        "ddp": {},
        "none": {"dist": "none"},
        "dp": {"dist": "dp", "gpus": 2},
        "fsdp": {"dist": {"mode": "fsdp", "shard": ["Linear"]}},
        "ddp_options": {
            "dist": {"broadcast_buffers": True, "sync_bn": True},
            "gpus": [0, 1],
        },
    },
    "precision": {
        "fp32": {},
        "fp16": {"fp16": True},
        "fixed": {"fp16": {"loss_scale": 512}},
        "bf16": {"bf16": True},
    },
    "accumulate": {"no": {}, "yes": {"accumulate": 3}},
    "clip": {"no": {}, "yes": {"grad_clip": 0.5}},
    "schedule": {
        "none": {},
        "cosine": {
            "lr_schedule": {"policy": "CosineAnnealing", "min_lr_ratio": 0.1} | WARM
        },
        "one_cycle": {
            "lr_schedule": {"policy": "OneCycle", "max_lr": 0.05},
            "momentum_schedule": "OneCycle",
        },
        "function": {"lr_schedule": ref("toys.models.halving"), "auto_scale_lr": 8},
        "object": {"lr_schedule": {"scheduler": RESTARTS, "every": "1 iter"}},
        "plateau": {"lr_schedule": {"policy": "plateau", "patience": 0, "mode": "min"}},
    },
    "data": {
        "plain": {},
        "workers": {"data__workers": 1, "data__drop_last": True},
        "grouped": {"data__group_by": ref("toys.data.thirds")},
        "transformed": {"data__batch_transform": ref("toys.recipes.jitter")},
        "sampler": {"data__sampler": call("torch.utils.data.RandomSampler")},
        "reseeded": {"data__reseed": ref("toys.streams.reseed"), "data__workers": 2},
        "stream": {
            "data__train": call("toys.data.Stream", size=24),
            "data__split": "script",
        },
        "parts": {
            "data__train": call("toys.data.OwnPart", size=24),
            "data__split": "dataset",
            "data__workers": 2,
        },
        "joined": {
            "data__train": [call("toys.data.Points", size=12, noisy=True)] * 2,
            "data__collate": ref("toys.data.doubled_collate"),
        },
    },
    "eval": {
        "none": {},
        "accuracy": evaluation(type="accuracy", save_best="top1"),
        "loss": evaluation(
            type=["loss", "accuracy"], every="4 iters", start=0, save_best="auto"
        ),
        "metric": evaluation(type=ref("toys.hooks.hit_rate")),
        "confusion": evaluation(type="confusion", every="3 iters"),
        "stopping": evaluation(type="accuracy", every="2 iters")
        | {"hooks": [{"type": "early_stopping", "patience": 3}]},
    },
    "workflow": {
        "none": {},
        "val": {"data__val": VAL, "workflow": [["train", 2], ["val", 1]]},
    },
    "hooks": {
        "none": {},
        "ema": hook(type="ema", momentum=0.3),
        "ema_buffers": hook(type="ema", momentum=0.3, buffers=True),
        "evaluated": {"hooks": [call("toys.recipes.AfterEvaluation")]},
        "user": {
            "hooks": [
                call("toys.hooks.Drifting"),
                {"type": "empty_cache", "priority": "HIGH"},
            ]
        },
        "set_epoch": {
            "hooks": ["set_epoch", {"type": "checkpoint", "every": "5 iters"}]
        },
    },
    "saving": {
        "default": {},
        "keep": {"checkpoint": {"every": "2 iters", "keep": 2, "meta": {"by": "test"}}},
        "async": {"checkpoint": {"every": "3 iters", "async": True}},
        "minutes": {"checkpoint": "0.001 minutes", "log": "1 epoch"},
    },
    "other": {
        "none": {},
        "freeze": {"freeze": ["body.2"]},
        "thaw": {"freeze": {"names": "body.2", "until": "4 iters", "eval": True}},
        "small": {"freeze": ["body.0"]},
        "switches": {"deterministic": True, "channels_last": True, "tf32": False},
        "slurm": {"slurm": {"time": 5}},
    },
}


# These need `script: full`.
FULL_ONLY = {
    "step": ["learned_loss"],
    "dist": ["fsdp"],
    "data": ["reseeded", "stream", "parts"],
    "eval": ["confusion"],
    "saving": ["async", "minutes"],
    "other": ["small", "slurm"],
}
PLAIN_ONLY = {  # The table of the full form has these in other combinations.
    "step": {"own_turns": AXES["step"]["turns"] | {"optimizers__body__every": None}},
    "dist": {"unused": {"dist": {"find_unused_parameters": True}}},
    "data": {"in_order": {"data__shuffle": False, "data__val_batch_size": 3}},
    "hooks": {"quitting": {"hooks": [call("toys.hooks.Quitter", at=5)]}},
    "saving": {"epochs": {"checkpoint": {"every": "2 epochs", "keep": 1}}},
}
PLAIN_AXES = {
    axis: {
        name: changes
        for name, changes in (options | PLAIN_ONLY.get(axis, {})).items()
        if name not in FULL_ONLY.get(axis, ())
    }
    for axis, options in AXES.items()
}


def combine(choices):
    """The spec for one choice on each axis."""
    spec, hooks = (
        changed(
            BASE,
            {
                "data__train": call("toys.data.Points", size=24, noisy=True),
                "log": "2 iters",
            },
        ),
        [],
    )
    for axis, choice in choices.items():
        spec = changed(spec, (AXES[axis] | PLAIN_AXES[axis])[choice])
        hooks += spec.pop("hooks", [])
    if choices["other"] == "small":
        saving = spec.get("checkpoint", {})
        saving = saving if isinstance(saving, dict) else {"every": saving}
        spec["checkpoint"] = saving | {"trainable_only": True}
    return spec | ({"hooks": hooks} if hooks else {})


def is_allowed(choices):
    """False for the combinations that specgen refuses on purpose."""
    step, dist = choices.get("step"), choices.get("dist")
    if choices.get("schedule") == "plateau" and choices.get("eval") in (
        "none",
        "metric",
    ):
        return False
    if step == "learned_loss" and dist == "fsdp":
        return False
    if step == "steps_itself":
        free = choices.get("precision") in (None, "fp32", "bf16") and dist not in (
            "dp",
            "fsdp",
        )
        return free and "yes" not in (choices.get("accumulate"), choices.get("clip"))
    return dist != "fsdp" or (step != "turns" and choices.get("other") != "switches")


def is_allowed_in_plain(choices):
    in_windows = choices.get("accumulate") == "yes"
    is_scaled = choices.get("precision") in ("fp16", "fixed")
    is_by_hand = choices.get("step") in ("turns", "own_turns", "steps_itself")
    if is_by_hand and choices.get("dist") == "unused":
        return False
    if choices.get("step") == "turns" and (in_windows or is_scaled):
        return False
    return is_allowed(choices)


TABLES = {"full": (AXES, is_allowed), "plain": (PLAIN_AXES, is_allowed_in_plain)}


def all_pairs(form="full"):
    axes, allows = TABLES[form]
    rows = AllPairs(
        [list(options) for options in axes.values()],
        filter_func=lambda row: allows(dict(zip(axes, row, strict=False))),
    )
    return [dict(zip(axes, row, strict=True)) for row in rows]


def draw(seed, form="full"):
    axes, allows = TABLES[form]
    generator = random.Random(seed)
    while True:
        choices = {axis: generator.choice(list(own)) for axis, own in axes.items()}
        if allows(choices):
            return choices


def ranks_for(choices, wanted):
    return 1 if choices["dist"] in ("none", "dp") else wanted


# A simulated GPU has no kernels of `sync_bn`, and neither copies nor shards a model.
NEED_REAL_DEVICES = {"dp", "fsdp", "ddp_options"}


def one_of_each(form):
    """A few rows that hold every other option."""
    table, allows = TABLES[form]
    axes = {k: [o for o in v if o not in NEED_REAL_DEVICES] for k, v in table.items()}
    for number in range(max(map(len, axes.values()))):
        row = {axis: own[number % len(own)] for axis, own in axes.items()}
        if not allows(row):
            row |= {"precision": "fp32", "accumulate": "no", "clip": "no"}
        if not allows(row):
            row |= {"eval": "accuracy"}
        yield row if allows(row) else row | {"dist": "ddp"}


ONE_OF_EACH = list(one_of_each("full"))
PLAIN_ONE_OF_EACH = list(one_of_each("plain"))
