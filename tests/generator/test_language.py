"""Calls, vars, short forms and `extends`."""

import json
import runpy
import sys

import pytest

from lab import BASE, VAL, call, ref
from specgen.checks.experiment import load_experiment
from specgen.language.calls import ImportPath, split_path


def built(lab, model, flags=(), monkeypatch=None, **changes):
    """What the script's `build_model` returns."""
    script = runpy.run_path(str(lab.script(model=model, **changes).path))
    if monkeypatch:
        monkeypatch.setattr(sys, "argv", ["train.py", *flags])
        script["make_parser"]().parse_args(namespace=script["args"])
    return script["build_model"]()


def resolved(lab, *layers):
    for number, layer in enumerate(layers):
        base = {"extends": f"layer{number - 1}.yaml"} if number else {}
        path = lab.write(f"layer{number}.yaml", json.dumps(base | layer))
    return load_experiment(path).spec


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("torchvision.models.resnet18", ("torchvision.models", "resnet18", ())),
        (
            "transformers.AutoModel.from_pretrained",
            ("transformers", "AutoModel", ("from_pretrained",)),
        ),
        ("PIL.Image.open", ("PIL", "Image", ("open",))),
        ("My.Models:registry.build", ("My.Models", "registry", ("build",))),
    ],
)
def test_a_path_is_split_by_its_spelling(path, expected):
    assert split_path(path) == ImportPath(*expected)


def test_calls_nest_at_any_depth(lab):
    inner = call("fractions.Fraction", _args_=[1, 3])
    options = {
        "type": "plain",
        "none": None,
        "deep": {"list": [inner]},
        "class": ref("math.pi"),
        "odd-key": 1,
    }
    value = built(
        lab,
        call(
            "builtins.dict",
            later=call("builtins.int", _partial_=True, base=2),
            **options,
        ),
    )
    assert value.pop("later")("11") == 3 and value.pop("deep")["list"][0] * 3 == 1
    assert value == {
        "type": "plain",
        "none": None,
        "class": pytest.approx(3.14159, 1e-5),
        "odd-key": 1,
    }


def test_words_that_yaml_1_1_would_change_stay_text(lab):
    spec = json.dumps(BASE | {"model": "MODEL"}).replace(
        '"MODEL"',
        "{_target_: builtins.list, _args_: [[no, on, 12:30:00, 2020-01-01, 1e3, 012, 1_000]]}",
    )
    script = runpy.run_path(str(lab.render(lab.write("exp.yaml", spec)).path))
    assert script["build_model"]() == [
        "no",
        "on",
        "12:30:00",
        "2020-01-01",
        1000.0,
        12,
        1000,
    ]


def test_names_never_collide(lab):
    names = [
        "train",
        "Progress",
        "model",
        "args",
        "torch",
        "partial",
        "len",
        "LR",
        "os",
    ]
    for package in ("one", "two"):
        definitions = "".join(
            f"def {name}(): return '{package}.{name}'\n" for name in names
        )
        lab.write(f"libs/{package}.py", definitions)
    lab.write(
        "local.py",
        "from toys.models import Net\ndef make(parts):\n    print(parts)\n    return Net()\n",
    )
    paths = [f"{package}.{name}" for package in ("one", "two") for name in names]
    result = lab.script(
        model=call("local.make", parts=list(map(call, paths))), python_path="libs"
    ).run()
    assert str(paths) in result.output and result.status == "finished"


def test_vars_become_typed_flags(lab, monkeypatch):
    defaults = {
        "size": 1,
        "rate": 0.5,
        "root": "a",
        "on": True,
        "off": False,
        "steps": [1, 2],
        "maybe": None,
    }
    model = call(
        "builtins.dict",
        **{name: f"${{{name}}}" for name in defaults},
        path="${root}/{x}$${y}_${size}",
    )
    assert built(lab, model, vars=defaults) == defaults | {"path": "a/{x}${y}_1"}
    flags = [
        "--size",
        "3",
        "--rate",
        "1",
        "--root",
        "b",
        "--no-on",
        "--off",
        "--steps",
        "7",
        "--maybe",
        "m",
    ]
    given = built(lab, model, flags, monkeypatch, vars=defaults)
    assert given == {
        "size": 3,
        "rate": 1.0,
        "root": "b",
        "on": False,
        "off": True,
        "steps": [7],
        "maybe": "m",
        "path": "b/{x}${y}_3",
    }
    assert (
        built(lab, model, ["--on", "false"], monkeypatch, vars=defaults)["on"] is False
    )


