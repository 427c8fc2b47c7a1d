"""Detections in COCO's results format."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from parts.scoring.detections import Record, as_xywh


def category_ids(dataset: Any) -> Iterator[Any]:
    """For each sample, the ids by label that its own annotation file has, if any."""
    *earlier, last = getattr(dataset, "datasets", [dataset])
    for part in earlier:
        yield from itertools.repeat(getattr(part, "category_by_label", None), len(part))
    yield from itertools.repeat(getattr(last, "category_by_label", None))


def coco_results(records: Iterable[Record], dataset: Any) -> Iterator[Record]:
    """The detections in COCO's results format, with the dataset's own ids."""
    for record, ids in zip(records, category_ids(dataset), strict=False):
        columns = (record["labels"], as_xywh(record["boxes"]), record["scores"])
        rows = zip(*(column.tolist() for column in columns), strict=True)
        for place, (label, box, score) in enumerate(rows):
            if ids and label not in ids:
                continue  # Any number for it could be taken for another category.
            result = {
                "image_id": record["image_id"],
                "category_id": ids[label] if ids else label,
                "bbox": box,
                "score": score,
            }
            if record.get("masks"):
                result["segmentation"] = record["masks"][place]
            yield result
