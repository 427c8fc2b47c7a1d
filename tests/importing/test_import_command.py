"""`specgen import`, on configs of every age."""

import json
import subprocess
import sys

import pytest
from import_support import run_import
from toy_configs import CLASSIFIER, ENGINE, PLAIN

from specgen.checks.experiment import load_experiment
from specgen.emit.rendering import render_files

OLD_DETECTOR = """
model = dict(type="FasterRCNN", rpn_head=dict())
data = dict(imgs_per_gpu=2, workers_per_gpu=3,
    train=dict(type="CocoDataset", img_scale=(1333, 800)), val=dict(type="CocoDataset"))
optimizer = dict(type="SGD", lr=0.02, weight_decay=1e-4, paramwise_options=dict(bias_lr_mult=2.))
optimizer_config = dict(grad_clip=dict(max_norm=35, norm_type=2))
lr_config = dict(policy="cosine", target_lr=1e-5, warmup="linear", warmup_iters=500)
checkpoint_config = dict(interval=2)
log_config = dict(interval=20, hooks=[dict(type="TextLoggerHook"), dict(type="TensorboardLoggerHook")])
total_epochs = 12
gpus = dict(train=4)
work_dir = "./runs/a"
resume_from = "runs/a/epoch_3.pth"
workflow = [("train", 1)]
"""
SEGMENTOR = CLASSIFIER + "model = dict(decode_head=dict(num_classes=3))\n"
RESTORER = """
model = dict(type="BasicRestorer", generator=dict())
test_cfg = dict(metrics=["PSNR"], crop_border=2, convert_to="y")
data = dict(samples_per_gpu=4, train=dict(type="A"), val=dict(type="A"))
optimizers = dict(generator=dict(type="Adam"))
total_iters = 20
"""
ENGINE_CLASSIFIER = ENGINE + """
model = dict(type="ImageClassifier")
val_evaluator = dict(type="Accuracy")
del default_hooks
"""
CROSS_ENTROPY = {"_target_": "torch.nn.CrossEntropyLoss"}
SMOOTH = "model['head'] = dict(loss=dict(type='LabelSmoothLoss', label_smooth_val=0.25, loss_weight=1.0))\n"
STOP = "custom_hooks = [dict(type='EarlyStoppingHook', monitor='accuracy/top1', patience=3)]"


def test_a_config_of_mmdetection_1(imported, lab):
    beside = "train_cfg = dict(rpn=dict(pos_weight=-1))"
    spec = imported(OLD_DETECTOR + beside, "--strict", status=1)
    assert "TODO: add `init_weights" in (lab.folder / "exp.yaml").read_text()
    assert spec["work_dir"] == "runs/a/resumed"
    assert spec["model"]["_target_"] == "mmdet.models.build_detector"
    assert spec["model"]["train_cfg"]["rpn"] == {"pos_weight": -1}
    assert "init_weights" not in spec
    assert (spec["epochs"], spec["gpus"], spec["grad_clip"]) == (12, 4, 35)
    assert spec["optimizer"]["paramwise"] == {"bias_lr_mult": 2, "convention": "mmcv"}
    assert spec["lr_schedule"]["policy"] == "CosineAnnealing"
    assert spec["lr_schedule"]["min_lr"] == 1e-5
    assert spec["checkpoint"] == {"every": "2 epochs"}
    assert spec["log"] == {"every": "20 iters", "to": ["tensorboard"]}
    assert spec["resume"] == {"from": "runs/a/epoch_3.pth", "format": "mmcv"}
    sizes = [spec["data"][key] for key in ("batch_size", "val_batch_size", "workers")]
    assert sizes == [2, 1, 3]
    text = render_files(load_experiment(lab.folder / "exp.yaml"))["train.py"]
    assert "img_scale=(1333, 800)" in text


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ("", "coco"),
        ("model['type'] = 'RPN'", "recall"),
        ("data['val'] = dict(type='VOCDataset', img_prefix='VOC2007/')", "voc"),
        ("data['val'] = dict(type='Mine')", "voc"),
        ("data['val'] = dict(type='Mine'); evaluation = dict(metric='bbox')", "coco"),
        ("data['val'] = dict(type='LVISV1Dataset')", "dataset"),
        ("data['val']['ann_file'] = ['a.json', 'b.json']", "dataset"),
        ("data['val'] = [data['val']] * 2", "dataset"),
    ],
)
def test_the_kind_of_detection_score(imported, change, kind):
    options = imported(OLD_DETECTOR + change)["eval"]
    assert options["type"] == kind
    assert (options.get("mode") == "11points") == ("VOC2007" in change)