def test_a_var_can_stand_for_settings_of_the_run(lab):
    defaults = {
        "n": 1,
        "lr": 1,
        "batch": 4,
        "often": 50,
        "tag": "a",
        "s": 0,
        "mile": [5],
    }
    changes = {
        "epochs": "${n}",
        "optimizer__lr": "${lr}",
        "data__batch_size": "${batch}",
        "log": "${often} iters",
    }
    schedule = {"policy": "step", "step": "${mile}"}
    script = lab.script(
        vars=defaults,
        **changes,
        lr_schedule=schedule,
        work_dir="runs/${tag}",
        seed="${s}",
    )
    result = script.run(
        "--n", 2, "--lr", 0.5, "--batch", 11, "--often", 1, "--s", 7, "--mile", 1
    )
    assert (
        result.column("lr") == [0.5, 0.5, 0.05, 0.05]
        and result.checkpoint()["run"]["settings"]["seed"] == 7
    )
    script.run("--work-dir", "", "--tag", "b")
    assert (lab.folder / "runs/b/latest.pth").exists()


def test_short_forms_equal_long_ones(lab):
    short = {
        "dist": "none",
        "eval": "accuracy",
        "resume": "never",
        "grad_clip": 35,
        "load_from": "a.pth",
        "fp16": True,
    }
    long = {
        "dist": {"mode": "none"},
        "eval": {"type": ["accuracy"]},
        "resume": {"from": "never"},
        "grad_clip": {"max_norm": 35},
        "load_from": {"path": "a.pth"},
        "fp16": {},
    }
    assert lab.text(data__val=VAL, **short) == lab.text(data__val=VAL, **long)


def test_mappings_merge_and_lists_replace(lab):
    base = BASE | {
        "freeze": ["a", "b"],
        "dist": {"find_unused_parameters": True},
        "name": "base",
        "work_dir": "x",
    }
    spec = resolved(
        lab, base, {"optimizer": {"lr": 0.5}, "freeze": ["c"], "dist": "ddp"}
    )
    assert spec["optimizer"].plain() == {"type": "SGD", "lr": 0.5, "momentum": 0.9}
    assert (
        spec["freeze"].plain() == ["c"]
        and spec["dist.find_unused_parameters"].value is True
    )
    assert spec["name"].value == "layer1" and not spec["work_dir"]


def test_a_block_of_another_kind_replaces_the_old_one(lab):
    base = BASE | {
        "model": call("a.B", x=1, cfg={"type": "One", "y": 2}),
        "lr_schedule": {"policy": "step", "step": 2},
    }
    spec = resolved(
        lab,
        base,
        {
            "optimizer": {"type": "Adam"},
            "lr_schedule": {"policy": "Step", "gamma": 0.5},
            "model": {"cfg": {"type": "Two"}},
        },
    )
    assert not spec["optimizer.momentum"] and spec["lr_schedule.step"].value == 2
    assert spec["model"].plain() == call("a.B", x=1, cfg={"type": "Two", "y": 2})
    spec = resolved(
        lab,
        base,
        {"model": call("a.C"), "optimizer": call("a.Lion"), "lr_schedule": "poly"},
        {"optimizer": "Adam"},
    )
    assert (
        spec["model"].plain() == call("a.C")
        and not spec["optimizer"].is_call
        and not spec["lr_schedule.step"]
    )


def test_null_resets_a_key_and_unset_removes_an_argument(lab):
    base = BASE | {"model": call("a.B", x=1, y=2), "seed": 3, "grad_clip": 1}
    spec = resolved(
        lab,
        base,
        {
            "model": {"x": None, "_unset_": ["y"]},
            "seed": None,
            "grad_clip": None,
            "iters": 5,
        },
    )
    assert spec["model"].plain() == call("a.B", x=None)
    assert (spec["seed"].value, spec["grad_clip"].exists, spec["epochs"].exists) == (
        0,
        False,
        False,
    )


def test_an_inherited_key_may_have_no_effect(lab):
    spec = resolved(
        lab,
        BASE
        | {"dist": {"sync_bn": True}, "gpus": 2, "data": BASE["data"] | {"val": VAL}},
        {"dist": "none"},
    )
    text = lab.render(lab.folder / "layer1.yaml").text
    assert (
        spec["dist.sync_bn"].value
        and "SyncBatchNorm" not in text
        and "build_val_set" not in text
    )


def test_a_shared_base_does_not_undo_a_sibling(lab):
    lab.write("bases/root.yaml", json.dumps(BASE))
    lab.write("bases/long.yaml", "extends: root.yaml\nepochs: 9")
    lab.write("bases/half.yaml", "extends: root.yaml\nbf16: true")
    spec = load_experiment(
        lab.write("runs/exp.yaml", "extends: [../bases/long.yaml, ../bases/half.yaml]")
    ).spec
    assert (spec["epochs"].value, spec["bf16"].value) == (9, True)


def test_anchors_and_merge_keys(lab):
    text = "model: {_ref_: a.b}\nepochs: 1\noptimizer: SGD\neval: loss\ndata:\n  batch_size: 1\n  train: &set {_target_: a.B, x: 1, y: 1}\n  val: {<<: *set, y: 2}\n"
    assert load_experiment(lab.write("exp.yaml", text)).spec[
        "data.val"
    ].plain() == call("a.B", x=1, y=2)
