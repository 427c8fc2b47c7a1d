"""Evaluating as OpenMMLab's projects do."""

import importlib
from typing import Any

from parts.base.devices import to_cpu
from runtime.core.world import on_main
from runtime.data.held_out import in_dataset_order
from runtime.scoring.user_metrics import named_numbers


def predict_mmengine(model: Any, batch: Any) -> tuple[Any, Any]:
    """Each data sample holds both the prediction and the truth."""
    samples = [
        s.to_dict() if hasattr(s, "to_dict") else s for s in model.val_step(batch)
    ]
    return samples, samples


class EvaluatorScores:
    """Each rank feeds an mmengine Evaluator, and rank 0 computes its metrics."""

    def __init__(self, evaluator: Any, dataset: Any) -> None:
        evaluator.dataset_meta = getattr(dataset, "metainfo", None)
        self.evaluator = evaluator
        self.kept: dict[int, list[Any]] = {}

    def add(self, indices: Any, predictions: Any, batch: Any) -> None:
        self.evaluator.process(data_samples=predictions, data_batch=batch)
        self.kept[indices[0]] = [to_cpu(m.results) for m in self.evaluator.metrics]
        for metric in self.evaluator.metrics:
            metric.results = []

    def compute(self, batches: list[Any]) -> dict[str, float]:
        scores: dict[str, Any] = {}
        for place, metric in enumerate(self.evaluator.metrics):
            own = metric.compute_metrics([r for batch in batches for r in batch[place]])
            scores |= {metric.prefix: own} if metric.prefix else own
        return named_numbers(scores, "score")

    def result(self) -> dict[str, float]:
        batches = in_dataset_order(self.kept)
        return dict(on_main(lambda: self.compute(batches)))


def predict_mmdet(model: Any, batch: Any) -> tuple[Any, Any]:
    """Results in the original image's pixels, as `dataset.evaluate` takes them."""

    def encoded(pair: Any) -> Any:
        boxes, masks = pair
        return boxes, importlib.import_module("mmdet.core").encode_mask_results(masks)

    results = model(return_loss=False, rescale=True, **batch)
    for place, result in enumerate(results):
        if isinstance(result, tuple):
            results[place] = encoded(result)
        elif isinstance(result, dict) and "ins_results" in result:
            result["ins_results"] = encoded(result["ins_results"])
    return results, None


def predict_mmedit(model: Any, batch: Any) -> tuple[Any, Any]:
    """mmedit's models score one sample at a time, and the dataset takes the mean."""
    return [model(test_mode=True, **batch)], None
