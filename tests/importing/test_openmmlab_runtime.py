"""The built-in choices that run OpenMMLab's models and datasets."""

import json

import pytest
import torch
from import_support import opencv
from rate_checks import assert_real_rates

from lab import assert_same, call
from runtime.core.phases import Phase, chain_phases, linear_phase
from runtime.openmmlab.training import collate_containers, mmengine_groups
from toys.openmmlab import Container, EngineScenes

pytestmark = pytest.mark.both_forms

SIZE = {"_tuple_": [4, 4]}
MMDET = {
    "model": call("toys.openmmlab.Detector"),
    "init_weights": True,
    "forward": "train_step",
    "data": {
        "train": call("toys.openmmlab.Scenes", size=SIZE),
        "val": call("toys.openmmlab.Scenes", size=SIZE),
        "batch_size": 3,
        "collate": "mmcv",
    },
    "epochs": 1,
    "optimizer": {"type": "SGD", "lr": 0.25},
}
COCO = call("toys.openmmlab.CocoScenes", size=SIZE)
WITH_MASKS = {"type": "coco", "iou_types": ["bbox", "segm"]}


def test_containers_are_padded_stacked_or_listed():
    samples = [
        {
            "img": [Container(torch.ones(1, *size), stack=True, padding_value=7)],
            "boxes": Container(torch.ones(size[0], 4)),
            "meta": Container({"size": size}, cpu_only=True),
            "label": size[0],
        }
        for size in ((1, 3), (2, 1))
    ]
    batch = collate_containers(samples)
    assert batch["img"][0].tolist() == [[[[1, 1, 1], [7, 7, 7]]], [[[1, 7, 7]] * 2]]
    assert [len(boxes) for boxes in batch["boxes"]] == [1, 2]
    assert batch["meta"] == [{"size": (1, 3)}, {"size": (2, 1)}]
    assert batch["label"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("options", "changes", "expected"),
    [
        ({"type": "voc"}, {}, {"mAP": 0.5}),
        ({"type": "recall"}, {"model__proposes": True}, {"AR@100": 0.5}),
        (WITH_MASKS, {"data__val": COCO, "model__masks": True}, {"segm_mAP": 0.5}),
        ({"type": "dataset", "options": {"metric": "found"}}, {}, {"found": 6}),
    ],
)
def test_an_mmdet_detector_trains_and_is_scored(lab, options, changes, expected):
    result = lab.script(MMDET, eval=options | {"predict": "mmdet"}, **changes).run()
    assert result.weights["weight"] == 1.25  # `init_weights` gave 5, halved twice.
    assert {key: result.metrics[key] for key in expected} == pytest.approx(expected)


def test_predictions_carry_the_datasets_own_ids(lab):
    script = lab.script(
        MMDET, eval={"type": "coco", "predict": "mmdet"}, data__val=COCO
    )
    result = script.run()
    assert result.metrics["bbox_AP/cup"] == pytest.approx(1)
    script.run("--test", result.folder / "latest.pth")
    first = json.loads((result.folder / "test/predictions.json").read_text())[0]
    assert (first["image_id"], first["category_id"]) == (100, 7)


def test_an_mmedit_model_gives_one_result_per_sample(lab):
    result = lab.script(
        MMDET,
        model=call("toys.openmmlab.Restorer"),
        data__val_batch_size=1,
        eval={"type": "dataset", "predict": "mmedit", "options": {"metric": "rows"}},
    ).run()
    assert result.metrics["rows"] == 12


def test_an_mmengine_detector_is_grouped_and_scored(lab):
    scenes = call("toys.openmmlab.EngineScenes")
    assert mmengine_groups(EngineScenes()) == [False, True] * 3
    result = lab.script(
        model=call("toys.openmmlab.EngineDetector"),
        forward="mmengine",
        data={"train": scenes, "val": scenes, "batch_size": 2, "group_by": "mmengine"},
        data__collate="stack",
        eval=WITH_MASKS | {"predict": "mmengine"},
        workflow=[["train", 1], ["val", 1]],
    ).run()
    assert result.column("step") == [4, 8]  # Each group of three fills two batches.
    assert result.column("loss_box", "val")[-1] > 0
    assert result.metrics["bbox_mAP"] == pytest.approx(0.5)
    assert result.metrics["segm_mAP"] == pytest.approx(0.5)


