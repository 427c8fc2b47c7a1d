"""Accuracy, mIoU, PSNR, SSIM, the loss, and the user's own metrics."""

import numpy as np
import pytest
import torch
from PIL import Image
from scoring_cases import (
    IDENTITY,
    assert_includes,
    predictions,
    refusal,
    score,
    store,
)

from lab import VAL, call, ref
from toys.data import Points
from toys.faults import read_trace
from toys.scored import Lopsided

TRACED = {"env": {"TRACE": "trace"}}


def uniform(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def classes(*shape, among=3):
    return (uniform(*shape, seed=1) * among).long()


@pytest.mark.both_forms
def test_accuracy_counts_each_sample_once_even_if_a_rank_gets_none(lab):
    scores, labels = uniform(9, 4), classes(9, among=4)
    store(lab, zip(scores, labels, strict=True))
    options = {"type": "accuracy", "topk": [1, 2, 5]}
    script = lab.script(IDENTITY, eval=options, data__val_batch_size=5)
    better = (scores > scores.gather(1, labels[:, None])).sum(1)
    expected = {f"top{k}": int((better < k).sum()) / 9 for k in (1, 2, 5)}
    assert 0 < expected["top1"] < expected["top2"] < 1
    assert score(script).test_metrics == expected
    result = score(script, ranks=3, **TRACED)
    assert result.test_metrics == expected
    loaded = sorted(read_trace(lab.folder / "trace", "sample"))
    assert loaded == [[index, index // 5] for index in range(9)]
    assert predictions(result) == [
        {"index": index, "label": int(row.argmax()), "scores": row.tolist()}
        for index, row in enumerate(scores)
    ]


@pytest.mark.both_forms
def test_accuracy_takes_soft_targets_and_predicted_labels_but_no_single_logit(lab):
    script = lab.script(IDENTITY, eval="accuracy")
    store(lab, [(torch.tensor([0.0, 1]), torch.tensor([p, 1 - p])) for p in (0.1, 0.8)])
    assert score(script).test_metrics == {"top1": 0.5}
    store(lab, [(2, 2), (1, 0), (0, 0), (1, 1)])
    assert score(script).test_metrics == {"top1": 0.75}
    store(lab, [(torch.ones(1), torch.zeros(1))] * 2)
    assert "Expected a score per class" in refusal(script)


@pytest.mark.both_forms
def test_miou_equals_scikit_learns_on_any_number_of_ranks(lab):
    from sklearn.metrics import accuracy_score, jaccard_score, recall_score

    scores, labels = uniform(3, 4, 6, 7), classes(3, 6, 7)
    scores[:, 3], labels[:, 0] = -1, 9
    store(lab, zip(scores, labels, strict=True))
    options = {"type": "miou", "num_classes": 4, "ignore_index": 9}
    script = lab.script(IDENTITY, eval=options, data__test__classes=list("abcd"))
    pair = labels[labels != 9].tolist(), scores.argmax(1)[labels != 9].tolist()
    by_class = jaccard_score(*pair, average=None)
    expected = {"mIoU": by_class.mean(), "aAcc": accuracy_score(*pair)}
    expected |= {"mAcc": recall_score(*pair, average="macro"), "IoU/b": by_class[1]}
    for ranks in (1, 3):
        result = score(script, ranks=ranks)
        assert_includes(result.test_metrics, expected, 1e-12)
    assert "IoU/d" not in result.test_metrics
    saved = Image.open(result.folder / "test" / predictions(result)[2]["file"])
    assert np.array(saved).tolist() == scores[2].argmax(0).tolist()


@pytest.mark.both_forms
@pytest.mark.parametrize(
    "loss",
    [
        call("torch.nn.CrossEntropyLoss", ignore_index=0),
        call("torch.nn.functional.cross_entropy", _partial_=True, ignore_index=0),
    ],
)
def test_miou_leaves_out_the_pixels_that_the_loss_ignores(lab, loss):
    scores, labels = uniform(2, 3, 6, 7), classes(2, 6, 7)
    store(lab, zip(scores, labels, strict=True))
    kinds = {"type": ["miou", "loss"], "num_classes": 3}
    metrics = score(lab.script(IDENTITY, eval=kinds, loss=loss)).test_metrics
    hits = (scores.argmax(1) == labels)[labels != 0]
    assert metrics["aAcc"] == pytest.approx(hits.double().mean().item())


@pytest.mark.both_forms
def test_miou_refuses_what_it_would_miscount(lab):
    script = lab.script(IDENTITY, eval={"type": "miou", "num_classes": 3})
    for sample, cause in [
        ((uniform(3, 2, 4), torch.full((2, 4), 3)), "Label 3 is neither below"),
        ((uniform(3, 2, 4), classes(4, 2)), "the target torch.Size([4, 2])"),
        ((uniform(1, 2, 4), classes(2, 4)), "Expected a score per class"),
    ]:
        store(lab, [sample])
        assert cause in refusal(script)


@pytest.mark.parametrize(("channel", "quantize"), [("Y", True), ("rgb", False)])
def test_psnr_and_ssim_are_means_of_scikit_images_scores(lab, channel, quantize):
    from skimage.color import rgb2ycbcr
    from skimage.metrics import peak_signal_noise_ratio, structural_similarity

    def pixels(image):
        array = image.double().permute(1, 2, 0).numpy()[1:-1, 1:-1] * 255
        array = array.clip(0, 255).round() if quantize else array
        return rgb2ycbcr(array / 255)[..., :1] if channel == "Y" else array

    targets = uniform(3, 3, 15, 20)
    outputs = targets + uniform(3, 3, 15, 20, seed=1) * uniform(3, 1, 1, 1)
    store(lab, zip(outputs, targets, strict=True))
    pairs = [tuple(map(pixels, pair)) for pair in zip(targets, outputs, strict=True)]
    window = {"gaussian_weights": True, "use_sample_covariance": False}
    psnr = [peak_signal_noise_ratio(*pair, data_range=255) for pair in pairs]
    ssim = [
        structural_similarity(*pair, data_range=255, channel_axis=2, **window)
        for pair in pairs
    ]
    options = {"channel": channel, "quantize": quantize, "crop_border": 1}
    script = lab.script(IDENTITY, eval={"type": ["psnr", "ssim"]} | options)
    result = score(script, ranks=1 + 2 * quantize)
    expected = {"psnr": np.mean(psnr), "ssim": np.mean(ssim)}
    assert result.test_metrics == pytest.approx(expected, abs=1e-9)
    assert f"channel {channel.lower()}, border 1 cropped" in result.output


@pytest.mark.both_forms
def test_psnr_of_equal_images_of_clips_and_of_a_wrong_range(lab):
    script = lab.script(IDENTITY, eval="psnr")
    store(lab, [(uniform(4, 5), uniform(4, 5))])
    result = score(script)
    assert (result.test_metrics, "WARNING" in result.output) == ({"psnr": 100}, False)
    frames = torch.tensor([0.2, 1.0]).view(2, 1, 1, 1).expand(2, 3, 4, 5)
    store(lab, [(frames, torch.zeros(2, 3, 4, 5))])
    assert score(script).test_metrics["psnr"] == pytest.approx(-10 * np.log10(0.2))
    store(lab, [(255 * uniform(1, 4, 5), 255 * uniform(1, 4, 5, seed=1))] * 2)
    assert "Set `eval.data_range`" in refusal(script)


@pytest.mark.both_forms
def test_images_that_cannot_be_scored_are_refused(lab):
    script = lab.script(IDENTITY, eval={"type": "ssim", "crop_border": 2})
    for shapes, cause in [
        ([(3, 20, 20), (1, 20, 20)], "the target torch.Size([1, 20, 20])"),
        ([(3, 14, 20)] * 2, "SSIM needs 11 x 11 pixels, but has [10, 16]"),
        ([(3, 4, 20)] * 2, "`eval.crop_border` leaves nothing"),
    ]:
        store(lab, [tuple(uniform(*shape) for shape in shapes)])
        assert cause in refusal(script)


@pytest.mark.both_forms
def test_the_ensemble_undoes_all_eight_views_of_an_oblong_image(lab):
    images, views = uniform(2, 3, 5, 8), []
    for flips in ([], [2], [3], [2, 3]):
        views.append(Lopsided()(images.flip(flips)).flip(flips))
        views.append(Lopsided()(images.flip(flips).mT).mT.flip(flips))
    mean = torch.stack(views).mean(0)
    store(lab, zip(images, mean, strict=True))
    model, options = call("toys.scored.Lopsided"), {"type": "psnr", "quantize": False}
    single = score(lab.script(IDENTITY, model=model, eval=options))
    assert single.test_metrics["psnr"] < 30
    result = score(lab.script(IDENTITY, model=model, eval=options | {"ensemble": True}))
    assert result.test_metrics["psnr"] == 100
    saved = np.array(Image.open(result.folder / "test/images/000001.png"))
    assert abs(saved - 255 * mean[1].permute(1, 2, 0).numpy()).max() < 0.501


@pytest.mark.both_forms
@pytest.mark.parametrize(
    ("options", "sample"),
    [
        (["accuracy", "loss"], (uniform(3), 1)),
        ({"type": "miou", "num_classes": 3}, (uniform(3, 2, 2), classes(2, 2))),
        (["psnr", "ssim"], (uniform(11, 11), uniform(11, 11))),
    ],
)
def test_running_totals_keep_no_outputs(lab, options, sample):
    store(lab, [sample] * 20)
    model = call("toys.scored.Forgetful")
    score(lab.script(IDENTITY, model=model, eval=options), **TRACED)
    assert max(read_trace(lab.folder / "trace", "alive")) <= [2]


@pytest.mark.both_forms
def test_the_loss_is_a_mean_over_samples_not_over_batches(lab):
    scores, labels = uniform(5, 3), classes(5)
    store(lab, zip(scores, labels, strict=True))
    expected = float(torch.nn.functional.cross_entropy(scores, labels))
    result = score(lab.script(IDENTITY, eval="loss"), ranks=2)
    assert result.test_metrics == pytest.approx({"loss": expected})
    assert [entry["prediction"] for entry in predictions(result)] == scores.tolist()


@pytest.mark.both_forms
@pytest.mark.parametrize("always", [True, False])
def test_a_model_enters_train_mode_only_if_its_loss_needs_it(lab, always):
    model = call("toys.scored.ModeNet", always=always)
    script = lab.script(model=model, forward="loss_dict", data__val=VAL, eval="loss")
    assert_includes(script.run().metrics, {"own_mode": float(not always), "norm": 0})


def test_a_dataset_scores_all_results_in_its_own_order(lab):
    script = lab.script(
        IDENTITY,
        data__test=call("toys.scored.SelfScoring", size=7),
        eval={"type": "dataset", "options": {"scale": 10}},
    )
    places = (Points(7).points.sum(1) > 0).nonzero().sum()
    expected = {"count": 7, "places": 10 * int(places)}
    assert score(script, ranks=3).test_metrics == expected


def test_a_mapping_goes_to_the_model_as_in_openmmlab(lab):
    dataset = call("toys.scored.SelfScoring", size=3, keys=["points", "labels"])
    model = call("toys.scored.OpenMMLabNet")
    result = score(
        lab.script(IDENTITY, model=model, data__test=dataset, eval="dataset")
    )
    assert result.test_metrics == {"count": 3, "places": 0}


@pytest.mark.both_forms
@pytest.mark.slow
def test_torchmetrics_objects_give_what_they_give_on_the_whole_set(lab):
    from torchmetrics.classification import MulticlassAccuracy

    from toys.scored import bundle

    scores, labels = uniform(13, 3), classes(13)
    store(lab, zip(scores, labels, strict=True))
    target = "torchmetrics.classification.MulticlassAccuracy"
    kinds = [call(target, num_classes=3, top_k=k) for k in (1, 2)]
    script = lab.script(IDENTITY, eval=[*kinds, call("toys.scored.bundle")])
    together = bundle()(scores, labels)
    expected = {
        "MulticlassAccuracy": MulticlassAccuracy(3)(scores, labels),
        "MulticlassAccuracy_2": MulticlassAccuracy(3, top_k=2)(scores, labels),
        "MulticlassF1Score": together["MulticlassF1Score"],
    }
    for label, recall in enumerate(together["MulticlassRecall"]):
        expected[f"MulticlassRecall/{label}"] = recall
    for ranks in (1, 3):
        metrics = score(script, ranks=ranks).test_metrics
        assert metrics == pytest.approx({k: float(v) for k, v in expected.items()})


@pytest.mark.both_forms
@pytest.mark.parametrize(
    ("widths", "kind"), [([2] * 4, "Tensor"), ([1, 2] * 2, "list")]
)
def test_a_function_gets_the_whole_set_once_and_in_order(lab, widths, kind):
    store(lab, [(torch.eye(1, width)[0] * n, 0) for n, width in enumerate(widths)])
    kinds = [ref("toys.scored.describe"), call("toys.scored.make_constant", value=3)]
    script = lab.script(IDENTITY, eval=kinds, data__val_batch_size=1)
    result = score(script, ranks=3, **TRACED)
    assert read_trace(lab.folder / "trace", "metric") == [[kind, [0, 1, 2, 3]]]
    nested = {"nested/pair/0": 1, "nested/pair/1": 2}
    assert result.test_metrics == {"count": 4, "make_constant": 3} | nested


@pytest.mark.both_forms
def test_an_output_with_keys_needs_select(lab):
    store(lab, [{"x": torch.tensor([0.0, 1]), "y": 1}] * 2)
    base = IDENTITY | {"model": call("toys.scored.Keyed"), "eval": "accuracy"}
    assert "A batch has the keys ['x', 'y']: set `select`" in refusal(lab.script(base))
    keys = {"inputs": "x", "targets": "y"}
    assert "the keys ['out', 'aux']: set `select.output`" in refusal(
        lab.script(base, select=keys)
    )
    script = lab.script(base, select=keys | {"output": "out"})
    assert score(script).test_metrics == {"top1": 1}
