"""The configs inside real releases. `pytest -s` prints the counts that the docs give."""

import copy
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from group_checks import assert_real_groups
from import_support import mmcv_path, opencv, release, run_import
from PIL import Image
from rate_checks import assert_real_rates

from specgen.checks.experiment import load_experiment
from specgen.emit.rendering import render_files
from specgen.importer.convert import convert, make_draft
from specgen.importer.files import configs_below
from specgen.importer.projects import Choices
from specgen.importer.reading import read_config
from specgen.language.diagnostics import SpecError

pytestmark = pytest.mark.slow
# With the least number of training configs, and the least share without a TODO.
RELEASES = {
    "mmdet-2.28.2": (628, 0.99),
    "mmcls-0.25.0": (280, 0.99),
    "mmdet-3.3.0": (789, 0.97),
}
# The files of the projects' own policies.
POLICIES = {
    "mmdet-2.28.2": "core/hook/yolox_lrupdater_hook.py",
    "mmcls-0.25.0": "core/hook/lr_updater.py",
    "mmdet-3.3.0": "engine/schedulers/quadratic_warmup.py",
}


def configs_folder(config, name):
    package, version = name.split("-")
    return release(config, package, version) / package / ".mim" / "configs"


def training_configs(folder):
    for path in configs_below(folder, folder / "specs"):
        if path.suffix != ".py":
            continue
        try:
            config = read_config(path)
        except SpecError as error:
            assert re.search("FileNotFound|pkg_resources", str(error)), path
            continue
        has_optimizer = config.get("optimizer") or config.get("optim_wrapper")
        has_data = config.get("data") or config.get("train_dataloader")
        if config.get("model") and has_optimizer and has_data:
            yield path, config


def script_shape(config):
    """What decides a script's code: all but numbers and the arguments of builders."""
    spec = copy.deepcopy(make_draft(config, Choices()).spec)
    spec["model"] = list(spec["model"])
    spec["data"] |= {role: role in spec["data"] for role in ("train", "val", "test")}
    spec["optimizer"]["paramwise"] = list(spec["optimizer"].get("paramwise", ()))
    spec.get("eval", {}).pop("evaluator", None)
    for call in [spec["optimizer"], *spec.get("hooks", ())]:
        call.pop("cfg", None)
    return re.sub(r"\d[\d.e-]*(, \d[\d.e-]*)*", "N", repr(spec))


def shortened(config):
    """The schedule alone, with counts of iterations scaled down. Epochs stay."""
    is_engine = "optim_wrapper" in config
    loop = config["train_cfg" if is_engine else "runner"]
    by_iter = "Iter" in loop["type"]
    scale = 80 / loop["max_iters"] if by_iter else 1 / 50

    def short(count):
        if isinstance(count, (list, tuple)):
            return [short(each) for each in count]
        return count and max(round(count * scale), 3)

    length = {"max_iters": 80} if by_iter else {"max_epochs": loop["max_epochs"]}
    loop = {"type": loop["type"]} | length
    if not is_engine:
        policy = dict(config["lr_config"])
        if policy.get("warmup") and not policy.get("warmup_by_epoch"):
            policy["warmup_iters"] = short(policy["warmup_iters"])
        if "step" in policy and not policy.get("by_epoch", not by_iter):
            policy["step"] = short(policy["step"])
        return {"runner": loop, "lr_config": policy}
    phases = config["param_scheduler"]
    phases = [dict(p) for p in ([phases] if isinstance(phases, dict) else phases)]
    for phase in phases:
        phase["type"] = phase["type"].removeprefix("mmdet.")
        for key in phase.keys() & {"begin", "end", "milestones", "T_max"}:
            phase[key] = (
                phase[key] if phase.get("by_epoch", True) else short(phase[key])
            )
    return {"train_cfg": loop, "param_scheduler": phases}


@pytest.mark.parametrize("name", RELEASES)
def test_a_release_imports_and_keeps_its_rates(name, pytestconfig, tmp_path):
    """With SPECGEN_RENDER_ALL set, every spec is rendered, not one of each shape."""
    folder = configs_folder(pytestconfig, name)
    configs = dict(training_configs(folder))
    valid, clean, shapes, schedules = 0, 0, set(), {}
    for path, config in configs.items():
        imported = convert(config, path.name, Path("exp.yaml"), Choices())
        valid, clean = valid + 1, clean + (not imported.todos)
        assert imported.text.count("# TODO: ") == len(imported.todos)
        shape = path if os.getenv("SPECGEN_RENDER_ALL") else script_shape(config)
        if shape not in shapes:
            shapes.add(shape)
            experiment = load_experiment("exp.yaml", lambda *_, i=imported: i.text)
            compile(render_files(experiment)["train.py"], path.name, "exec")
        schedules[json.dumps(shortened(config), sort_keys=True)] = shortened(config)
    print(f"\n{name}: {len(configs)} configs, {valid} valid, {len(shapes)} rendered,")
    print(f"{clean} without a TODO, {len(schedules)} distinct schedules")
    count, share = RELEASES[name]
    assert valid >= count and clean >= share * valid
    paths = [opencv(pytestconfig)] if "-3." in name else mmcv_path(pytestconfig)
    own = folder.parents[1] / POLICIES[name]
    assert_real_rates(list(schedules.values()), tmp_path, paths, [own])
    assert_real_groups(configs.values(), tmp_path, paths)


