"""Each scorer equals the reference on the whole set, however the samples arrive.

| Scorer | Takes |
|---|---|
| accuracy, confusion | Scores of shape (N, C) without NaN, or integer labels; labels from 0 to C - 1 of any type that holds them, the ignored one, or rows that add up to 1 |
| miou | Scores of shape (C, H, W) or a map of labels; a map of whole labels below C, or ignored ones |
| loss | Any loss; torch's count by their own denominators |
"""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as reference
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAUROC, MulticlassAveragePrecision

from parts.scoring.classification import Hits, top1_hits
from parts.scoring.means import Means
from parts.scoring.restoration import Pixels
from parts.scoring.segmentation import PixelCounts
from parts.scoring.user_metrics import FedMetric, without_ignored
from parts.training.denominators import denominator, is_summed
from runtime.features.mistakes.confusion import ClassPairs, score_confusion

quick = settings(max_examples=30, derandomize=True, deadline=None, database=None)
SEEDS = st.integers(0, 2**16)
SIZES = st.integers(1, 9)
TYPES = st.sampled_from([torch.uint8, torch.int16, torch.int64, torch.float32])


def batches(size, *tensors):
    return zip(*(tensor.split(size) for tensor in tensors), strict=True)


def classified(seed, ignored, classes=200):
    """Class 156 is -100 as a byte."""
    torch.manual_seed(seed)
    labels = torch.tensor([0, 1, 156, 199, ignored])[torch.randint(5, (24,))]
    labels[0] = 156
    scores = torch.randn(24, classes)
    scores += 3 * one_hot(labels.clamp(0, classes - 1), classes)
    return scores, labels


@quick
@given(SEEDS, SIZES, TYPES, st.sampled_from([-100, 0, 255]))
def test_accuracy_and_confusion(tmp_path_factory, seed, size, dtype, ignored):
    scores, labels = classified(seed, ignored)
    if dtype == torch.uint8:
        labels = labels.clamp(min=0)
    hits, pairs, firsts = Hits([1, 3], ignored), ClassPairs(ignored), []
    for batch in batches(size, scores, labels.to(dtype)):
        hits.add(*batch)
        pairs.add(*batch)
        firsts += top1_hits(*batch, ignored)
        kept = without_ignored(*batch, ignored)
        if not dtype.is_floating_point:
            assert len(kept[1] if kept else []) == (batch[1].long() != ignored).sum()
    scores, labels = scores[labels != ignored], labels[labels != ignored]
    for k in (1, 3):
        right = reference.top_k_accuracy_score(labels, scores, k=k, labels=range(200))
        assert hits.result()[f"top{k}"] == pytest.approx(right)
    assert sum(firsts) / len(firsts) == hits.result()["top1"]
    if seed % 8 == 0:  # It draws a large picture.
        found = score_confusion(
            pairs.total(), [], tmp_path_factory.mktemp("f1"), [ignored]
        )
        predicted = scores.argmax(1)
        present = sorted({*labels.tolist(), *predicted.tolist()} - {ignored})
        right = reference.f1_score(labels, predicted, labels=present, average="macro")
        assert found["macro_f1"] == pytest.approx(right)


SCORES = torch.tensor([[2.0, 1, 0], [0, 1, 2]])


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float16])
def test_one_hot_targets_are_labels(dtype):
    assert top1_hits(SCORES, torch.eye(3, dtype=dtype)[:2]) == [True, False]


@pytest.mark.parametrize(
    "scorer", [Hits([1], -100).add, ClassPairs(-100).add, top1_hits]
)
@pytest.mark.parametrize(
    ("scores", "targets", "cause"),
    [
        (SCORES, [[1, 1, 0], [0, 0, 1]], "several classes"),
        (SCORES, [[0, 0, 0], [0, 0, 1]], "or none"),
        (SCORES, [0, 3], "from 0 to 2"),
        (SCORES, [-1, 0], "from 0 to 2"),
        (SCORES, [0.5, 1], "from 0 to 2"),
        (SCORES, [[0, 1], [1, 2]], "for each sample"),
        (SCORES[:, :1], [0, 1], "score per class"),
        (SCORES[:, 0], [0, 1], "score per class"),
        (SCORES * torch.nan, [0, 1], "NaN"),
    ],
)
def test_other_targets_or_scores_stop_a_classifiers_score(
    scorer, scores, targets, cause
):
    with pytest.raises(ValueError, match=cause):
        scorer(scores, torch.tensor(targets))