@pytest.mark.parametrize(
    ("change", "key", "expected"),
    [
        ("fp16 = dict()", "fp16", {"loss_scale": 512}),
        ("fp16 = dict(loss_scale='dynamic')", "fp16", True),
        ("optimizer_config = dict(type='GradientCumulativeOptimizerHook', cumulative_iters=4)", "accumulate", 4),
        ("optimizer_config = dict(grad_clip=dict(max_norm=1, norm_type=float('inf')))", "grad_clip", {"max_norm": 1, "norm_type": "inf"}),
        ("checkpoint_config = dict(interval=6 / 3)", "checkpoint", {"every": "2 epochs"}),
        ("gpu_ids = range(2)", "gpus", 2),
        ("gpu_ids = [1, 3]", "gpus", [1, 3]),
        ("del runner; total_iters = 900; checkpoint_config = dict(interval=300)", "checkpoint", {"every": "300 iters"}),
        ("checkpoint_config = dict(interval=7, by_epoch=False, max_keep_ckpts=2)", "checkpoint", {"every": "7 iters", "keep": 2}),
        ("auto_scale_lr = dict(enable=True, base_batch_size=16)", "auto_scale_lr", 16),
        ("auto_scale_lr = dict(enable=False, base_batch_size=16)", "auto_scale_lr", None),
        ("custom_hooks = [dict(type='EMAHook', momentum=0.1)]", "hooks", [{"type": "ema", "momentum": 0.1}]),
        ("custom_hooks = [dict(type='EmptyCacheHook', after_iter=True)]", "hooks", [{"type": "empty_cache", "at": ["after_epoch", "after_iter"]}]),
        ("find_unused_parameters = True", "dist", {"find_unused_parameters": True}),
        ("load_from = 'a ${b} #c.pth'", "load_from", "a $${b} #c.pth"),
        ("import numpy as np; seed = int(np.sum([1, 2]))", "seed", 3),
        ("lr_config = dict(policy='Fixed')", "lr_schedule", None),
        ("load_from = 'https://example.org/a.pth'", "load_from", "https://example.org/a.pth"),
        ("", "torch", "1.13"),
    ],
)  # fmt: skip
def test_settings_are_carried_over(imported, change, key, expected):
    assert imported(CLASSIFIER + change, "--strict").get(key) == expected


@pytest.mark.parametrize(
    ("change", "named", "below"),
    [
        ("custom_hooks = [dict(type='MyHook', priority='HIGH')]", "MyHook", "hooks:"),
        ("precise_bn = dict(num_iters=200)", "precise_bn", None),
        ("optimizer['type'] = 'Ranger'", "Ranger", "optimizer:"),
        ("optimizer['paramwise_cfg'] = dict(custom_keys=dict(a=dict(wd_mult=0)))", "wd_mult", "optimizer:"),
        ("optimizer_config = None", "optimizer_config", "optimizer:"),
        ("lr_config = dict(policy='Mine')", "Mine", "eval:"),
        ("lr_config = dict(policy='step', step=[1], odd=1)", "odd", "lr_schedule:"),
        ("runner['type'] = 'MyRunner'", "MyRunner", "epochs:"),
        ("data['mixup'] = 0.2", "data.mixup", "data:"),
        ("load_from = 'open-mmlab://a'", "download", None),
        ("eval_cfg = dict(crop_border=4)", "MegEngine", "model:"),
    ],
)  # fmt: skip
def test_what_has_no_counterpart_is_named(imported, lab, capsys, change, named, below):
    imported(CLASSIFIER + change, "--strict", status=1)
    assert named in capsys.readouterr().err
    comment = (lab.folder / "exp.yaml").read_text().partition("# TODO: ")[2]
    assert named in comment.splitlines()[0]
    keys = [line.split()[0] for line in comment.splitlines()[1:] if line[:1].isalpha()]
    assert keys[:1] == ([below] if below else [])
    imported(CLASSIFIER + change)