def test_an_mmengine_train_step_that_is_passed_over_is_named(lab):
    result = lab.script(
        model=call("toys.openmmlab.SelfStepping"),
        forward="mmengine",
        data__train=call("toys.openmmlab.EngineScenes"),
        data__collate="stack",
    ).run()
    assert result.output.count("does not call SelfStepping.train_step") == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dist": "dp", "gpus": 2, "data__collate": "mmcv"}, "cannot split"),
        ({"eval": "evaluator", "data__val": COCO}, "needs `eval.evaluator`"),
        ({"model__width": {"_tuple_": 3}}, "`_tuple_` takes a list"),
        ({"lr_schedule": [{"policy": "linear", "begin": 2, "end": 2}]}, "come after"),
        ({"lr_schedule": [{"policy": "linear", "end": 0.5}]}, "parts of epochs"),
        ({"lr_schedule": [{"policy": "linear", "gamma": 2}]}, "unknown key `gamma`"),
        ({"lr_schedule": [{"_ref_": "a.b"}]}, "cannot be a phase"),
        (
            {"lr_schedule": [{"policy": "linear", "unit": "iters", "smooth": True}]},
            "no effect",
        ),
        (
            {
                "epochs": None,
                "iters": 9,
                "lr_schedule": [{"policy": "linear", "unit": "epochs"}],
            },
            "never apply",
        ),
    ],
)
def test_what_cannot_work_is_refused(lab, changes, message):
    assert message in lab.error(**changes)


@pytest.mark.slow
def test_phases_give_mmengines_values(tmp_path, pytestconfig):
    epochs = {"type": "EpochBasedTrainLoop", "max_epochs": 9}
    smooth, by_iter = {"convert_to_iter_based": True}, {"by_epoch": False}
    warm_up = {"type": "LinearLR", "start_factor": 0.01, "end": 12} | by_iter
    lists = [
        [warm_up, {"type": "CosineAnnealingLR", "eta_min": 1e-3}],
        [{"type": "CosineAnnealingLR", "T_max": 2, "eta_min_ratio": 0.1}, warm_up],
        [
            {"type": "LinearLR", "end": 1.5, "end_factor": 0.5} | smooth,
            {"type": "MultiStepLR", "begin": 2, "milestones": [1, 3, 3]} | smooth,
            {"type": "CosineAnnealingMomentum", "T_max": 4, "eta_min": 0.8, "end": 4}
            | smooth,
        ],
        [
            {"type": "ConstantLR", "end": 3},
            {"type": "StepLR", "step_size": 2, "gamma": 0.5},
            {"type": "ExponentialLR", "gamma": 0.99, "begin": 7, "end": 30} | by_iter,
            {"type": "PolyLR", "power": 0.9, "eta_min": 1e-5, "begin": 4},
        ],
    ]
    schedules = [{"train_cfg": epochs, "param_scheduler": each} for each in lists]
    assert_real_rates(schedules, tmp_path, [opencv(pytestconfig)])


def test_a_phase_has_one_value_per_position_in_any_order_of_asking():
    rise = Phase(linear_phase, 0, 5, 1, (0.2, 1.0))
    values = [chain_phases(1.0, position, rise) for position in (3, 9, 0, 3)]
    assert values == pytest.approx([0.8, 1.0, 0.2, 0.8])


def test_phases_resume_exactly(lab):
    phases = [
        {"policy": "quadratic", "end": 1, "smooth": True},
        {"policy": "CosineAnnealing", "unit": "iters", "begin": 6, "min_lr": 0.01},
    ]
    script = lab.script(lr_schedule=phases, log="1 iter")
    whole = script.run()
    assert whole.column("lr")[:6] == pytest.approx([n * n / 360 for n in range(1, 7)])
    resumed = script.run("--resume-from", whole.folder / "epoch_1.pth", work="again")
    assert resumed.column("lr")[-6:] == whole.column("lr")[-6:]
    assert_same(resumed.weights, whole.weights)
