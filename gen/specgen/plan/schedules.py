"""Rate and momentum schedules, each as a short function of the position."""

from collections.abc import Callable
from dataclasses import dataclass

from specgen.nodes import Node
from specgen.plan.code import Code


@dataclass(frozen=True)
class Schedule:
    """The function `name(base, progress)`, and the lines of its body."""

    name: str
    lines: tuple[str, ...]
    peak: str = ""  # OneCycle's `max_lr`, which replaces the optimizer's rate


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
        return self.code.value(
            f"{self.key}.{option}", name, self.node[option], default=0.0
        )

    @property
    def count(self) -> str:
        """The position for policies with milestones."""
        return "progress.epoch" if self.by_epoch else "progress.iteration"

    @property
    def place(self) -> str:
        """The position and the length for policies that stretch over the run."""
        return (
            "progress.epoch, progress.epochs"
            if self.by_epoch
            else "progress.elapsed, progress.max_iters"
        )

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


def step(t: Terms) -> str:
    has_milestones = isinstance(t.node["step"].value, list)
    passed = (
        f"steps_passed({t.count}, {t['step']})"
        if has_milestones
        else f"({t.count} // {t['step']})"
    )
    value = f"base * {t['gamma']} ** {passed}"
    return f"max({value}, {t.end})" if t.node[f"min_{t.kind}"] else value


def cyclic(t: Terms) -> str:
    ratios, given = t["target_ratio"], t.node["target_ratio"].value
    if not isinstance(given, list) or len(given) == 1:
        turn = f"{ratios}[0]" if isinstance(given, list) else ratios
        ratios = f"({turn}, {turn} / 1e5)"
    return f"base * cyclic({t.curve}, {t.place}, {ratios}, {t['cyclic_times']}, {t['step_ratio_up']}, {t['gamma']},)"


def one_cycle(t: Terms) -> str:
    if t.kind == "lr":
        start, turn = f"base / {t['div_factor']}", "base"
        end = f"{start} / {t['final_div_factor']}"
    else:
        start = end = t["max_momentum"]
        turn = t["base_momentum"]
    levels = (
        [start, turn, start, end] if t.node["three_phase"].value else [start, turn, end]
    )
    length = t["total_steps"] if t.node["total_steps"] else "progress.max_iters"
    return f"one_cycle({t.curve}, progress.elapsed, {length}, {t['pct_start']}, {', '.join(levels)},)"


POLICIES: dict[str, Callable[[Terms], str]] = {
    "fixed": lambda _: "base",
    "step": step,
    "exp": lambda t: f"base * {t['gamma']} ** {t.count}",
    "poly": lambda t: f"{t.end} + (base - {t.end}) * (1 - {t.share}) ** {t['power']}",
    "inv": lambda t: f"base / (1 + {t['gamma']} * {t.count}) ** {t['power']}",
    "CosineAnnealing": lambda t: f"cosine(base, {t.end}, {t.share})",
    "LinearAnnealing": lambda t: f"linear(base, {t.end}, {t.share})",
    "FlatCosineAnnealing": lambda t: f"flat_cosine(base, {t.end}, {t.place}, {t['start_percent']})",
    "CosineRestart": lambda t: f"cosine_restart(base, {t.end}, {t.place}, {t['periods']}, {t['restart_weights']},)",
    "cyclic": cyclic,
    "OneCycle": one_cycle,
}


def warm_up(t: Terms) -> str:
    place = f"progress.iteration, {t['warmup_iters']}"
    if t.node["warmup_by_epoch"].value:
        place = f"progress.elapsed, {t['warmup_iters']} * progress.iters_per_epoch"
    return f"{t.node['warmup'].value}_warmup({place}, {t['warmup_ratio']})"


def phase_options(t: Terms, unit: str) -> list[str]:
    """What a phase's rule takes. `unit` is the steps that one of its counts stands for."""
    policy = t.node["policy"].value
    if policy == "step":
        return [t["step"], t["gamma"], unit]
    if policy == "CosineAnnealing":
        period = [f"{t['period']} * {unit}"] if t.node["period"] else []
        return [t.end, *(text.removesuffix(" * 1") for text in period)]
    names = {
        "constant": ["factor"],
        "linear": ["start_factor", "end_factor"],
        "quadratic": [],
        "exp": ["gamma"],
        "poly": ["power", f"min_{t.kind}"],
    }
    return [t[name] for name in names[policy]]


def phase(t: Terms) -> str:
    policy, smooth = t.node["policy"].value, t.node["smooth"].value
    for option in ("policy", "unit", "smooth"):
        t.code.note(f"{t.key}.{option}", t.node[option])
    epoch = "progress.iters_per_epoch"
    steps_by_epoch = t.by_epoch and not smooth

    def edge(name: str) -> str:
        return f"int({t[name]} * {epoch})" if t.by_epoch and smooth else t[name]

    whole_run = "progress.epochs" if steps_by_epoch else "progress.max_iters"
    parts = [
        "cosine_phase" if policy == "CosineAnnealing" else f"{policy}_phase",
        edge("begin") if t.node["begin"].written else "0",
        edge("end") if t.node["end"] else whole_run,
        epoch if steps_by_epoch else "1",
    ]
    if options := phase_options(t, epoch if t.by_epoch and smooth else "1"):
        parts.append(f"({', '.join(options)}{',' * (len(options) == 1)})")
    return f"Phase({', '.join(parts)})"


def plan_phases(
    node: Node, key: str, kind: str, stem: str, by_epoch: bool, code: Code
) -> Schedule:
    phases = []
    for number, own in enumerate(node, 1):
        in_epochs = own["unit"].value == "epochs" if own["unit"] else by_epoch
        terms = Terms(own, f"{key}.{number}", f"{stem}_{number}", kind, in_epochs, code)
        phases.append(phase(terms))
    call = f"chain_phases(base, progress.elapsed, {', '.join(phases)},)"
    return Schedule(f"{stem}_at", (f"return {call}",))


def plan_schedule(
    node: Node, key: str, kind: str, owner: str, by_epoch: bool, code: Code
) -> Schedule | None:
    """`owner` is the stem of an optimizer's names, or empty for the top-level schedule."""
    stem = f"{owner}_{kind}".lstrip("_")
    if isinstance(node.value, list):
        return plan_phases(node, key, kind, stem, by_epoch, code)
    if node.is_call:
        factor = code.function(key, f"{stem}_schedule", node)
        return Schedule(
            f"{stem}_at",
            (f"return base * float({factor}(progress.elapsed, progress.max_iters))",),
        )
    policy = node["policy"].value
    by_epoch = (
        by_epoch
        and node["by_epoch"].value is not False
        and policy not in ("cyclic", "OneCycle")
    )
    for option in (
        "policy",
        "warmup",
        "warmup_by_epoch",
        "anneal_strategy",
        "three_phase",
    ):
        code.note(f"{key}.{option}", node[option])
    code.note(f"{key}.by_epoch", Node(by_epoch))
    if policy == "fixed" and not node["warmup"]:
        return None
    terms = Terms(node, key, stem, kind, by_epoch, code)
    formula, peak = POLICIES[policy](terms), terms["max_lr"] if node["max_lr"] else ""
    if not node["warmup"]:
        return Schedule(f"{stem}_at", (f"return {formula}",), peak)
    operator = "*" if kind == "lr" else "/"
    if policy == "fixed":
        return Schedule(f"{stem}_at", (f"return base {operator} {warm_up(terms)}",))
    return Schedule(
        f"{stem}_at",
        (f"{kind} = {formula}", f"return {kind} {operator} {warm_up(terms)}"),
        peak,
    )
