"""`save_images: {pick: worst}`: keeping the samples with the most errors."""

import json
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from parts.scoring.images import save_picture
from runtime.core.world import world
from runtime.features.mistakes.judging import Verdict
from runtime.features.mistakes.naming import file_of


class Worst:
    """The images of the worst samples so far. Of two that tie, the earlier stays."""

    def __init__(self, count: int, judge: Callable[..., Verdict], dataset: Any) -> None:
        self.count = count
        self.judge = judge
        self.dataset = dataset
        self.drawn: dict[tuple[float, int], Any] = {}  # by errors and minus the index

    def add(self, indices: Any, images: Any, predictions: Any, targets: Any) -> None:
        if targets is None:
            targets = [None] * len(indices)
        for index, *sample in zip(indices, images, predictions, targets, strict=True):
            errors, draw = self.judge(*sample, self.dataset)
            rank = (math.inf if math.isnan(errors) else errors, -index)
            if len(self.drawn) == self.count and rank > min(self.drawn):
                del self.drawn[min(self.drawn)]
            if len(self.drawn) < self.count and errors != -math.inf:
                self.drawn[rank] = draw()

    def write(self, folder: Path) -> None:
        """Each under its own file's name, and `worst.json` with the worst first."""
        drawn = {k: v for own in world.gather(self.drawn) for k, v in own.items()}
        if world.rank > 0 or not drawn:
            return
        shutil.rmtree(folder, ignore_errors=True)
        listed = []
        for rank in sorted(drawn, reverse=True)[: self.count]:
            errors = rank[0]
            index = -rank[1]
            source = file_of(self.dataset, index)
            name = source.stem if source else f"sample_{index}"
            while (folder / f"{name}.png").exists():
                name += f"_{index}"
            save_picture(drawn[rank], folder, name)
            entry = {"picture": f"{name}.png", "index": index, "errors": errors}
            listed.append(entry | {"file": source and str(source)})
        (folder / "worst.json").write_text(f"{json.dumps(listed, indent=1)}\n")
