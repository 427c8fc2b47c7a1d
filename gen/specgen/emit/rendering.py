"""From an experiment to the text of its files. Nothing here writes to the disk."""

from functools import cache
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from specgen.checks.experiment import Experiment
from specgen.emit import imports
from specgen.emit.format import format_blocks
from specgen.emit.library import Import
from specgen.emit.link import link
from specgen.language.assets import asset_dir
from specgen.plan import make_plan
from specgen.plan.literals import in_docstring, literal
from specgen.plan.slurm import sbatch_options

ENDING = '\n\n\nif __name__ == "__main__":\n    main()\n'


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
    environment.filters |= {"literal": literal, "in_docstring": in_docstring}
    return environment


def fill(template: str, **variables: Any) -> str:
    return templates().get_template(template).render(variables)


def render_files(experiment: Experiment) -> dict[str, str]:
    """`train.py` and, for a spec with `slurm`, `train.sbatch`."""
    plan = make_plan(experiment)
    spec, traits = plan.spec, plan.has
    body = fill("train.py.j2", **vars(plan), value=plan.code.value)
    library = spec["eval.library"].value if "coco" in traits.kinds else "hotcoco"
    linked = link(body, plan.code.imports, not traits.distributed, library)
    needed = {*linked.imports, Import("os"), Import("sys")}
    context = {"spec": spec, "has": traits, "source": experiment.path.name}
    header = fill(
        "header.py.j2",
        **context,
        requirements=imports.requirements(needed),
        library_imports=imports.library_imports(needed),
        user_imports=imports.user_imports(needed),
    )
    top = format_blocks(header + linked.body + "\n\n")
    files = {"train.py": top + linked.support + ENDING}
    if spec["slurm"]:
        options = sbatch_options(traits)
        files["train.sbatch"] = fill("train.sbatch.j2", **context, options=options)
    return files
