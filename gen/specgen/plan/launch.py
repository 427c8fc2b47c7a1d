"""How a script is started: its docstring, and what surrounds its work."""

from dataclasses import dataclass

from specgen.basis.literals import in_docstring, literal
from specgen.basis.switches import Switches
from specgen.basis.torch_versions import as_text


@dataclass(frozen=True)
class Launch:
    title: str
    source: str
    flags: str  # those without which the script cannot run
    nodes: int
    torch: str  # the oldest version
    dash: str  # within the names of torchrun's flags
    python_path: list[str]
    weights_to_test: str  # where a script that only tests may be left without any


def plan_launch(has: Switches, source: str) -> Launch:
    spec = has.spec
    name = in_docstring(str(spec["name"].value))
    has_weights = any(node["path"] for node in spec["load_from"])
    given = ["args.test", "args.export"] if has.exports else ["args.test"]
    if has.loads_before_testing:
        given.append("args.load_from")
    is_sure = has.trains or isinstance(spec["load_from"].value, list)
    any_given = f"({' or '.join(given)})" if given[1:] else given[0]
    return Launch(
        title=f"{'Train' if has.trains else 'Test'} {name}.",
        source=in_docstring(source),
        flags="" if has.trains or has_weights else " --test CHECKPOINT",
        nodes=spec["dist.nodes"].value,
        torch=as_text(has.torch),
        dash="-" if has.dashed_flags else "_",
        python_path=[literal(folder.value) for folder in spec["python_path"]],
        weights_to_test="" if is_sure else any_given,
    )
