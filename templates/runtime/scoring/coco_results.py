"""Detections in COCO's results format."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from runtime.scoring.detections import Record, as_xywh
from runtime.slots import has


def coco_results(records: Iterable[Record], dataset: Any) -> Iterator[Record]:
    """The detections in COCO's results format, with the dataset's own ids."""
    parts = getattr(dataset, "datasets", [dataset])
    *maps, last = [getattr(part, "category_by_label", None) for part in parts]
    spans = map(itertools.repeat, maps, map(len, parts))
    by_sample = itertools.chain(*spans, itertools.repeat(last))
    for record, ids in zip(records, by_sample, strict=False):
        columns = (record["labels"], as_xywh(record["boxes"]), record["scores"])
        rows = zip(*(column.tolist() for column in columns), strict=True)
        if has.scores_masks:
            masks = iter(record.get("masks", []))
        for label, box, score in rows:
            if has.scores_masks:
                mask = next(masks, None)
            if ids and label not in ids:
                continue  # Any number for it could be taken for another category.
            result = {
                "image_id": record["image_id"],
                "category_id": ids[label] if ids else label,
                "bbox": box,
                "score": score,
            }
            if has.scores_masks:
                result |= {"segmentation": mask} if mask else {}
            yield result
