"""`templates/runtime/`, read as text: its definitions and what each one needs."""

import ast
import builtins
import symtable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from specgen.assets import asset_dir

BUILTINS = frozenset(dir(builtins)) | {"__file__"}
# The support code opens with these modules. Each comes after those that it imports.
READING_ORDER = (
    "errors",
    "world",
    "devices",
    "randomness",
    "progress",
    "schedules",
    "optimizers",
    "loading",
)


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
def read_folder(folder: Path) -> list[Module]:
    """The modules of a folder, each after those that it imports."""
    modules = {path.stem: read_module(path) for path in sorted(folder.glob("*.py"))}
    ordered: dict[str, Module] = {}

    def visit(name: str) -> None:
        if name in modules and name not in ordered:
            for item in modules[name].imports:
                if folder.name == "runtime" and item.module.startswith("runtime."):
                    visit(item.module.removeprefix("runtime."))
            ordered[name] = modules[name]

    for name in (*READING_ORDER, *modules):
        visit(name)
    return list(ordered.values())


@cache
def definitions(one_process: bool) -> dict[str, Definition]:
    """All definitions by name, in the order in which a script holds them."""
    runtime = asset_dir("templates") / "runtime"
    modules = read_folder(runtime) + (
        read_folder(runtime / "alone") if one_process else []
    )
    return {d.name: d for module in modules for d in module.definitions}


@cache
def known_imports() -> dict[str, Import]:
    """What each imported name means: the same in the runtime and in the templates."""
    modules = read_folder(asset_dir("templates") / "runtime")
    modules = [*modules, read_module(asset_dir("templates") / "imports.py.j2")]
    imports = [item for module in modules for item in module.imports]
    return {
        item.binds: item for item in imports if not item.module.startswith("runtime")
    }
