"""A schedule that is a list of phases, as mmengine's are."""

from specgen.basis.code import Code
from specgen.features.schedules.terms import Terms
from specgen.language.nodes import Node

RULES = {"CosineAnnealing": "cosine", "OneCycle": "one_cycle"}


def phase_options(t: Terms, unit: str) -> list[str]:
    """What a phase's rule takes. `unit` is the steps that one of its counts stands for."""
    policy = t.node["policy"].value
    if policy == "OneCycle":
        length = f"{t['period']} * {unit}" if t.node["period"] else "0"
        levels = t.cycle_levels(t["max_lr"])
        return [t.curve, length.removesuffix(" * 1"), t["pct_start"], *levels]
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
    policy = t.node["policy"].value
    smooth = t.node["smooth"].value
    for option in ("policy", "unit", "smooth", "anneal_strategy", "three_phase"):
        t.code.note(f"{t.key}.{option}", t.node[option])
    epoch = t.words.steps
    steps_by_epoch = t.by_epoch and not smooth

    def edge(name: str) -> str:
        return f"int({t[name]} * {epoch})" if t.by_epoch and smooth else t[name]

    whole_run = t.words.epochs if steps_by_epoch else t.words.iterations
    parts = [
        f"{RULES.get(policy, policy)}_phase",
        edge("begin") if t.node["begin"].written else "0",
        edge("end") if t.node["end"] else whole_run,
        epoch if steps_by_epoch else "1",
    ]
    if options := phase_options(t, epoch if t.by_epoch and smooth else "1"):
        comma = "," if len(options) == 1 else ""
        parts.append(f"({', '.join(options)}{comma})")
    return f"Phase({', '.join(parts)})"


def chained_phases(
    node: Node, key: str, kind: str, stem: str, by_epoch: bool, code: Code
) -> str:
    phases = []
    for number, own in enumerate(node, 1):
        in_epochs = own["unit"].value == "epochs" if own["unit"] else by_epoch
        terms = Terms(own, f"{key}.{number}", f"{stem}_{number}", kind, in_epochs, code)
        phases.append(phase(terms))
    return f"chain_phases(base, {code.words.elapsed}, {', '.join(phases)},)"
