"""COCO's figures, from hotcoco or pycocotools."""

import io
import math
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from hotcoco import COCO, COCOeval

from runtime.detections import Record, as_xywh, is_labelled, names_by_label
from runtime.errors import log
from runtime.reports import log_table


def coco_truth(records: Sequence[Record], names: dict[int, str]) -> Any:
    """Images and annotations are numbered anew, so no id of the user's can mislead."""
    images, annotations = [], []
    for number, record in enumerate(records, 1):
        masks = record.get("true_masks", []) or record.get("masks", [])
        height, width = masks[0]["size"] if masks else (1, 1)
        images.append({"id": number, "height": height, "width": width})
        columns = (
            as_xywh(record["true_boxes"]),
            record["true_labels"],
            record["area"],
            record["ignored"],
        )
        for place, (box, label, area, ignored) in enumerate(
            zip(*(c.tolist() for c in columns), strict=True)
        ):
            annotation = {
                "id": len(annotations) + 1,
                "image_id": number,
                "category_id": label,
            }
            annotation |= {"bbox": box, "area": area, "iscrowd": int(ignored)}
            if "true_masks" in record:
                annotation["segmentation"] = record["true_masks"][place]
            annotations.append(annotation)
    truth = COCO()
    categories = [{"id": label, "name": name} for label, name in sorted(names.items())]
    truth.dataset = {
        "info": {},
        "images": images,
        "annotations": annotations,
        "categories": categories,
    }
    truth.createIndex()
    return truth


def coco_detections(records: Sequence[Record], iou_type: str) -> Any:
    if iou_type == "bbox":
        return np.vstack(
            [
                np.column_stack(
                    [
                        np.full(len(r["boxes"]), number),
                        as_xywh(r["boxes"]),
                        r["scores"],
                        r["labels"],
                    ]
                )
                for number, r in enumerate(records, 1)
            ]
        )
    return [
        {"image_id": number, "category_id": label, "score": score, "segmentation": mask}
        for number, r in enumerate(records, 1)
        for label, score, mask in zip(
            r["labels"].tolist(), r["scores"].tolist(), r["masks"], strict=True
        )
    ]


def coco_mean(values: Any) -> float:
    """COCO marks with -1 what has no ground truth."""
    return float(values[values > -1].mean()) if (values > -1).any() else math.nan


def score_coco(
    records: Sequence[Record],
    dataset: Any,
    iou_types: Sequence[str],
    max_dets: Sequence[int],
) -> dict[str, float]:
    if not is_labelled(records):
        return {}
    # COCO breaks ties between scores by image id.
    records = sorted(
        records, key=lambda r: (isinstance(r["image_id"], str), r["image_id"])
    )
    names, caps, metrics = names_by_label(records, dataset), sorted(max_dets), {}
    main_cap = caps.index(100) if 100 in caps else -1
    for kind in iou_types:
        with redirect_stdout(io.StringIO()):
            truth, found = coco_truth(records, names), coco_detections(records, kind)
            scorer = COCOeval(
                truth, truth.loadRes(found) if len(found) else COCO(), kind
            )
            scorer.params.maxDets = caps
            scorer.evaluate()
            scorer.accumulate()
        # The axes are IoU, recall (of precision alone), class, object size and cap.
        precision, recall = np.asarray(scorer.eval["precision"]), np.asarray(
            scorer.eval["recall"]
        )
        figures = {
            "mAP": precision[..., 0, main_cap],
            "mAP_50": precision[0, ..., 0, -1],
            "mAP_75": precision[5, ..., 0, -1],
        }
        figures |= {
            f"mAP_{size}": precision[..., i, -1] for i, size in enumerate("sml", 1)
        }
        figures |= {f"AR@{cap}": recall[..., 0, i] for i, cap in enumerate(caps)}
        figures |= {f"AR_{size}": recall[..., i, -1] for i, size in enumerate("sml", 1)}
        for i, label in enumerate(sorted(names)):
            figures[f"AP/{names[label]}"] = precision[:, :, i, 0, main_cap]
            figures[f"AP_50/{names[label]}"] = precision[0, :, i, 0, -1]
        metrics |= {
            f"{kind}_{name}": coco_mean(values) for name, values in figures.items()
        }
    log.info(
        f"val COCO: IoU 0.50 to 0.95, at most {caps[main_cap]} detections per class and image"
    )
    log_table("class", metrics)
    return metrics