def last_line(value):
    return value.strip().splitlines()[-1][-50:] if isinstance(value, str) else ""


@pytest.mark.parametrize(
    ("config", "key", "expected"),
    [
        (RESTORER + "evaluation = dict(ensemble=True, save_image=True)", "eval",
            {"type": ["psnr"], "crop_border": 2, "channel": "y", "ensemble": True, "save_images": True}),
        (RESTORER + "del test_cfg; eval_cfg = dict(crop_border=4)", "eval", {"type": ["psnr", "ssim"], "crop_border": 4}),
        (SEGMENTOR, "loss", CROSS_ENTROPY | {"ignore_index": 255}),
        (SEGMENTOR + "model['decode_head']['ignore_index'] = 0", "loss", CROSS_ENTROPY | {"ignore_index": 0}),
        (SEGMENTOR + "model['decode_head']['ignore_index'] = 0", "eval",
            {"type": "miou", "num_classes": 3, "ignore_index": 0, "every": "1 epoch"}),
        (CLASSIFIER + SMOOTH + "model['head']['loss']['mode'] = 'classy_vision'", "loss", CROSS_ENTROPY | {"label_smoothing": 0.2}),
        (CLASSIFIER + SMOOTH, "loss", CROSS_ENTROPY | {"label_smoothing": 0.25}),
        (CLASSIFIER + "model['head'] = dict(loss=dict(type='CrossEntropyLoss'))", "loss", None),
        (CLASSIFIER + "evaluation = dict(metric_options=dict(top_k_accuracy=dict(topk=(1, 3))), save_best='top3_acc')", "eval",
            {"type": "accuracy", "topk": [1, 3], "every": "1 epoch", "save_best": "top3"}),
        (ENGINE_CLASSIFIER + STOP, "hooks", [{"type": "early_stopping", "metric": "top1", "patience": 3, "min_delta": 0.001}]),
        (ENGINE_CLASSIFIER + "default_scope = 'mmedit'; model = dict(pixel_loss=dict(type='L1Loss')); "
            "val_evaluator = [dict(type=name, crop_border=2) for name in ('PSNR', 'SSIM')]", "eval",
            {"type": ["psnr", "ssim"], "crop_border": 2, "every": "2 epochs", "start": "4 epochs"}),
    ],
    ids=last_line,
)  # fmt: skip
def test_a_plain_model_keeps_its_loss_and_scores(imported, config, key, expected):
    assert imported(config, *PLAIN, "--strict").get(key) == expected


