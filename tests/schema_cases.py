"""Each key of the schema, with two values and a spec in which it has an effect."""

from lab import BASE, VAL, call, changed, ref
from specgen.checks.wording import value_types
from specgen.language.nodes import Node, from_plain
from specgen.language.schema import kinds, resolve, root_schema

EVALUATED = changed(BASE, {"data__val": VAL, "eval": {"type": "accuracy"}})
DEFS = root_schema()["$defs"]
# Two values for each key whose type does not suggest any.
SAMPLES = {
    "script": ["plain", "full"],
    "torch": ["2.4", "2.5"],
    "deterministic": [True, "warn"],
    "every": ["7 iters", "8 iters"],
    "by_epoch": [False, True],
    "save_best": ["top1", "top2"],
    "metric": ["top1", "top2"],
    "names": [["inputs"], ["output"]],
    "images": ["photos", "scans"],
    "balance": [0.25, 0.5],
    "periods": [[7], [8]],
    "restart_weights": [[0.5], [0.25]],
    "ns_coefficients": [[1, 2, 3], [1, 2, 4]],
    "beta2_decay": [-0.5, -0.4],
    "d": [2, 3],
    "growth_factor": [3, 4],
    "total_steps": [70, 80],
    "time": [7, 8],
    "memory": ["7G", "8G"],
    "workflow": [[["train", 2], ["val", 1]], [["train", 3], ["val", 1]]],
    "meta": [{"a": 1}, {"a": 2}],
    "options": [{"qos": 1}, {"qos": 2}],
    "custom_keys": [{"a": {"lr_mult": 1}}, {"a": {"lr_mult": 2}}],
    "line_search_fn": ["strong_wolfe", "strong_wolfe"],
    "val_sets": [{"a": call("a.B", x=1)}, {"a": call("a.B", x=2)}],
    "with": [{"size": 1}, {"size": 2}],
    "values": [[0, 7], [0, 8]],
    "folds": [17, 18],
    "dynamic_intervals": [[[2, 3]], [[2, 4]]],
}
PAIRS = ("betas", "etas", "step_sizes", "range")
# What else a key needs in order to have an effect.
NEEDS = {
    "data.persistent_workers": {"data__workers": 1},
    "data.normalized": {"forward": "transformers", "eval": None, "data__val": None},
    "iters": {"epochs": None},
    "select.inputs": {"select__targets": "y"},
    "select.targets": {"select__inputs": "x"},
    "grad_clip.norm_type": {"grad_clip__max_norm": 1},
    "dist.activation_checkpointing": {"dist__mode": "fsdp", "dist__shard": ["Linear"]},
    "dist.low_precision_params": {"bf16": True, "dist__shard": ["Linear"]},
    "eval.evaluator": {"eval__type": "evaluator"},
    "dist.mode": {"gpus": 1},
    "eval.rule": {"eval__save_best": "top1"},
    "eval.save_best": {"eval__topk": [1, 2]},
    "eval.min_score": {"eval__type": "voc", "eval__save_images": True},
    "eval.ignore_index": {"eval__num_classes": 3},
    "eval.ensemble": {"eval__type": "psnr"},
    "eval.save_images.count": {"eval__type": "psnr"},
    "eval.save_images.pick": {"eval__type": "psnr", "eval__save_images__count": 3},
}
AROUND = {"include_loss": {"loss": call("a.Loss")}}
HOMES = {"images": "data__test", "holdout": "data__val"}
REFUSED = [("LBFGS", "include_loss"), ("plateau", "by_epoch")]
# Tested elsewhere, since they are the language or a whole block and not a value.
STRUCTURE = (
    "extends",
    "vars",
    "sweep",
    "optimizers",
    "hooks",
    "eval.type",
    "type",
    "policy",
    "paramwise_cfg",
)
HOLDOUT_SIZES = {"folds": {"fold": 0}, "fold": {"folds": 20}}
# Values that also decide whether some line is needed at all.
MORE_THAN_ONE_LINE = ("resume.optimizer", "data.persistent_workers")


