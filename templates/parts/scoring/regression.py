"""Scoring numbers."""

from typing import Any

import numpy as np

from parts.scoring.classification import as_batch
from parts.scoring.ranks import Gather, alone


class RegressionErrors:
    """As in scikit-learn, several outputs are each scored, and the scores averaged."""

    def __init__(self) -> None:
        self.batches: list[Any] = []  # the sums that `add` makes of each

    def add(self, predictions: Any, targets: Any) -> None:
        found = as_batch(predictions).double().cpu().numpy()
        true = as_batch(targets).double().cpu().numpy()
        if found.squeeze().shape != true.squeeze().shape:
            shapes = f"outputs of {found.shape} and targets of {true.shape}"
            raise ValueError(f"`eval.type: regression` cannot pair {shapes}.")
        if not (np.isfinite(found).all() and np.isfinite(true).all()):
            raise ValueError("`eval.type: regression` got a number that is not finite.")
        outputs = true.shape[1] if true.ndim == 2 else 1  # A map's pixels are samples.
        true = true.reshape(-1, outputs)
        errors = found.reshape(-1, outputs) - true
        counts = np.full(outputs, len(true))
        sums = [
            counts,
            true.mean(0),
            true.var(0),
            abs(errors).sum(0),
            (errors**2).sum(0),
        ]
        self.batches.append(np.stack(sums))

    def result(self, gather: Gather = alone) -> dict[str, float]:
        batches = [batch for own in gather(self.batches) for batch in own]
        if not batches:
            return {}
        counts, means, variances, absolute, squared = np.stack(batches, 1)
        total = counts.sum(0)
        mean = means[0] + (counts * (means - means[0])).sum(0) / total
        spread = (counts * (variances + (means - mean) ** 2)).sum(0)
        missed = squared.sum(0)
        unexplained = np.divide(missed, spread, out=np.sign(missed), where=spread > 0)
        return {
            "mae": float(np.mean(absolute.sum(0) / total)),
            "rmse": float(np.mean(np.sqrt(missed / total))),
            "r2": float(np.mean(1 - unexplained)),
        }
