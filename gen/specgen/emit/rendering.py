"""From an experiment to the text of its files. Nothing here writes to the disk."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from specgen.basis.identity import HARMLESS_KEY
from specgen.basis.traits import Traits
from specgen.checks.experiment import Experiment
from specgen.emit import imports
from specgen.emit.library import FOLDERS, SHARED_FOLDERS, heading_of
from specgen.emit.link import Linked, Sources, join_definitions, link
from specgen.emit.templating import fill, fill_code, formatted
from specgen.plan import Plan, make_plan
from specgen.plan.plain import PlainPlan, make_plain_plan
from specgen.plan.sweeps import plan_sweep, sweep_text

ENDING = 'if __name__ == "__main__":\n    main()\n'
# A plain script counts all above this line as its experiment, shared parts included.
BOOKKEEPING = "\n# --- Flags"
SUPPORT = "# Support code, from here to the end."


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


def sources_of(plan: Plan | PlainPlan, folders: tuple[str, ...]) -> Sources:
    constants = plan.code.ordered_constants()
    has = plan.has
    return Sources(
        constants, plan.code.imports, folders, has.torch, has.uses_pycocotools
    )


def full_text(plan: Plan) -> str:
    body = fill_code("full/script.py.j2", **vars(plan), value=plan.code.value)
    if plan.has.trains:  # By now, the templates too have asked for all their values.
        plan.code.guard_the_rest()
        body += fill_code("full/experiment.py.j2", **vars(plan))
    body += f"\n\n{SUPPORT}\n"
    body, linked = link(body, sources_of(plan, FOLDERS))
    later = plan.export.libraries if plan.export else []
    header = fill(
        "full/header.py.j2",
        **vars(plan),
        **header_variables(linked, plan.launch.torch, later),
        library_imports=imports.library_imports(linked.imports - {imports.TORCH}),
        is_harmless=HARMLESS_KEY.match,
    )
    return f"{formatted(header + body)}{join_definitions(linked.support)}\n\n{ENDING}"


def plain_text(plan: PlainPlan) -> str:
    body = fill_code("plain/script.py.j2", **vars(plan), value=plan.code.value)
    body, linked = link(body, sources_of(plan, SHARED_FOLDERS))
    header = fill(
        "plain/header.py.j2",
        **vars(plan),
        **header_variables(linked, plan.launch.torch),
        library_imports=imports.library_imports(linked.imports),
        is_harmless=HARMLESS_KEY.match,
    )
    experiment, heading, rest = formatted(header + body).rpartition(BOOKKEEPING)
    last_heading = heading_of("parts/records")  # These parts change no result.
    records = [each for each in linked.support if each.heading == last_heading]
    support = [each for each in linked.support if each.heading != last_heading]
    experiment = f"{experiment.rstrip()}\n{join_definitions(support)}"
    return f"{experiment}\n{heading}{rest}{join_definitions(records)}\n\n{ENDING}"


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
