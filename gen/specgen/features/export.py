"""`--export`: its formats, and the batch that they are checked on."""

from dataclasses import dataclass

from specgen.basis.code import Code
from specgen.basis.rule import Problems, conflict, rule
from specgen.basis.switches import Switches
from specgen.basis.traits import Traits
from specgen.features.data import Data
from specgen.language.nodes import Node

# `pretrained` may write a model.safetensors of its own, which then serves for both.
FORMATS = ("pretrained", "safetensors", "torch", "onnx")
LIBRARIES = {
    "safetensors": ["safetensors"],
    "onnx": ["onnx", "onnxruntime", "onnxscript"],
}


@dataclass(frozen=True)
class Export:
    formats: str
    dataset: str
    collate: str
    predict: str
    select: str  # what a graph gives of the output, as a further argument
    names_labels: str  # the names of the model's outputs, where a config takes them
    libraries: list[str]


def selection(has: Switches, code: Code) -> str:
    if has.detects_by_adapter:
        return ', lambda output: {key: output[key] for key in ("logits", "pred_boxes")}'
    if has.spec["select.output"] and not has.spec["eval.predict"]:
        return f", lambda output: output[{code.value('select.output')}]"
    return ""


def plan_export(has: Switches, code: Code, data: Data, predict: str) -> Export:
    wanted = [name for name in FORMATS if name in has.spec["export"].plain()]
    names = "without_background(classes)" if has.detects else "classes"
    return Export(
        formats=f"{{{', '.join(f'{name!r}: export_{name}' for name in wanted)}}}",
        dataset=f"build_{has.exported_role}_set",
        collate=data.collate if has.exported_role == "train" else data.val_collate,
        predict=predict,
        select=selection(has, code),
        names_labels=names if "pretrained" in wanted else "",
        libraries=[each for name in wanted for each in LIBRARIES.get(name, [])],
    )


@rule
def exports_can_be_checked(spec: Node, traits: Traits) -> Problems:
    if not traits.exports:
        return
    if spec["vars"]["export"]:
        message = "`--export` is the script's own flag here"
        yield conflict(
            message, spec["vars"]["export"], spec["export"], "rename the var"
        )
    if spec["eval.predict"].value in ("mmdet", "mmengine") and traits.scores_boxes:
        message = "OpenMMLab's detectors cannot be exported from here"
        yield conflict(message, spec["export"], spec["eval.predict"])
