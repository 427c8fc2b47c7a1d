"""Adding to a rendered body just the support code and the imports that it uses."""

import ast
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from specgen.basis.code import Constant
from specgen.basis.torch_versions import Version
from specgen.emit.library import (
    BUILTINS,
    Definition,
    Import,
    definitions,
    free_names,
    known_imports,
    top_level_names,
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
    """All that a body needs."""

    constants: list[Constant]
    support: list[Definition]
    imports: set[Import]


@dataclass(frozen=True)
class Sources:
    """Where the names that a body leaves unbound may come from."""

    constants: list[Constant]
    imports: list[ImportPath]  # the spec's, by the number in their placeholder
    folders: tuple[str, ...]  # of support code
    torch: Version  # the oldest that the script must run on
    uses_pycocotools: bool


def needs_of(source: str) -> frozenset[str]:
    return free_names(PLACEHOLDER.sub("print", source))


def gather(needs: Iterable[str], sources: Sources, defined: frozenset[str]) -> Linked:
    """Follow names through the support code until nothing new appears."""
    available = definitions(sources.folders, sources.torch)
    importable = known_imports(sources.folders)
    constants = {constant.name: constant for constant in sources.constants}
    found = set(defined)
    pending = list(needs)
    while pending:
        if (name := pending.pop()) in found:
            continue
        found.add(name)
        if name in constants:
            pending += needs_of(constants[name].expression)
        elif name in available:
            pending += free_names(available[name].text)
        elif name not in importable:
            raise LookupError(f"specgen rendered a name that nothing defines: {name}")
    found -= defined
    return Linked(
        [constant for name, constant in constants.items() if name in found],
        [definition for name, definition in available.items() if name in found],
        {importable[name] for name in found - available.keys() - constants.keys()},
    )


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
            name = path.name
            prefixes = path.module.split(".")
            while name in taken or name.startswith("__"):
                if prefixes:
                    name = f"{prefixes.pop().strip('_') or 'own'}_{name}"
                else:
                    name += "_"
            taken.add(name)
            if name != path.name:
                item = replace(item, alias=name)
        named[path] = item
    return named


def from_pycocotools(item: Import) -> Import:
    """hotcoco has pycocotools' interface, so only the imports differ."""
    if item.module != "hotcoco":
        return item
    return replace(item, module=PYCOCOTOOLS[item.name])


def is_block(text: str) -> bool:
    return text.startswith(("def ", "class ", "@"))


def join_definitions(found: Sequence[Definition]) -> str:
    """With the gaps that black would leave."""
    text = ""
    before = Definition("", "")
    for definition in found:
        if definition.heading != before.heading:
            gap = "\n\n\n" if is_block(definition.text) else "\n\n"
            text += f"\n\n# --- {definition.heading} ---{gap}"
        elif is_block(definition.text) or is_block(before.text):
            text += "\n\n"
        text = f"{text}{definition.text.rstrip()}\n"
        before = definition
    return text


def link(body: str, sources: Sources) -> tuple[str, Linked]:
    """`body` and what it needs, with a name in place of each placeholder for an import."""
    blank = PLACEHOLDER.sub("print", body)
    defined = top_level_names(blank)
    for_header = {"os", "sys", "torch"}
    linked = gather(free_names(blank) | for_header, sources, defined)
    if twice := defined & definitions(sources.folders, sources.torch).keys():
        raise LookupError(
            f"A template and the support code both define {sorted(twice)}."
        )
    imports = linked.imports
    if sources.uses_pycocotools:
        imports = set(map(from_pycocotools, imports))
    taken = {*names_in(blank), *BUILTINS, *(item.binds for item in imports)}
    taken |= {d.name for d in linked.support} | {c.name for c in linked.constants}
    used = [sources.imports[n] for n in set(map(int, PLACEHOLDER.findall(body)))]
    named = name_imports(used, imports, taken)
    imports |= {item for item in named.values() if not item.is_builtin}

    text = PLACEHOLDER.sub(lambda m: named[sources.imports[int(m[1])]].binds, body)
    return text, replace(linked, imports=imports)
