"""Hugging Face's detectors, on batches in torchvision's form."""

from specgen.basis.rule import Problems, idle, rule
from specgen.basis.traits import Traits
from specgen.language.nodes import Node


@rule
def normalization_is_for_detectors(spec: Node, traits: Traits) -> Problems:
    if traits.forward != "transformers":
        yield from idle(spec, "data.normalized", "without `forward: transformers`")


def with_normalization(function: str, has: Traits) -> str:
    """`function` takes a model and a batch, and by default normalises the images."""
    if has.spec["data.normalized"].value:
        return f"partial({function}, normalizes=False)"
    return function


def checks_pixels(has: Traits) -> bool:
    """Whether the script must see that no dataset has normalised its images already."""
    return has.forward == "transformers" and not has.spec["data.normalized"].value
