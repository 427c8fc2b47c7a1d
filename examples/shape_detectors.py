"""Small detectors for `examples.shapes.Boxes`, from torchvision's parts."""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.rpn import concat_box_prediction_layers
from torchvision.ops import MultiScaleRoIAlign


class Backbone(nn.Sequential):
    out_channels = 16

    def __init__(self) -> None:
        super().__init__(
            nn.Conv2d(3, 16, 5, stride=2, padding=2),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 16, 7, stride=2, padding=3),
            nn.ReLU(),
        )


class Detector(FasterRCNN):  # type: ignore[misc]
    """A Faster R-CNN that also has mmdetection's `train_step`."""

    def __init__(self) -> None:
        super().__init__(
            Backbone(),
            min_size=32,
            max_size=40,
            size_divisible=4,
            rpn_anchor_generator=AnchorGenerator(((16,),), ((1.0,),)),
            box_roi_pool=MultiScaleRoIAlign(["0"], 2, 1),
            box_head=TwoMLPHead(16 * 2 * 2, 32),
            box_predictor=FastRCNNPredictor(32, 4),
            box_batch_size_per_image=16,
            box_score_thresh=0.0,
        )

    def train_step(self, batch: Any, optimizer: Optimizer) -> dict[str, Any]:
        terms = self(*batch)
        loss = sum(terms.values())
        log_vars = {name: term.item() for name, term in terms.items()}
        return {"loss": loss, "log_vars": log_vars, "num_samples": len(batch[0])}


def predict_proposals(model: Any, batch: Any) -> tuple[list[dict[str, Tensor]], Any]:
    """An `eval.predict` for any Faster R-CNN: what its RPN proposes, with the scores.

    For recall at 1000, the model's `rpn_post_nms_top_n_test` must be at least that.
    """
    images, targets = batch
    resized, _ = model.transform(images)
    features = model.backbone(resized.tensors)
    levels = [features] if isinstance(features, Tensor) else list(features.values())
    objectness, offsets = model.rpn.head(levels)
    anchors = model.rpn.anchor_generator(resized, levels)
    anchors_per_level = [level[0].numel() for level in objectness]
    objectness, offsets = concat_box_prediction_layers(objectness, offsets)
    decoded = model.rpn.box_coder.decode(offsets, anchors).view(len(images), -1, 4)
    boxes, scores = model.rpn.filter_proposals(
        decoded, objectness, resized.image_sizes, anchors_per_level
    )
    found = [{"boxes": b, "scores": s} for b, s in zip(boxes, scores, strict=True)]
    sizes = [image.shape[-2:] for image in images]
    return model.transform.postprocess(found, resized.image_sizes, sizes), targets
