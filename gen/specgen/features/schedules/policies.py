"""Rate and momentum schedules, each as a short function of the position."""

from collections.abc import Callable
from dataclasses import dataclass

from specgen.basis import metric_names
from specgen.basis.code import Code
from specgen.basis.traits import Traits
from specgen.features.schedules.phases import chained_phases
from specgen.features.schedules.terms import Terms
from specgen.language.nodes import Node

SHAPING_OPTIONS = (
    "policy",
    "warmup",
    "warmup_by_epoch",
    "anneal_strategy",
    "three_phase",
)


@dataclass(frozen=True)
class Schedule:
    """The function `name(base, progress)`."""

    name: str
    kind: str
    formula: str
    fraction: str = ""  # the share of the run that is over, where the formula uses it
    warm_up: str = ""  # what follows the formula's value
    metric: str = ""  # what `plateau` watches
    peak: str = ""  # OneCycle's `max_lr`, which replaces the optimizer's rate


def step(t: Terms) -> str:
    has_milestones = isinstance(t.node["step"].value, list)
    passed = (
        f"bisect_right({t['step']}, {t.count})"
        if has_milestones
        else f"({t.count} // {t['step']})"
    )
    value = f"base * {t['gamma']} ** {passed}"
    return f"max({value}, {t.end})" if t.node[f"min_{t.kind}"] else value


def annealed_cosine(t: Terms) -> str:
    if t.end == "0.0":
        return "base * (1 + math.cos(math.pi * fraction)) / 2"
    return f"cosine(base, {t.end}, fraction)"


def cyclic(t: Terms) -> str:
    ratios = t["target_ratio"]
    given = t.node["target_ratio"].value
    if not isinstance(given, list) or len(given) == 1:
        turn = f"{ratios}[0]" if isinstance(given, list) else ratios
        ratios = f"({turn}, {turn} / 1e5)"
    return f"base * cyclic({t.curve}, {t.place}, {ratios}, {t['cyclic_times']}, {t['step_ratio_up']}, {t['gamma']},)"


def one_cycle(t: Terms) -> str:
    levels = t.cycle_levels("base")
    length = t["total_steps"] if t.node["total_steps"] else t.words.iterations
    return f"one_cycle({t.curve}, {t.words.elapsed}, {length}, {t['pct_start']}, {', '.join(levels)},)"


def yolox(t: Terms) -> str:
    epoch = f" * {t.words.steps}"
    rise = t["warmup_iters"]
    if t.node["warmup_by_epoch"].value:
        rise += epoch
    flat = t["num_last_epochs"] + epoch
    return f"yolox(base, {t.end}, {t.place}, {rise}, {t['warmup_ratio']}, {flat},)"


def plateau_metric(t: Terms) -> str:
    name = metric_names.plateau_metric(Traits(t.code.spec), t.node)
    own = t.node["metric"] if t.node["metric"].parts else Node(name)
    return t.code.value(f"{t.key}.metric", f"{t.stem}_METRIC".upper(), own)


def plateau(t: Terms) -> str:
    told = Node(metric_names.plateau_mode(Traits(t.code.spec), t.node))
    name = f"{t.stem}_MODE".upper()
    mode = t.code.value(f"{t.key}.mode", name, t.node["mode"] or told)
    names = "factor patience threshold threshold_mode cooldown min_lr eps"
    given = [f", {name}={t[name]}" for name in names.split() if t.node[name].written]
    return f"plateau(base, scores, mode={mode}{''.join(given)})"


POLICIES: dict[str, Callable[[Terms], str]] = {
    "fixed": lambda _: "base",
    "step": step,
    "exp": lambda t: f"base * {t['gamma']} ** {t.count}",
    "poly": lambda t: f"{t.end} + (base - {t.end}) * (1 - fraction) ** {t['power']}",
    "inv": lambda t: f"base / (1 + {t['gamma']} * {t.count}) ** {t['power']}",
    "CosineAnnealing": annealed_cosine,
    "LinearAnnealing": lambda t: f"linear(base, {t.end}, fraction)",
    "FlatCosineAnnealing": lambda t: f"flat_cosine(base, {t.end}, {t.place}, {t['start_percent']})",
    "CosineRestart": lambda t: f"cosine_restart(base, {t.end}, {t.place}, {t['periods']}, {t['restart_weights']},)",
    "CosineAnnealingCooldown": lambda t: f"cooled_cosine(base, {t.end}, {t.place}, {t['cool_down_time']}, {t['cool_down_ratio']},)",
    "YOLOX": yolox,
    "cyclic": cyclic,
    "OneCycle": one_cycle,
    "plateau": plateau,
}


def warm_up(t: Terms) -> str:
    place = f"{t.words.iteration}, {t['warmup_iters']}"
    if t.node["warmup_by_epoch"].value:
        place = f"{t.words.elapsed}, {t['warmup_iters']} * {t.words.steps}"
    return f"{t.node['warmup'].value}_warmup({place}, {t['warmup_ratio']})"


def plan_schedule(
    node: Node, key: str, kind: str, owner: str, by_epoch: bool, code: Code
) -> Schedule | None:
    """`owner` is the stem of an optimizer's names, or empty for the top-level schedule."""
    stem = f"{owner}_{kind}".lstrip("_")
    name = f"{stem}_at"
    if isinstance(node.value, list):
        return Schedule(
            name, kind, chained_phases(node, key, kind, stem, by_epoch, code)
        )
    if node.is_call:
        factor = code.function(key, f"{stem}_schedule", node)
        place = f"{code.words.elapsed}, {code.words.iterations}"
        return Schedule(name, kind, f"base * float({factor}({place}))")
    policy = node["policy"].value
    if node["by_epoch"].value is False or policy in ("cyclic", "OneCycle", "YOLOX"):
        by_epoch = False
    for option in SHAPING_OPTIONS:
        code.note(f"{key}.{option}", node[option])
    code.note(f"{key}.by_epoch", Node(by_epoch))
    terms = Terms(node, key, stem, kind, by_epoch, code)
    formula = POLICIES[policy](terms)
    peak = terms["max_lr"] if node["max_lr"] else ""
    warmed = (
        f"{'*' if kind == 'lr' else '/'} {warm_up(terms)}" if node["warmup"] else ""
    )
    if policy == "fixed":
        return Schedule(name, kind, f"base {warmed}") if warmed else None
    metric = plateau_metric(terms) if policy == "plateau" else ""
    stretches = policy in ("poly", "CosineAnnealing", "LinearAnnealing")
    return Schedule(
        name, kind, formula, terms.share if stretches else "", warmed, metric, peak
    )
