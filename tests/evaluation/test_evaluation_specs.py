"""What an `eval` section renders, and when it is refused."""

import re
import subprocess
import sys

import pytest
from allpairspy import AllPairs
from scoring_cases import COCO_FILES

from lab import BASE, VAL, call, changed, ref
from specgen.basis.metric_names import direction
from specgen.language.diagnostics import SpecError

EVALUATED = changed(BASE, {"data__val": VAL})
VOC = {"type": "voc", "root": "voc", "split": "all", "classes": ["cat", "dog"]}
METRIC = ref("toys.hooks.hit_rate")
CHOICES = [
    [
        {"eval__type": "accuracy", "eval__topk": [1, 2]},
        {"eval__type": "loss"},
        {"eval__type": ["coco", "voc", "recall", "loss"]},
        {"eval__type": "coco", "eval__iou_types": "segm", "data__train": COCO_FILES},
        {"eval__type": "coco", "eval__library": "pycocotools"},
        {"eval__type": [METRIC, "voc"], "data__train": VOC},
        {"eval__type": ["psnr", "ssim", "loss"], "eval__ensemble": True},
        {"eval__type": "miou", "eval__num_classes": 3, "eval__ensemble": True},
        {"eval__type": ["dataset", METRIC]},
        {"eval__type": call("toys.scored.bundle")},
        {"data__test": VAL, "data__val": None},
    ],
    [
        {},
        {"data__test": VAL},
        {"data": {"test": VAL}, "epochs": None, "optimizer": None},
    ],
    [
        {},
        {"eval__predict": ref("toys.models.predict_scores")},
        {"eval__predict": call("toys.models.make_predict")},
        {"select": {"inputs": "x", "targets": "y", "output": "out"}},
        {"forward": "loss_dict"},
        {"forward": "train_step"},
    ],
    [
        {},
        {"eval__save_images": True},
        {"eval__save_images": "${shown}", "vars": {"shown": 2}},
    ],
    [{"dist": mode} for mode in ("none", "ddp", "fsdp")],
]


@pytest.mark.slow
def test_pairs_of_kinds_and_options_render_clean_code(lab):
    rendered = 0
    for row in AllPairs([range(len(choices)) for choices in CHOICES]):
        spec = EVALUATED
        for choices, number in zip(CHOICES, row, strict=True):
            spec = changed(spec, choices[number])
        try:
            rendered += bool(lab.script(spec))
        except SpecError as error:
            assert "has no effect" in str(error), spec
    assert rendered > 40
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache"]
    command += ["--target-version=py310", str(lab.folder)]
    linted = subprocess.run(command, capture_output=True, text=True, check=False)
    assert linted.returncode == 0, linted.stdout


@pytest.mark.parametrize(
    ("changes", "packages"),
    [
        ({"eval": ["accuracy", "loss"]}, []),
        ({"eval": "loss"}, []),
        ({"eval": ["dataset", METRIC]}, []),
        ({"eval": ["voc", "recall"]}, []),
        ({"eval": "psnr"}, ["PIL"]),
        ({"eval": "coco"}, ["hotcoco"]),
        ({"eval": {"type": "coco", "library": "pycocotools"}}, ["pycocotools"]),
        ({"eval": "voc", "data__val": COCO_FILES}, ["PIL", "torchvision"]),
    ],
)
def test_a_script_imports_only_the_packages_it_needs(lab, changes, packages):
    text = lab.text(EVALUATED, **changes)
    imported = set(re.findall(r"^(?:from|import) (\w+)", text, re.MULTILINE))
    always = {"numpy", "torch", "tqdm", "toys", *sys.stdlib_module_names}
    assert sorted(imported - always) == packages


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"type": "coco", "save_best": "bbox_map"}, "did you mean `bbox_mAP`"),
        ({"type": "coco", "save_best": "segm_mAP"}, "gives no metric `segm_mAP`"),
        ({"type": "accuracy", "save_best": "top5"}, "gives no metric `top5`"),
        (
            {"type": "recall", "save_best": "recall@100/0.5"},
            "no metric `recall@100/0.5`",
        ),
        ({"type": "voc", "save_best": "AP/cats"}, "did you mean `AP/cat`"),
        ({"type": "psnr", "save_best": "loss"}, "gives no metric `loss`"),
        ({"type": METRIC, "save_best": "auto"}, "name the metric to watch"),
        ({"type": METRIC, "save_best": "hit_rate"}, "add `rule: greater`"),
        ({"type": "voc", "rule": "less"}, "no effect without `save_best`"),
        ({"type": "voc", "topk": 2}, "`eval.topk` has no effect"),
        ({"type": "voc", "min_score": 0.5}, "no effect without `save_images`"),
        ({"type": "accuracy", "save_images": True}, "no effect on class scores"),
        ({"type": "miou"}, "needs `eval.num_classes`"),
        ({"type": "voc", "ensemble": True}, "whose output is an image"),
        ({"type": ["voc", "psnr"]}, "`voc` scores boxes and `psnr` scores images"),
        ({"type": "voc", "start": "5 iters"}, "must count epochs"),
    ],
)
def test_mistakes_fail_at_render_time(lab, options, message):
    base = (
        EVALUATED
        if options["type"] == "accuracy"
        else changed(EVALUATED, {"data__train": VOC})
    )
    assert message in lab.error(base, eval=options)


@pytest.mark.parametrize("val", [VOC, [VAL, VAL]])
def test_only_one_dataset_of_the_users_can_score_itself(lab, val):
    assert "one dataset of your own" in lab.error(data__val=val, eval="dataset")


@pytest.mark.parametrize(
    ("kinds", "name", "chosen"),
    [
        (["voc", "coco"], "auto", ("mAP", "greater")),
        (["loss", "coco"], "auto", ("loss", "less")),
        ("coco", "bbox_AP/terrier", ("bbox_AP/terrier", "greater")),
        ("recall", "recall@300/0.75", ("recall@300/0.75", "greater")),
    ],
)
def test_save_best_finds_its_metric_and_direction(lab, kinds, name, chosen):
    text = lab.text(EVALUATED, eval={"type": kinds, "save_best": name})
    assert 'BEST_METRIC = "{}"\nBEST_RULE = "{}"'.format(*chosen) in text


def test_directions_that_mmcv_guesses_wrongly():
    names = ["heatmap_loss", "top1_error", "PSNR", "NDS", "seconds", "confidence"]
    rules = ["less", "less", "greater", "greater", None, None]
    assert [direction(name) for name in names] == rules


def test_a_direction_follows_from_whole_words():
    rules = {
        "IoU.terrain": "greater",
        "berry_acc": "greater",
        "niqe_score": "less",
        "val/loss": "less",
        "coco/bbox_mAP": "greater",
        "interrater_kappa": None,
        "my_score": None,
        "fpr_at_95_recall": "less",
        "recall_at_1_fpr": "greater",
        "kappa_at_top1": None,
        "dssim": "less",
        "acc_drop": None,
        "error_reduction": None,
        "neg_mean_squared_error": None,
        "neg_loss": "less",
    }
    assert {name: direction(name) for name in rules} == rules