@pytest.mark.parametrize(
    ("config", "flags", "named"),
    [
        (SEGMENTOR + "evaluation = dict(metric='mDice')", PLAIN, "mDice"),
        (CLASSIFIER + "optimizer['constructor'] = 'Layered'", PLAIN, "Layered"),
        (CLASSIFIER + "custom_hooks = [dict(type='MyHook')]", PLAIN, "MyHook"),
        (SEGMENTOR + "model['auxiliary_head'] = dict(type='A')", PLAIN, "auxiliary_head"),
        (SEGMENTOR + "model['test_cfg'] = dict(mode='slide')", PLAIN, "slide"),
        (CLASSIFIER + "evaluation = dict(metric=['mAP', 'CP', 'OF1'])", PLAIN, "OF1"),
        (CLASSIFIER + "evaluation = dict(metrics=['top_k_accuracy', 'mean_class_accuracy'])", PLAIN, "mean_class_accuracy"),
        (CLASSIFIER + "model['head'] = dict(loss=dict(type='FocalLoss'))", PLAIN, "FocalLoss"),
        (CLASSIFIER + "model['head'] = dict(loss=dict(type='CrossEntropyLoss', use_sigmoid=True))", PLAIN, "use_sigmoid"),
        (CLASSIFIER + "model['train_cfg'] = dict(augments=dict(type='BatchMixup'))", PLAIN, "BatchMixup"),
        (RESTORER + "test_cfg['metrics'] = ['NIQE']", PLAIN, "NIQE"),
        (RESTORER + "evaluation = dict(ensemble=True)", (), "`eval.ensemble`"),
        (OLD_DETECTOR + "evaluation = dict(metric=['cityscapes'])", PLAIN, "cityscapes"),
        (OLD_DETECTOR + "data['val']['type'] = 'LVISV1Dataset'", PLAIN, "LVISV1Dataset"),
        (ENGINE_CLASSIFIER + "val_evaluator = dict(type='AveragePrecision')", PLAIN, "AveragePrecision"),
        (ENGINE + "test_evaluator = dict(type='Other')", (), "Other"),
        (ENGINE + "strategy = dict(type='DeepSpeedStrategy')", (), "DeepSpeedStrategy"),
        (ENGINE + "strategy = dict(type='FSDPStrategy', model_wrapper=dict(cpu_offload=True))", (), "cpu_offload"),
        (ENGINE + "runner_type = 'MyRunner'", (), "MyRunner"),
        (ENGINE + "activation_checkpointing = ['backbone']", (), "`dist.activation_checkpointing`"),
        (ENGINE + "val_cfg = None; " + STOP, (), "EarlyStoppingHook"),
        (ENGINE + STOP + "; custom_hooks[0]['stopping_threshold'] = 9", (), "stopping_threshold"),
    ],
    ids=last_line,
)  # fmt: skip
def test_what_would_change_the_numbers_is_a_todo(
    imported, capsys, config, flags, named
):
    imported(config, *flags, "--strict", status=1)
    assert any(named in todo for todo in capsys.readouterr().err.split("TODO: ")[1:])


