"""From an experiment to the text of its files. Nothing here writes to the disk."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from specgen.checks.experiment import Experiment
from specgen.checks.torch_versions import respelled
from specgen.checks.traits import Traits
from specgen.emit import imports
from specgen.emit.library import FOLDERS, SHARED_FOLDERS
from specgen.emit.link import Linked, Sources, join_definitions, link
from specgen.emit.settling import specialized
from specgen.emit.templating import fill, fill_code, formatted
from specgen.plan import Plan, make_plan
from specgen.plan.plain import PlainPlan, make_plain_plan
from specgen.plan.plain.identity import HARMLESS_KEY
from specgen.plan.sweeps import plan_sweep, sweep_text

ENDING = 'if __name__ == "__main__":\n    main()\n'
# A plain script counts all above this line as its experiment, shared parts included.
BOOKKEEPING = "\n# --- Flags"


def header_variables(
    linked: Linked, torch: str, later: Sequence[str] = ()
) -> dict[str, Any]:
    """`later` has the libraries that only functions import."""
    paragraphs = groupby(linked.constants, lambda constant: constant.paragraph)
    requirements = {*imports.requirements(linked.imports, torch), *later}
    return {
        "settings": [list(constants) for _, constants in paragraphs],
        "requirements": json.dumps(sorted(requirements)),
        "standard_imports": imports.standard_imports(linked.imports),
        "user_imports": imports.user_imports(linked.imports),
    }


def support_text(linked: Linked) -> str:
    """It is the same in most scripts, so each definition is formatted once."""
    return join_definitions(
        [replace(d, text=formatted(d.text)) for d in linked.support]
    )


def full_sources(plan: Plan) -> Sources:
    def fitted(text: str) -> str:
        return respelled(specialized(text, plan.has, plan.spec), plan.has.torch)

    return Sources(
        plan.constants, plan.imports, FOLDERS, fitted, plan.has.uses_pycocotools
    )


def full_text(plan: Plan) -> str:
    body = fill_code("full/script.py.j2", **vars(plan))
    body, linked = link(body, full_sources(plan))
    later = plan.export.libraries if plan.export else []
    header = fill(
        "full/header.py.j2",
        **vars(plan),
        **header_variables(linked, plan.launch.torch, later),
        library_imports=imports.library_imports(linked.imports - {imports.TORCH}),
    )
    return f"{formatted(header + body)}{support_text(linked)}\n\n{ENDING}"


def plain_text(plan: PlainPlan) -> str:
    def fitted(text: str) -> str:
        return respelled(text, plan.has.torch)

    code = plan.code
    body = fill_code(
        "plain/script.py.j2", **vars(plan), value=code.value, respelled=fitted
    )
    sources = Sources(
        code.ordered_constants(),
        code.imports,
        SHARED_FOLDERS,
        fitted,
        plan.has.uses_pycocotools,
    )
    body, linked = link(body, sources)
    header = fill(
        "plain/header.py.j2",
        **vars(plan),
        **header_variables(linked, plan.launch.torch),
        library_imports=imports.library_imports(linked.imports),
        is_harmless=HARMLESS_KEY.match,
    )
    experiment, heading, rest = formatted(header + body).rpartition(BOOKKEEPING)
    experiment = f"{experiment.rstrip()}\n{support_text(linked)}"
    return f"{experiment}\n{heading}{rest}\n\n{ENDING}"


def render_files(experiment: Experiment) -> dict[str, str]:
    """`train.py`, with `train.sbatch` for `slurm` and `sweep.txt` for `sweep`."""
    if Traits(experiment.spec).plain:
        files = {"train.py": plain_text(make_plain_plan(experiment))}
    else:
        plan = make_plan(experiment)
        files = {"train.py": full_text(plan)}
        if plan.job:
            files["train.sbatch"] = fill("full/train.sbatch.j2", **vars(plan))
    if sweep := plan_sweep(experiment):
        files["sweep.txt"] = sweep_text(sweep)
    return files
