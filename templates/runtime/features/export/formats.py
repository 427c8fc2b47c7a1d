"""Each format: writing it into a folder, reading it back, and how far that is off.

Their libraries are imported where they are used, since training does not need them.
"""

import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from runtime.core.names import State, log
from runtime.core.world import world
from runtime.features.export.example import Example, largest_gap, named_tensors

# Those of other weights, and records that could tell more than the model.
EARLIER_FILES = (
    *("model[.-]*", "adapter_*", "config.json", "state_dict.safetensors"),
    *("runs.jsonl", "uncommitted_*.diff", "export.log", "status.json"),
)


def export_safetensors(example: Example, folder: Path) -> float:
    from safetensors.torch import load_file, save_file

    path = folder / "model.safetensors"
    if path.exists():  # `save_pretrained` has written it, perhaps under other names.
        model = example.rebuild()
        _, unknown = model.load_state_dict(load_file(path), strict=False)
        with suppress(ValueError):
            if not unknown:
                return largest_gap(example.predictions_of(model), example.expected)
        path = folder / "state_dict.safetensors"
        log.info(
            f"model.safetensors is for `from_pretrained`. {path.name} is the model's own."
        )
    # The format knows no shared tensors, so each name gets a copy.
    state = {
        k: v.cpu().contiguous().clone() for k, v in example.model.state_dict().items()
    }
    save_file(state, path, {"format": "pt"})
    model = example.rebuild()
    model.load_state_dict(load_file(path))
    return largest_gap(example.predictions_of(model), example.expected)


def adapter_hint(model: nn.Module, loaded: nn.Module) -> str:
    """What an adapter that gives other outputs than the model lacks."""
    theirs = dict(loaded.named_buffers())
    for name, buffer in model.named_buffers():
        if name in theirs and not buffer.cpu().equal(theirs[name].cpu()):
            remedy = (
                "Name that module in `freeze`, or among the adapter's `modules_to_save`"
            )
            return f". Training has moved the statistics in {name}. {remedy}"
    return ". A new head must be among the adapter's `modules_to_save`"


def export_pretrained(example: Example, folder: Path) -> float:
    model: Any = example.model
    if not hasattr(model, "save_pretrained"):
        raise ValueError(f"{type(model).__name__} has no `save_pretrained`")
    model.save_pretrained(str(folder))
    if (folder / "adapter_config.json").exists():  # peft's, without the model under it
        other = example.rebuild()
        # Prompt tuning puts no layer into its base, and so has none to unload.
        base = other.unload() if hasattr(other, "unload") else other.get_base_model()
        loaded = type(model).from_pretrained(base, str(folder))
        hint = adapter_hint(model, loaded)
    else:
        loaded = type(model).from_pretrained(str(folder))
        hint = ""
    found = example.predictions_of(loaded.to(world.device))
    try:
        return largest_gap(found, example.expected)
    except ValueError as error:
        raise ValueError(f"{error}{hint}") from error


def traced(example: Example) -> Any:
    """A graph for any batch size."""
    example.record_call()
    if not example.inputs:
        raise ValueError("a graph takes tensors, and the model is not called with any")
    inputs = tuple(example.inputs.values())
    for name, tensor in example.inputs.items():
        if tensor.dim() and len(tensor) != 3:
            raise ValueError(
                f"its input {name} does not have the batch as its first axis"
            )
    shapes = tuple({0: torch.export.Dim.DYNAMIC} if t.dim() else None for t in inputs)
    program = torch.export.export(example.eval(), inputs, dynamic_shapes=(shapes,))
    for symbol, sizes in program.range_constraints.items():
        # Its name starts with `u` if data decides it. A GPU's kernels set high limits.
        if str(symbol).startswith("s") and sizes.upper < 2**15:
            raise ValueError(f"the graph holds only for batches of up to {sizes.upper}")
    # The files are shared, so they get no sample and no path of this machine.
    program.example_inputs = (tuple(map(torch.zeros_like, inputs)), {})
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    return program


def gap_at_any_size(example: Example, run: Callable[[list[Tensor]], Any]) -> float:
    """On the whole batch, on its first sample, and on the batch twice over."""
    gaps = []
    for rows in ([0, 1, 2], [0], [0, 1, 2] * 2):
        inputs = [t[rows] if t.dim() else t for t in example.inputs.values()]
        with torch.no_grad():
            found = run([tensor.clone() for tensor in inputs])
            expected = example(*inputs)
        gaps.append(largest_gap(named_tensors(found), named_tensors(expected)))
    return max(gaps)


def export_torch(example: Example, folder: Path) -> float:
    torch.export.save(traced(example), folder / "model.pt2")
    log.info(f"model.pt2 takes its inputs by position: {list(example.inputs)}.")
    loaded = torch.export.load(folder / "model.pt2").module()
    return gap_at_any_size(example, lambda inputs: loaded(*inputs))


def export_onnx(example: Example, folder: Path) -> float:
    from onnx_ir.passes.common import NameFixPass
    from onnxruntime import InferenceSession

    program = traced(example)
    path = folder / "model.onnx"
    names = [k if isinstance(k, str) else f"input{k or ''}" for k in example.inputs]
    outputs = list(named_tensors(example(*example.inputs.values())))
    axes = tuple({0: "batch"} if t.dim() else None for t in example.inputs.values())
    converted: Any = torch.onnx.export(
        program,
        input_names=names,
        output_names=outputs,
        dynamic_shapes=(axes,),
        verbose=False,
    )
    NameFixPass()(converted.model)  # An output may be named as an operator is.
    converted.save(path)
    session = InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(inputs: list[Tensor]) -> State:
        given = {name: t.cpu().numpy() for name, t in zip(names, inputs, strict=True)}
        taken = {entry.name: given[entry.name] for entry in session.get_inputs()}
        return dict(zip(outputs, map(torch.tensor, session.run(None, taken))))

    return gap_at_any_size(example, run)


def write_export(
    example: Example, formats: dict[str, Any], folder: Path
) -> dict[str, float]:
    """No file takes its place before all formats have passed their checks."""
    gaps = {}
    folder.mkdir(exist_ok=True)
    with TemporaryDirectory(prefix=".unfinished", dir=folder) as scratch:
        for name, write in formats.items():
            try:
                gaps[name] = write(example, Path(scratch))
            except Exception as error:  # noqa: BLE001 - a tracer can raise anything
                cause = "\n".join(str(error).strip().splitlines()[:30])
                sys.exit(f"Cannot export `{name}`: {type(error).__name__}: {cause}")
            log.info(f"Exported `{name}`. Its outputs are within {gaps[name]:.1e}.")
        for earlier in EARLIER_FILES:
            for path in folder.glob(earlier):
                path.unlink()
        for path in sorted(Path(scratch).iterdir()):
            if path.is_dir():
                shutil.rmtree(folder / path.name, ignore_errors=True)
            path.replace(folder / path.name)
    return gaps


def name_labels(model: nn.Module, classes: list[str]) -> None:
    """In a config of Hugging Face that has only numbers for them."""
    config: Any = getattr(model, "config", None)
    numbered = [f"LABEL_{label}" for label in range(len(classes))]
    if classes and list((getattr(config, "id2label", None) or {}).values()) == numbered:
        config.id2label = dict(enumerate(classes))
        config.label2id = {name: label for label, name in enumerate(classes)}
