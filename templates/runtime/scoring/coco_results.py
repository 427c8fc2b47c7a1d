"""Detections in COCO's results format."""

from collections.abc import Sequence
from typing import Any

from runtime.scoring.detections import Record, as_xywh
from runtime.slots import has


def coco_results(records: Sequence[Record], dataset: Any) -> list[Record]:
    """The detections in COCO's results format, with the dataset's own ids."""
    parts, results = getattr(dataset, "datasets", [dataset]), []
    maps = [getattr(part, "category_by_label", None) for part in parts]
    by_sample = (ids for ids, p in zip(maps, parts, strict=True) for _ in range(len(p)))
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
            results.append(result)
    return results
