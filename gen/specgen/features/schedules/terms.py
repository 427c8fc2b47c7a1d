"""A schedule's options and position, as pieces of Python."""

from dataclasses import dataclass

from specgen.basis.code import Code
from specgen.basis.words import Words
from specgen.language.nodes import Node


@dataclass(frozen=True)
class Terms:
    """The pieces from which a policy's formula is put together."""

    node: Node
    key: str
    stem: str
    kind: str  # `lr` or `momentum`
    by_epoch: bool
    code: Code

    def __getitem__(self, option: str) -> str:
        name = f"{self.stem}_{option}".upper()
        name = name.replace(
            f"{self.kind}_min_{self.kind}".upper(), f"min_{self.kind}".upper()
        )
        name = name.replace("LR_MAX_LR", "MAX_LR")
        if option in ("step", "periods", "period", "begin", "end"):
            name += "_EPOCHS" if self.by_epoch else "_ITERS"
        if option == "warmup_iters" and self.node["warmup_by_epoch"].value:
            name = name.removesuffix("ITERS") + "EPOCHS"
        spell = self.code.setting if option.startswith("min_") else self.code.value
        return spell(f"{self.key}.{option}", name, self.node[option], default=0.0)

    @property
    def words(self) -> Words:
        return self.code.words

    @property
    def count(self) -> str:
        """The position for policies with milestones."""
        return self.words.epoch if self.by_epoch else self.words.iteration

    @property
    def place(self) -> str:
        """The position and the length for policies that stretch over the run."""
        if self.by_epoch:
            return f"{self.words.epoch}, {self.words.epochs}"
        return f"{self.words.elapsed}, {self.words.iterations}"

    @property
    def share(self) -> str:
        return self.place.replace(",", " /")

    @property
    def end(self) -> str:
        ratio = f"min_{self.kind}_ratio"
        return f"base * {self[ratio]}" if self.node[ratio] else self[f"min_{self.kind}"]

    @property
    def curve(self) -> str:
        return "cosine" if self.node["anneal_strategy"].value == "cos" else "linear"

    def cycle_levels(self, peak: str) -> list[str]:
        """What `OneCycle` passes through. A momentum goes the other way round."""
        if self.kind == "lr":
            start = f"{peak} / {self['div_factor']}"
            turn = peak
            end = f"{start} / {self['final_div_factor']}"
        else:
            start = end = self["max_momentum"]
            turn = self["base_momentum"]
        if self.node["three_phase"].value:
            return [start, turn, start, end]
        return [start, turn, end]