@quick
@given(SEEDS, SIZES, TYPES, st.sampled_from([0, 2, 255]))
def test_miou(seed, size, dtype, ignored):
    torch.manual_seed(seed)
    masks = torch.tensor([0, 1, 2, 3, ignored])[torch.randint(5, (9, 6, 5))]
    scores = torch.randn(9, 4, 6, 5)
    counts = PixelCounts(4, ignored, -100)
    for batch in batches(size, scores, masks.to(dtype)):
        counts.add(*batch)
    true, predicted = masks[masks != ignored], scores.argmax(1)[masks != ignored]
    options = {"labels": sorted({0, 1, 2, 3} - {ignored}), "average": "macro"}
    found = counts.result(None)
    assert found["mIoU"] == pytest.approx(
        reference.jaccard_score(true, predicted, **options)
    )
    assert found["mAcc"] == pytest.approx(
        reference.recall_score(true, predicted, **options)
    )
    assert found["aAcc"] == pytest.approx(reference.accuracy_score(true, predicted))


def test_masks_that_are_scaled_or_lose_their_objects_stop_miou():
    scores = torch.zeros(1, 2, 1, 2)
    with pytest.raises(ValueError, match="whole labels"):
        PixelCounts(2, 255, -100).add(scores, torch.tensor([[[0, 1 / 255]]]))
    counts = PixelCounts(2, 255, -100)
    counts.add(scores, torch.tensor([[[0, 255]]]))
    with pytest.raises(SystemExit, match="only 0 and 255"):
        counts.result(None)


@pytest.mark.parametrize(("data_range", "white"), [(1, 255), (255, 1), (1, -1)])
def test_images_of_another_range_stop_psnr(data_range, white):
    images = torch.linspace(0, white, 12).view(1, 3, 2, 2)
    with pytest.raises(ValueError, match="eval.data_range"):
        list(Pixels(data_range, 0, "rgb", True).pairs(images, images))


@quick
@given(SEEDS, SIZES, st.booleans())
def test_torchmetrics_gets_logits_and_probabilities_alike(seed, size, are_logits):
    torch.manual_seed(seed)
    labels = torch.arange(24) % 3
    logits = 0.5 + 0.3 * torch.randn(24, 3)
    logits[seed % 24] = 4 * torch.randn(3).abs() + 1
    binary = FedMetric(MetricCollection([BinaryAUROC()]))
    several = FedMetric(MulticlassAveragePrecision(3))
    for scores, true in batches(size, logits, labels):
        several.add(scores if are_logits else scores.softmax(1), true)
        binary.add(
            scores[:, 0] if are_logits else scores[:, 0].sigmoid(), true.clamp(max=1)
        )
    right = reference.roc_auc_score(labels > 0, logits[:, 0])
    assert binary.compute()["BinaryAUROC"] == pytest.approx(right, abs=1e-6)
    right = reference.average_precision_score(one_hot(labels), logits.softmax(1))
    assert several.compute() == pytest.approx(right, abs=1e-6)


BY_CLASS = torch.tensor([0.2, 1, 5])
LOSSES = [
    None,
    nn.CrossEntropyLoss(BY_CLASS),
    nn.CrossEntropyLoss(ignore_index=2, label_smoothing=0.1),
    nn.CrossEntropyLoss(reduction="sum"),
    nn.NLLLoss(BY_CLASS, ignore_index=0),
    partial(cross_entropy, weight=BY_CLASS, ignore_index=1),
    lambda scores, labels: cross_entropy(scores, labels),
]


def whole_set_loss(criterion, pairs):
    means = Means(is_summed(criterion))
    for scores, targets in pairs:
        loss = (criterion or cross_entropy)(scores, targets)
        means.add({"loss": loss}, denominator(targets, range(len(targets)), criterion))
    return means.result()["loss"]


@quick
@given(SEEDS, SIZES, st.sampled_from(LOSSES), st.sampled_from([(), (5,), (2, 3)]))
def test_a_loss_over_labels_is_the_whole_sets(seed, size, criterion, shape):
    torch.manual_seed(seed)
    ignored = getattr(criterion, "keywords", getattr(criterion, "__dict__", {}))
    labels = torch.randint(3, (20, *shape))
    labels[torch.rand(labels.shape) < 0.4] = ignored.get("ignore_index", -100)
    labels[1] = ignored.get("ignore_index", -100)
    scores = torch.randn(20, 3, *shape)
    right = (criterion or cross_entropy)(scores, labels)
    found = whole_set_loss(criterion, batches(size, scores, labels))
    assert found == pytest.approx(float(right), rel=1e-5)


@pytest.mark.parametrize("criterion", [nn.L1Loss(), nn.MSELoss(reduction="sum")])
def test_a_loss_over_images_of_several_sizes_is_the_whole_sets(criterion):
    torch.manual_seed(0)
    pairs = [torch.randn(2, 1, 3, side, side) * side for side in (2, 7)]
    joined = torch.cat([pair.flatten(1) for pair in pairs], 1)
    assert whole_set_loss(criterion, pairs) == pytest.approx(float(criterion(*joined)))