@pytest.mark.parametrize(
    ("config", "key", "expected"),
    [
        (OLD_DETECTOR + "evaluation = dict(metric=['cityscapes'])", "eval", {"type": "dataset", "options": {"metric": ["cityscapes"]}}),
        (OLD_DETECTOR + "evaluation = dict(metric=['bbox', 'proposal'], save_best='AR@100')", "eval", {"type": ["coco", "recall"], "save_best": "AR@100"}),
        (CLASSIFIER + "evaluation = dict(save_best='my_gap', less_keys=['gap'])", "eval", {"rule": "less", "options": None}),
        (CLASSIFIER + "evaluation = dict(save_best='loss_gap', greater_keys=['Gap'])", "eval", {"rule": "greater", "options": None}),
        (CLASSIFIER + "evaluation = dict(save_best='a_b', greater_keys=['a'], less_keys=['a_b'])", "eval", {"rule": "less"}),
        (ENGINE + "default_hooks['checkpoint'].update(greater_keys=['error'])", "eval", {"rule": "greater"}),
        (CLASSIFIER + "use_syncbn = True", "dist", {"sync_bn": True}),
        (CLASSIFIER + "evaluation = dict(interval=2, dynamic_intervals=[(2, 1)])", "eval", {"dynamic_intervals": [[2, 1]]}),
        (CLASSIFIER + "optimizer['constructor'] = 'Layered'", "optimizer", {"_target_": "mmcv.runner.build_optimizer"}),
        (CLASSIFIER + "custom_hooks = [dict(type='MyHook')]", "hooks", {"_target_": "mmcv.runner.HOOKS.build"}),
        (CLASSIFIER + "SyncBN = True", "dist", {"sync_bn": True}),
        (ENGINE + "runner_type = 'FlexibleRunner'; strategy = dict(type='FSDPStrategy')", "dist", {"mode": "fsdp"}),
        (ENGINE + "model_wrapper_cfg = dict(type='MMDistributedDataParallel', find_unused_parameters=True)", "dist", {"find_unused_parameters": True}),
        (ENGINE + STOP, "hooks", {"type": "early_stopping", "metric": "accuracy/top1", "min_delta": 0.1}),
        (ENGINE + "custom_hooks = [dict(type='ProfilerHook', by_epoch=False, profile_times=7)]", "hooks", {"type": "profiler", "wait": 0, "active": 7}),
        (CLASSIFIER + "custom_hooks = [dict(type='ProfilerHook', schedule=dict(skip_first=3, wait=1, warmup=2, active=5))]", "hooks", {"wait": 4, "warmup": 2, "active": 5}),
    ],
    ids=last_line,
)  # fmt: skip
def test_counterparts_are_used(imported, config, key, expected):
    block = imported(config, "--strict")[key]
    block = block[0] if key == "hooks" else block
    assert {name: block.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("config", "flags", "said"),
    [
        (RESTORER, PLAIN, "submodules `generator`, and `train_step(batch, optimizers)`"),
        (CLASSIFIER, PLAIN[:2], "`train_step(batch, optimizer)`"),
        (CLASSIFIER, (), "`mmcls` is a guess"),
        (ENGINE + "test_evaluator = dict(val_evaluator, format_only=True, ann_file='t.json')", (), "t.json"),
    ],
    ids=last_line,
)  # fmt: skip
def test_what_needs_no_change_is_a_comment(imported, lab, config, flags, said):
    imported(config, *flags, "--strict")
    assert said in (lab.folder / "exp.yaml").read_text().replace("\n#  ", "")


def test_a_plain_segmentor_trains_on_ignored_pixels(imported, lab):
    source = """
import torch
def net():
    return torch.nn.Conv2d(1, 3, 1)
def maps():
    return [(torch.ones(1, 2, 2), torch.tensor([[1, 1], [1, 255]]))] * 8
"""
    lab.write("pixels.py", source)
    imported(SEGMENTOR, "--model", "pixels.net", "--dataset", "pixels.maps", "--strict")
    assert lab.render(lab.folder / "exp.yaml").run().metrics["aAcc"] == 1


def test_several_optimizers(imported):
    spec = imported(
        """
model = dict(type="SRGAN", generator=dict(), discriminator=dict())
data = dict(train=dict(type="A"), train_dataloader=dict(samples_per_gpu=16, drop_last=True))
optimizers = dict(generator=dict(type="Adam", lr=1e-4, betas=(0.9, 0.99)), discriminator=dict(type="Adam"))
total_iters = 1000
lr_config = dict(policy="Step", by_epoch=False, step=[500], gamma=0.5)
""",
        "--strict",
    )
    assert spec["model"]["_target_"] == "mmedit.models.build_model"
    assert spec["optimizers"]["generator"]["betas"] == [0.9, 0.99]
    assert (spec["iters"], spec["forward"]) == (1000, "train_step")
    assert (spec["data"]["batch_size"], spec["data"]["drop_last"]) == (16, True)


def test_every_file_format_gives_the_same_spec(imported):
    names = {}
    exec(CLASSIFIER.replace("(1,)", "[1]"), {}, names)  # noqa: S102
    expected = imported(CLASSIFIER.replace("(1,)", "[1]"))
    as_json = json.dumps(names)
    assert imported("\ufeff" + as_json, name="c.json") == expected
    assert imported(as_json.replace("0.0001", "1e-4"), name="c.yaml") == expected
    from_windows = "\ufeff" + CLASSIFIER.replace("(1,)", "[1]").replace("\n", "\r\n")
    assert imported(from_windows) == expected
    assert imported("_base_ = 'c.json'", name="child.py") == expected


