"""`templates/runtime/`, read as text: its definitions and what each one needs."""

import ast
import builtins
import symtable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from specgen.language.assets import asset_dir

BUILTINS = frozenset(dir(builtins)) | {"__file__"}
# The support code in the order of a script. What a module needs while its definitions
# are read, such as a base class or an annotation, comes before it.
SECTIONS = {
    "": "flags",
    "Processes, devices and seeds": "aliases errors world devices randomness stopping "
    "cluster",
    "The position in the run, and schedules": "progress intervals schedules phases",
    "Data": "loading batches ordering streams set_epoch class_names box_dataset "
    "coco_dataset voc_dataset",
    "The training step": "losses openmmlab parameters optimizers closures precision "
    "parallel data_parallel sharding ema hooks profiling",
    "The work folder and its logs": "files work_folder log_files means history trackers",
    "Checkpoints": "checkpoints source settings run weights optimizer_state gradients "
    "background sharded_checkpoints initial_weights foreign_weights mmcv_checkpoints",
    "Evaluation": "evaluation evaluation_batches reports best classification "
    "segmentation restoration detections coco_scores voc_scores proposal_recall "
    "coco_results user_metrics openmmlab_scores mmdet_boxes images predictions",
}


@dataclass(frozen=True, order=True)
class Import:
    """`import module`, or `from module import name`; either may have an alias."""

    module: str
    name: str = ""
    alias: str = ""

    @property
    def binds(self) -> str:
        return self.alias or self.name or self.module

    @property
    def is_builtin(self) -> bool:
        return self.module == "builtins" and self.name in BUILTINS


@dataclass(frozen=True)
class Definition:
    name: str
    text: str
    is_block: bool  # a function or a class, which black sets off by two blank lines
    section: str = ""

    @cached_property
    def needs(self) -> frozenset[str]:
        return free_names(self.text)


@dataclass(frozen=True)
class Module:
    definitions: list[Definition]
    imports: list[Import]


def free_names(source: str) -> frozenset[str]:
    """The global names that `source` reads and does not define."""
    top = symtable.symtable(source, "train.py", "exec")
    names, tables = set(), [top]
    while tables:
        table = tables.pop()
        tables += table.get_children()
        names |= {
            s.get_name()
            for s in table.get_symbols()
            if s.is_referenced() and s.is_global()
        }
    defined = {
        s.get_name() for s in top.get_symbols() if s.is_assigned() or s.is_imported()
    }
    return frozenset(
        name for name in names - defined - BUILTINS if not name.startswith("__")
    )


def read_module(path: Path) -> Module:
    source = path.read_text("utf-8")
    lines, module = source.split("\n"), Module([], [])
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import):
            module.imports.extend(
                Import(n.name, "", n.asname or "") for n in node.names
            )
        elif isinstance(node, ast.ImportFrom):
            module.imports.extend(
                Import(node.module or "", n.name, n.asname or "") for n in node.names
            )
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            first = min(item.lineno for item in [node, *node.decorator_list])
            module.definitions.append(
                Definition(
                    node.name, "\n".join(lines[first - 1 : node.end_lineno]), True
                )
            )
        elif isinstance(node, ast.Assign):
            text = "\n".join(lines[node.lineno - 1 : node.end_lineno])
            module.definitions.append(
                Definition(ast.unparse(node.targets[0]), text, False)
            )
    return module


@cache
def runtime_modules() -> list[tuple[str, Module]]:
    """Each module with the heading that it stands under."""
    folder = asset_dir("templates") / "runtime"
    return [
        (section, read_module(folder / f"{name}.py"))
        for section, names in SECTIONS.items()
        for name in names.split()
    ]


@cache
def definitions(one_process: bool) -> dict[str, Definition]:
    """All definitions by name, in the order in which a script holds them."""
    found = {
        definition.name: replace(definition, section=section)
        for section, module in runtime_modules()
        for definition in module.definitions
    }
    if one_process:
        alone = read_module(asset_dir("templates") / "runtime/alone/world.py")
        for own in alone.definitions:
            found[own.name] = replace(own, section=found[own.name].section)
    return found


@cache
def known_imports() -> dict[str, Import]:
    """What each imported name means: the same in the runtime and in the templates."""
    modules = [module for _, module in runtime_modules()]
    modules.append(read_module(asset_dir("templates") / "imports.py.j2"))
    imports = [item for module in modules for item in module.imports]
    return {
        item.binds: item for item in imports if not item.module.startswith("runtime")
    }
