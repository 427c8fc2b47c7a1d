"""From an experiment to the text of its files. Nothing here writes to the disk."""

import json
import re
from dataclasses import replace
from functools import cache, lru_cache
from itertools import groupby
from typing import Any

import black
from jinja2 import Environment, FileSystemLoader, StrictUndefined, pass_context
from jinja2.runtime import Context

from specgen.checks.experiment import Experiment
from specgen.emit import imports
from specgen.emit.link import join_definitions, link
from specgen.language.assets import asset_dir
from specgen.plan import Plan, make_plan
from specgen.plan.sweeps import sweep_text

ENDING = 'if __name__ == "__main__":\n    main()\n'
MODE = black.Mode(target_versions={black.TargetVersion.PY310})


@pass_context
def part(context: Context, name: str, **variables: Any) -> str:
    """Another template, for one line of this one. Its text starts at column 0."""
    text = fill(f"full/{name}.py.j2", **context.get_all() | variables)
    return re.sub(r"(?m)^ +\n", "", text).rstrip() or " "


def header_if(block: str, condition: object) -> str:
    """A compound statement or, if the condition is false, only its body."""
    lines = block.splitlines(keepends=True)
    return (
        block if condition else "".join(line.removeprefix("    ") for line in lines[1:])
    )


@cache
def templates() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(asset_dir("templates")),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
        optimized=False,  # Folding constants costs more than a render gains from it.
    )
    environment.filters["header_if"] = header_if
    environment.globals["part"] = part
    return environment


def fill(template: str, /, **variables: Any) -> str:
    return templates().get_template(template).render(variables)


@lru_cache(maxsize=1024)
def formatted(source: str) -> str:
    return black.format_str(source, mode=MODE)


def script_text(plan: Plan) -> str:
    # A line of spaces is where a part had nothing to say.
    body = re.sub(r"(?m)^ +\n", "", fill("full/script.py.j2", **vars(plan)))
    body, linked = link(body, plan)
    paragraphs = groupby(linked.constants, lambda constant: constant.paragraph)
    later = plan.export.libraries if plan.export else []  # Functions import these.
    header = fill(
        "full/header.py.j2",
        **vars(plan),
        settings=[list(constants) for _, constants in paragraphs],
        requirements=json.dumps(
            sorted({*imports.requirements(linked.imports, plan.launch.torch), *later})
        ),
        standard_imports=imports.standard_imports(linked.imports),
        library_imports=imports.library_imports(linked.imports),
        user_imports=imports.user_imports(linked.imports),
    )
    # Support code is most of a script and the same in most, so it is formatted once.
    support = [replace(d, text=formatted(d.text)) for d in linked.support]
    return f"{formatted(header + body)}{join_definitions(support)}\n\n{ENDING}"


def render_files(experiment: Experiment) -> dict[str, str]:
    """`train.py`, with `train.sbatch` for `slurm` and `sweep.txt` for `sweep`."""
    plan = make_plan(experiment)
    files = {"train.py": script_text(plan)}
    if plan.job:
        files["train.sbatch"] = fill("full/train.sbatch.j2", **vars(plan))
    if plan.sweep:
        files["sweep.txt"] = sweep_text(plan.sweep)
    return files