def test_text_stays_text(imported, lab):
    odd = ["None", "1e3", "(1, 2)", "${x}", "a: b # c", "yes", "", "é\n", "~", "007"]
    imported(
        CLASSIFIER + f"model['odd'] = {odd!r}; model['map'] = {{1: 1e-7, 'null': None}}"
    )
    config = load_experiment(lab.folder / "exp.yaml").spec["model.cfg"]
    assert config["odd"].plain() == odd
    assert config["map"].plain() == {1: 1e-7, "null": None}


def test_plain_paths_train(imported, lab):
    changes = """
model = dict(type="ImageClassifier", width=5)
data = dict(videos_per_gpu=4, train=dict(type="A", size=8), val=dict(type="A", size=5))
lr_config = dict(policy="step", step=[2])
evaluation = dict(metric="accuracy", metric_options=dict(topk=(1, 2)), save_best="auto")
workflow = [("train", 2), ("val", 1)]
"""
    assert imported(CLASSIFIER + changes, *PLAIN)["model"] == {"_target_": PLAIN[1]}
    imported(CLASSIFIER + changes, *PLAIN, "--keep-arguments", "--strict")
    result = lab.render(lab.folder / "exp.yaml").run()
    assert result.column("lr") == pytest.approx([0.1, 0.1, 0.01])
    assert result.checkpoint("best.pth")["state_dict"]["head.weight"].shape == (3, 5)
    assert {"top1", "top2"} <= result.metrics.keys()


def test_torch_follows_the_project_unless_it_is_named(imported, capsys):
    assert imported(ENGINE)["torch"] == "2.1"
    assert "torch" not in imported(CLASSIFIER, *PLAIN)
    assert imported(CLASSIFIER, "--torch", "2.10")["torch"] == "2.10"
    imported(CLASSIFIER, "--torch", "new", status=1)
    assert "--torch takes a version" in capsys.readouterr().err


def test_a_config_of_mmcv_that_only_tests(imported, lab):
    config = RESTORER + "data = dict(test=dict(type='A')); load_from = 'a.pth'"
    spec = imported(config, "--strict")
    assert "train" not in spec["data"] and spec["load_from"] == "a.pth"
    assert not spec.keys() & {"iters", "optimizers"}
    assert "def train(" not in lab.render(lab.folder / "exp.yaml").text


def test_the_project_can_be_named(imported, capsys):
    config = CLASSIFIER + "model = dict(type='Mine')"
    assert imported(config, status=1) is None
    assert "--project" in capsys.readouterr().err
    spec = imported(config, "--project", "lab_code")
    assert spec["data"]["train"]["_target_"] == "lab_code.datasets.build_dataset"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = (", "config.py:1"),
        ("a = 1\nb = c", "config.py:2"),
        ("_base_ = 'gone.py'", "gone.py"),
        (b"a = '\xe9'", "UTF-8"),
        ("a = 1", "trains nothing"),
        (CLASSIFIER + "del runner", "length"),
        (CLASSIFIER + "runner['max_epochs'] = '${max_epochs}'", "`${max_epochs}`"),
        (CLASSIFIER + "runner['max_epochs'] = '${n}'", "merge the config"),
        (CLASSIFIER + "lr_config = 'step'", "`lr_config` should be a dictionary"),
        (CLASSIFIER + "optimizer['lr'] = -1", "optimizer.lr"),
    ],
)
def test_a_bad_config_is_explained(imported, capsys, text, message):
    assert imported(text, status=1) is None
    assert message in capsys.readouterr().err


def test_nothing_is_overwritten_without_force(lab, capsys):
    config, spec = lab.write("a.py", CLASSIFIER), lab.write("a.yaml", "mine")
    assert run_import(config, "-o", spec) == 1
    assert run_import(spec, "-o", spec, "--force") == 1
    assert run_import(config, "-o", config, "--force") == 1
    assert (spec.read_text(), config.read_text()) == ("mine", CLASSIFIER)
    assert "--force" in capsys.readouterr().err
    assert run_import(config, "-o", spec, "--force") == 0


