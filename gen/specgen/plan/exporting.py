"""`--export`: its formats, and the batch that they are checked on."""

from dataclasses import dataclass

from specgen.plan.switches import Switches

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
    predict: str
    names_labels: str  # the names of the model's outputs, where a config takes them
    libraries: list[str]


def plan_export(has: Switches, predict: str) -> Export:
    wanted = [name for name in FORMATS if name in has.spec["export"].plain()]
    names = "without_background(classes)" if has.detects else "classes"
    return Export(
        formats=f"{{{', '.join(f'{name!r}: export_{name}' for name in wanted)}}}",
        dataset=f"build_{has.exported_role}_set",
        predict=predict,
        names_labels=names if "pretrained" in wanted else "",
        libraries=[each for name in wanted for each in LIBRARIES.get(name, [])],
    )
