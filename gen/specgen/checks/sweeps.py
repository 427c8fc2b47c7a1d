"""The runs of a sweep, each held to what the spec itself is held to."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from specgen.checks.grids import OFF_THE_LINE, Grid, read_grids
from specgen.checks.rules import check_rules
from specgen.checks.validation import Validation
from specgen.checks.wording import as_yaml
from specgen.language.diagnostics import Place, Problem
from specgen.language.nodes import Node, Variable
from specgen.language.schema import Spec, root_schema

MOST_RUNS = 10_000
Values = Mapping[str, Node]  # of vars and `seed`, by name


@dataclass(frozen=True)
class Site:
    """A key whose value uses vars, and is bound by the schema."""

    path: str
    node: Node


def names_in(node: Node) -> list[str]:
    return [part.name for part in node.parts if isinstance(part, Variable)]


def sites_in(node: Node, path: str = "") -> Iterator[Site]:
    if node.parts:
        # As in mmcv, a flag of 0 or less for `keep` keeps all.
        if node.rules and path != "checkpoint.keep":
            yield Site(path, node)
    elif isinstance(node.value, list):
        for index, item in enumerate(node):
            yield from sites_in(item, f"{path}[{index}]")
    else:
        for key, child in node.items():
            yield from sites_in(child, f"{path}.{key}".lstrip("."))


def refilled(node: Node, values: Values) -> Node:
    """With these values in the place of the vars' defaults."""
    if node.is_variable:
        return node.holding(values[names_in(node)[0]].value)
    if node.parts:
        texts = (
            str(values[part.name].plain() if isinstance(part, Variable) else part)
            for part in node.parts
        )
        return node.holding("".join(texts))
    if isinstance(node.value, list):
        return node.holding([refilled(item, values) for item in node])
    if isinstance(node.value, dict):
        return node.holding({k: refilled(child, values) for k, child in node.items()})
    return node


def completed(spec: Node, run: Values) -> dict[str, Node]:
    """The value of every var, and the seed."""
    values = dict(spec["vars"].items()) | dict(run)
    return {"seed": refilled(spec["seed"], values)} | values


def identity(values: Values, names: list[str]) -> tuple[str, ...]:
    return tuple(repr(values[name].plain()) for name in names)


def described(run: Values) -> str:
    pairs = (f"{name}={as_yaml(node.plain())}" for name, node in run.items())
    return f"`{', '.join(pairs)}`" if run else "with the defaults"


def runs_in(grid: Grid) -> Iterator[dict[str, Node]]:
    for values in itertools.product(*(axis.value for _, axis in grid.items())):
        yield dict(zip(grid.value, values, strict=True))


def doubled(spec: Node, grids: list[Grid]) -> Iterator[Problem]:
    """One complaint for each pair of places, however many runs they double."""
    names = ["seed", *dict(spec["vars"].items())]
    seen: dict[tuple[str, ...], tuple[Grid, Values]] = {}
    reported: set[tuple[Place | None, Place | None]] = set()
    for grid in grids:
        for run in runs_in(grid):
            key = identity(completed(spec, run), names)
            first_grid, first = seen.setdefault(key, (grid, run))
            if first is run:
                continue
            places = (grid.place, first_grid.place)
            hint = None
            if first_grid is grid:
                name = next(name for name in run if run[name] is not first[name])
                places = (run[name].place, first[name].place)
            elif run.keys() != first.keys():
                hint = "a name that a grid leaves out has its default there"
            if places not in reported:
                reported.add(places)
                message = f"`sweep` has the run {described(run)} twice"
                yield Problem(message, places[0], hint, places[1])


def out_of_bounds(spec: Node, runs: list[Values]) -> list[Problem]:
    """The schema's complaints, each at the value in `sweep`."""
    problems: list[Problem] = []
    check = Validation(problems).check
    for seed in {run["seed"] for run in runs if "seed" in run}:
        check(seed, root_schema()["properties"]["seed"], "seed")
    defaults = dict(spec["vars"].items())
    for site in sites_in(spec):
        names = names_in(site.node)
        cases = ({name: run[name] for name in names if name in run} for run in runs)
        for case in {tuple(map(id, c.values())): c for c in cases if c}.values():
            place = next(iter(case.values())).place
            node = replace(refilled(site.node, defaults | case), place=place)
            check(node, node.rules, site.path)
    return problems


def beyond_the_allocation(spec: Node, grids: list[Grid]) -> Iterator[Problem]:
    if not spec["slurm"]:
        return
    for key in ("gpus", "dist.nodes"):
        for axis in (grid[name] for grid in grids for name in spec[key].variables()):
            if axis:
                message = f"under `slurm`, a sweep cannot change `{key}`"
                hint = "all tasks of a job array get the same resources; use `extends`"
                yield Problem(message, axis.where, hint, spec[key].place)


def against_the_rules(spec: Node, runs: list[Values]) -> Iterator[Problem]:
    """Rules between keys, once for each choice of the vars that a rule can see."""
    names = sorted({name for site in sites_in(spec) for name in names_in(site.node)})
    sections = {key: node for key, node in spec.items() if node.variables()}
    seen = {identity(completed(spec, {}), names)}
    reported = set()
    for run in runs:
        values = completed(spec, run)
        if identity(values, names) in seen:
            continue
        seen.add(identity(values, names))
        changed = {key: refilled(node, values) for key, node in sections.items()}
        own = {name: node for name, node in run.items() if name in names}
        for problem in check_rules(Spec(spec.value | changed, spec.place)):
            if problem.place not in reported:
                reported.add(problem.place)
                message = f"in the run {described(own)}, {problem.message}"
                place = next(iter(own.values())).place
                yield Problem(message, place, problem.help, problem.place)


def check_sweep(spec: Node, problems: list[Problem]) -> list[Values]:
    """The values that each run sets. `spec` is valid apart from its sweep."""
    grids = read_grids(spec, problems)
    count = sum(math.prod(len(a.value) for _, a in grid.items()) for grid in grids)
    if count > MOST_RUNS:
        message = f"`sweep` has {count:,} runs, and the most is {MOST_RUNS:,}"
        hint = "a grid runs every combination of its values"
        problems.append(Problem(message, spec["sweep"].where, hint))
        return []
    if OFF_THE_LINE.search(str(spec["work_dir"].value)):
        message = "in a sweep, `work_dir` must be one line of text"
        problems.append(Problem(message, spec["work_dir"].place))
    runs: list[Values] = [run for grid in grids for run in runs_in(grid)]
    if not problems:  # Otherwise runs lack names, and only seem the same.
        problems += doubled(spec, grids)
    problems += [*out_of_bounds(spec, runs), *beyond_the_allocation(spec, grids)]
    if not problems:
        problems += against_the_rules(spec, runs)
    return runs