def test_policies_of_other_projects_keep_their_rates(pytestconfig, tmp_path):
    epochs = {"type": "EpochBasedRunner", "max_epochs": 8}
    iters = {"type": "IterBasedRunner", "max_iters": 40}
    restarts = {"periods": [20, 20], "restart_weights": [1, 0.5], "min_lr": 1e-7}
    cyclic = {"policy": "cyclic", "step_ratio_up": 0.4}
    schedules = [
        {
            "runner": iters,
            "lr_config": {"policy": "poly", "power": 0.9, "min_lr": 1e-4},
        },
        {"runner": iters, "lr_config": {"policy": "CosineRestart", **restarts}},
        {"runner": epochs, "lr_config": {"policy": "step", "step": [5, 2, 6]}},
        {"runner": epochs, "lr_config": cyclic, "momentum_config": cyclic},
    ]
    assert_real_rates(schedules, tmp_path, mmcv_path(pytestconfig))


def write_images(folder, count, seed):
    """Each of five classes has a colour of its own, under noise."""
    random = np.random.default_rng(seed)
    colours = [
        (220, 30, 30),
        (30, 220, 30),
        (30, 30, 220),
        (220, 220, 30),
        (40, 40, 40),
    ]
    for label, colour in enumerate(colours):
        (folder / f"class_{label}").mkdir(parents=True)
        for number in range(count):
            pixels = (random.normal(colour, 25, (40, 48, 3))).clip(0, 255)
            image = Image.fromarray(pixels.astype(np.uint8))
            image.save(folder / f"class_{label}" / f"{number}.png")


def test_an_mmcls_resnet_trains_with_its_own_classes(pytestconfig, lab):
    folder = configs_folder(pytestconfig, "mmcls-0.25.0")
    write_images(lab.folder / "data/imagenet/train", 16, seed=0)
    write_images(lab.folder / "data/imagenet/val", 4, seed=1)
    config = lab.write(
        "resnet18.py",
        f"""_base_ = {str(folder / "resnet/resnet18_8xb32_in1k.py")!r}
model = dict(head=dict(num_classes=5))
classes = [f"class_{{n}}" for n in range(5)]
data = dict(samples_per_gpu=10, workers_per_gpu=1,
    train=dict(classes=classes),
    val=dict(ann_file=None, classes=classes),
    test=dict(ann_file=None, classes=classes))
data["train"]["pipeline"] = _base_.data.train.pipeline
data["train"]["pipeline"][1].update(size=48)
data["val"]["pipeline"] = _base_.data.val.pipeline
data["val"]["pipeline"][1].update(size=(56, -1))
data["val"]["pipeline"][2].update(crop_size=48)
data["test"]["pipeline"] = data["val"]["pipeline"]
optimizer = dict(lr=0.002)
lr_config = dict(step=[3])
runner = dict(max_epochs=4)
evaluation = dict(save_best="auto")
""",
    )
    assert run_import(config, "-o", lab.folder / "exp.yaml", "--strict") == 0
    paths = [*mmcv_path(pytestconfig), folder.parents[2]]
    with (lab.folder / "exp.yaml").open("a") as spec:
        spec.write(f"python_path: {json.dumps(list(map(str, paths)))}\n")
    script = lab.render(lab.folder / "exp.yaml")
    assert "import specgen" not in script.text and "from specgen" not in script.text
    result = script.run()
    assert result.column("lr") == pytest.approx([0.002, 0.002, 0.002, 0.0002])
    assert result.column("loss")[-1] < result.column("loss")[0] / 2
    assert result.metrics["accuracy_top-1"] >= 90
    assert (
        "backbone.layer4.1.conv2.weight" in result.checkpoint("best.pth")["state_dict"]
    )
    tested = script.run("--test", result.folder / "latest.pth", ranks=2)
    assert tested.test_metrics == result.metrics