def samples(key, rules):
    if key in SAMPLES:
        return SAMPLES[key]
    if key in PAIRS or "x-null-items" in rules:
        return [[0.25, 0.5], [0.25, 0.75]]
    if "enum" in rules:
        return [
            value
            for value in rules["enum"]
            if value not in (None, rules.get("default"))
        ][:1] + [rules.get("default", rules["enum"][1])]
    types = value_types(rules)
    if "array" in types and "integer" not in types and "items" in rules:
        item = resolve(rules["items"], Node(""))
        return [
            [value]
            for value in samples(
                "", item | {"default": (rules.get("default") or [None])[0]}
            )
            if value is not None
        ] * 2
    if types == ["boolean"] or "boolean" in types and "integer" not in types:
        return [not rules.get("default"), bool(rules.get("default"))]
    return (
        [7, 8]
        if "integer" in types
        else [0.25, 0.375] if "number" in types else ["first", "second"]
    )


def keys_below(properties, prefix):
    for key, schema in properties.items():
        block, path = resolve(schema, Node({})), f"{prefix}{key}"
        if (
            path in STRUCTURE
            or key in STRUCTURE[-3:]
            or ("x-kind" in block and not path.startswith("data."))
        ):
            continue
        if resolve(schema, from_plain(ref("a.b"))).get("x-call"):
            if key == "paramwise":
                yield from keys_below(block["properties"], f"{path}.")
            else:
                yield path, {}, [call("a.B", x=1), call("a.B", x=2)]
        elif "properties" in block:
            yield from keys_below(block["properties"], f"{path}.")
            yield from [(path, block, [7, 8])] * (key == "loss_scale")
        else:
            rules = resolve(schema, Node(""))
            yield path, rules, samples(key, rules)


def cases():
    """(id, a function from a value to a spec, the key's schema, two values)"""
    for path, rules, values in keys_below(root_schema()["properties"], ""):
        context = {"dist__mode": rules["x-modes"][0]} if "x-modes" in rules else {}
        context |= {"eval__type": rules["x-for"][0]} if "x-for" in rules else {}
        spec = changed(EVALUATED, context | NEEDS.get(path, {}))
        yield path, lambda value, spec=spec, path=path: changed(
            spec, {path.replace(".", "__"): value}
        ), rules, values
    homes = {
        "optimizer": "optimizer",
        "lr_schedule": "lr_schedule",
        "momentum_schedule": "momentum_schedule",
        "hook": "hooks",
        "dataset": "data__train",
    }
    for name, home in homes.items():
        for kind in kinds(DEFS[name]):
            block = {DEFS[name]["x-kind"]: kind}
            found = resolve(DEFS[name], from_plain(block))
            keys = list(keys_below(found["properties"], ""))
            own_home = HOMES.get(kind, home)
            block |= {
                key: values[0]
                for key, _, values in keys
                if key in found.get("x-required", ())
            }
            for key, rules, values in keys:
                needs = (
                    {"warmup": "linear", "warmup_iters": 3}
                    if key.startswith("warmup") and name != "hook" and kind != "YOLOX"
                    else {}
                )
                needs |= (
                    {"momentum": 0.5}
                    if key == "nesterov"
                    else {"weight_decay": 0.1} if "paramwise" in key else {}
                )
                if (kind, key) == ("ema", "gamma"):
                    needs["ramp"] = "exp"
                if kind == "holdout":
                    needs |= HOLDOUT_SIZES.get(key, {"fraction": 0.5})
                if kind == "YOLOX":
                    needs["warmup_iters"] = 3
                if key.endswith("convention"):
                    needs["paramwise"] = {"bias_decay_mult": 0}
                if key.endswith("layer_decay.layers"):
                    needs["paramwise"] = {"layer_decay": {"rate": 0.5}}
                if ("paramwise" in key and kind != "SGD") or (kind, key) in REFUSED:
                    continue

                def make(value, block=block | needs, key=key, home=own_home):
                    own = changed(block, {key.replace(".", "__"): value})
                    return changed(
                        EVALUATED,
                        AROUND.get(key, {})
                        | {
                            "eval__topk": [1, 2],
                            home: [own] if home == "hooks" else own,
                        },
                    )

                yield f"{name}.{kind}.{key}", make, rules, values
