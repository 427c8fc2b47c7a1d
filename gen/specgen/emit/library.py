"""The support code, read as text: its definitions and what each one needs."""

import ast
import builtins
import symtable
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from graphlib import TopologicalSorter
from itertools import chain
from pathlib import Path

from specgen.basis.torch_versions import Version, as_version
from specgen.language.assets import asset_dir

BUILTINS = frozenset(dir(builtins)) | {"__file__"}
# In the order of a script. A folder imports from earlier ones only.
FOLDERS = (
    "parts/base",
    "runtime/core",
    "parts/schedules",
    "parts/datasets",
    "parts/records",
    "runtime/data",
    "parts/training",
    "runtime/step",
    "parts/files",
    "runtime/folder",
    "runtime/checkpoints",
    "parts/scoring",
    "runtime/scoring",
    "runtime/features",
    "runtime/features/streams",
    "runtime/features/fsdp",
    "runtime/features/mistakes",
    "runtime/features/export",
    "runtime/features/openmmlab",
)
SHARED_FOLDERS = tuple(name for name in FOLDERS if name.startswith("parts/"))
OLD_TORCH = "parts/old_torch"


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
    heading: str = ""


@dataclass(frozen=True)
class Module:
    name: str
    docstring: str
    definitions: list[Definition]
    imports: list[Import]


def top_level_names(source: str) -> frozenset[str]:
    symbols = symtable.symtable(source, "train.py", "exec").get_symbols()
    return frozenset(
        s.get_name() for s in symbols if s.is_assigned() or s.is_imported()
    )


@lru_cache(maxsize=4096)
def free_names(source: str) -> frozenset[str]:
    """The global names that `source` reads and does not define."""
    top = symtable.symtable(source, "train.py", "exec")
    names = set()
    tables = [top]
    while tables:
        table = tables.pop()
        tables += table.get_children()
        names |= {
            s.get_name()
            for s in table.get_symbols()
            if s.is_referenced() and s.is_global()
        }
    defined = top_level_names(source)
    return frozenset(
        name for name in names - defined - BUILTINS if not name.startswith("__")
    )


def read_module(path: Path) -> Module:
    source = path.read_text("utf-8")
    lines = source.split("\n")
    tree = ast.parse(source)
    module = Module(path.stem, ast.get_docstring(tree) or "", [], [])
    for node in tree.body:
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
                Definition(node.name, "\n".join(lines[first - 1 : node.end_lineno]))
            )
        elif isinstance(node, ast.Assign):
            text = "\n".join(lines[node.lineno - 1 : node.end_lineno])
            module.definitions.append(Definition(ast.unparse(node.targets[0]), text))
    return module


def read_folder(name: str) -> list[Module]:
    """By name, but each after those that it imports: a base class must come first."""
    folder = asset_dir("templates") / name
    modules = {path.stem: read_module(path) for path in sorted(folder.glob("[!_]*.py"))}
    prefix = f"{name.replace('/', '.')}."
    needs = {}
    for stem, module in modules.items():
        imported = (item.module.removeprefix(prefix) for item in module.imports)
        needs[stem] = [other for other in imported if other in modules]
    return [modules[stem] for stem in TopologicalSorter(needs).static_order()]


def heading_of(folder: str) -> str:
    opening = asset_dir("templates") / folder / "__init__.py"
    return opening.read_text("utf-8").strip('"\n')


@cache
def modules_in(name: str) -> list[tuple[str, Module]]:
    """Each with its heading in a script: the folder's docstring, or else its own."""
    heading = heading_of(name)
    return [(heading or module.docstring, module) for module in read_folder(name)]


def by_name(modules: Iterable[tuple[str, Module]]) -> dict[str, Definition]:
    found: dict[str, Definition] = {}
    for heading, module in modules:
        for definition in module.definitions:
            if definition.name in found:
                raise LookupError(
                    f"The support code defines `{definition.name}` twice."
                )
            found[definition.name] = replace(definition, heading=heading)
    return found


@cache
def definitions(folders: tuple[str, ...], torch: Version) -> dict[str, Definition]:
    """All that a script for this torch may hold, by name, and in the script's order."""
    older = by_name(
        (heading, module)
        for heading, module in modules_in(OLD_TORCH)
        if torch < as_version(module.name.removeprefix("before_").replace("_", "."))
    )
    usual = by_name(chain(*map(modules_in, folders)))
    return older | {name: each for name, each in usual.items() if name not in older}


@cache
def known_imports(folders: tuple[str, ...]) -> dict[str, Import]:
    """What each imported name means: the same in the support code and the templates."""
    modules = [module for _, module in chain(*map(modules_in, [OLD_TORCH, *folders]))]
    modules.append(read_module(asset_dir("templates") / "imports.py.j2"))
    imports = [item for module in modules for item in module.imports]
    return {
        item.binds: item
        for item in imports
        if not item.module.startswith(("runtime.", "parts."))
    }