def test_many_configs_go_into_a_folder(lab, capsys):
    names = ["c/a/x.py", "c/b/x.py", "c/_base_/y.py"]
    first, second, _ = (lab.write(name, CLASSIFIER) for name in names)
    lab.write("c/part.py", "a = 1")
    out = lab.folder / "out"
    assert run_import(first, second, "-o", out) == 1
    assert "would both become" in capsys.readouterr().err and not out.exists()
    assert run_import(lab.folder / "c", "-o", out) == 0
    assert sorted(out.rglob("*.yaml")) == [out / "a/x.yaml", out / "b/x.yaml"]
    assert run_import(lab.write("bad.py", "("), first, "-o", out) == 1
    assert (out / "x.yaml").exists()


def test_help_says_that_configs_are_executed():
    command = [sys.executable, "-m", "specgen", "import", "--help"]
    assert "is executed" in subprocess.check_output(command, text=True)


@pytest.mark.parametrize(("size", "step"), [(1, "ImageToTensor"), (2, "DefaultFormat")])
def test_pictures_that_share_a_batch_can_be_padded(imported, size, step):
    steps = "[dict(type='Many', transforms=[dict(type='ImageToTensor', keys=['img'])])]"
    change = f"data['val'].update(samples_per_gpu={size}, pipeline={steps})"
    (outer,) = imported(OLD_DETECTOR + change)["data"]["val"]["cfg"]["pipeline"]
    assert outer["transforms"][0]["type"].startswith(step)


def test_mmseg_drops_the_last_batch_unless_told(imported):
    assert imported(SEGMENTOR)["data"]["drop_last"]
    change = "data['train_dataloader'] = dict(drop_last=False)"
    assert "drop_last" not in imported(SEGMENTOR + change)["data"]


def test_norms_that_were_not_to_be_synchronised_are_a_todo(imported):
    imported(OLD_DETECTOR + "sync_bn = dict(exclude=[])", "--strict")
    imported(OLD_DETECTOR + "sync_bn = dict(exclude=['neck'])", "--strict", status=1)


def test_resume_alone_means_mmengines_last_checkpoint(imported, lab):
    config = f"{ENGINE}resume, work_dir = True, {str(lab.folder / 'old')!r}"
    assert "resume" not in imported(config)
    assert "To take over" in (lab.folder / "exp.yaml").read_text()
    lab.write("old/last_checkpoint", saved := str(lab.folder / "old/epoch_2.pth"))
    spec = imported(config)
    assert spec["resume"] == {"from": saved, "format": "mmengine"}
    assert spec["work_dir"].endswith("old/resumed")


@pytest.mark.parametrize(("file", "kind"), [("d/a", "coco"), ("d/b", "evaluator")])
def test_a_metric_with_a_file_of_its_own_stays_the_projects(imported, file, kind):
    changes = f"""
default_scope, default_hooks = "mmdet", dict()
val_dataloader["dataset"] = dict(type="CocoDataset", data_root="d/", ann_file="a")
val_evaluator = dict(type="CocoMetric", metric="bbox", ann_file="{file}")
"""
    assert imported(ENGINE + changes)["eval"]["type"] == kind


def test_an_empty_config_trains_nothing(imported, capsys):
    assert imported("# later\n", name="config.yaml", status=1) is None
    assert "trains nothing" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "is_inexact"),
    [
        (OLD_DETECTOR, False),
        (OLD_DETECTOR + "model['type'] = 'YOLOX'", True),
        (
            ENGINE_CLASSIFIER
            + "model['data_preprocessor'] = dict(batch_augments=[dict(type='BatchSyncRandomResize')])",
            True,
        ),
    ],
)
def test_a_random_input_size_is_said_to_resume_inexactly(lab, config, is_inexact):
    spec = lab.folder / "a.yaml"
    assert run_import(lab.write("a.py", config), "-o", spec) == 0
    assert ("random input size" in spec.read_text()) == is_inexact
