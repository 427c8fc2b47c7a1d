"""Adding to a rendered body just the support code and the imports that it uses."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from specgen.emit.blocks import blocks_of
from specgen.emit.library import (
    BUILTINS,
    Definition,
    Import,
    definitions,
    free_names,
    known_imports,
)
from specgen.language.calls import ImportPath

PLACEHOLDER = re.compile(r"\0(\d+)\0")
PYCOCOTOOLS = {
    "COCO": "pycocotools.coco",
    "COCOeval": "pycocotools.cocoeval",
    "mask": "pycocotools",
}


@dataclass(frozen=True)
class Linked:
    body: str
    support: str
    imports: list[Import]


def gather(
    needs: frozenset[str], one_process: bool
) -> tuple[list[Definition], set[Import]]:
    """Follow names through the runtime until nothing new appears."""
    available, importable = definitions(one_process), known_imports()
    found: set[str] = set()
    pending = list(needs)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += available[name].needs if name in available else ()
    if unknown := found - available.keys() - importable.keys():
        raise LookupError(
            f"specgen rendered names that nothing defines: {sorted(unknown)}"
        )
    imports = {importable[name] for name in found - available.keys()}
    return [d for name, d in available.items() if name in found], imports


@lru_cache(maxsize=4096)
def names_in(source: str) -> frozenset[str]:
    """Every name that `source` binds or reads, local ones too."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Name):
            names.add(node.id)
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            names.add(node.name)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
    return frozenset(names)


def name_imports(
    wanted: Sequence[ImportPath], own: set[Import], taken: set[str]
) -> dict[ImportPath, Import]:
    """Import each under its own name, or with as much of its module as sets it apart."""
    named = {}
    for path in sorted(wanted):
        item = Import(path.module, path.name)
        if item not in own and not item.is_builtin:
            name, prefixes = path.name, path.module.split(".")
            while name in taken or name.startswith("__"):
                if prefixes:
                    name = f"{prefixes.pop().strip('_') or 'own'}_{name}"
                else:
                    name += "_"
            taken.add(name)
            item = replace(item, alias=name) if name != path.name else item
        named[path] = item
    return named


def from_pycocotools(item: Import) -> Import:
    """hotcoco has pycocotools' interface, so only the imports differ."""
    if item.module != "hotcoco":
        return item
    return replace(item, module=PYCOCOTOOLS[item.name])


def join_definitions(found: Sequence[Definition]) -> str:
    """The runtime is formatted already, so only the gaps have to be black's."""
    text, before = "", None
    for definition in found:
        if before:
            is_apart = before.is_block or definition.is_block
            is_apart |= before.section != definition.section
            text += "\n\n\n" if is_apart else "\n"
        if definition.section != (before.section if before else ""):
            text += f"# --- {definition.section} ---\n\n\n"
        text += definition.text
        before = definition
    return text


def link(
    body: str,
    wanted: Sequence[ImportPath],
    one_process: bool,
    coco_library: str = "hotcoco",
) -> Linked:
    """`body` holds a placeholder wherever it uses one of the `wanted` imports."""
    blank = PLACEHOLDER.sub("print", body)
    support, imports = gather(free_names(blank), one_process)
    if coco_library == "pycocotools":
        imports = set(map(from_pycocotools, imports))
    taken = (
        {name for block in blocks_of(blank) for name in names_in(block)}
        | BUILTINS
        | {d.name for d in support}
        | {i.binds for i in imports}
    )
    taken |= {"os", "sys"}  # The header puts the launch folder on the path with them.
    used = [wanted[number] for number in {int(n) for n in PLACEHOLDER.findall(body)}]
    named = name_imports(used, imports, taken)
    imports |= {item for item in named.values() if not item.is_builtin}
    body = PLACEHOLDER.sub(lambda match: named[wanted[int(match[1])]].binds, body)
    return Linked(body, join_definitions(support), sorted(imports))
