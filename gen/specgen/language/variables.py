"""`vars`, and the `${name}` that stands for one."""

import keyword
import re
from dataclasses import replace

from specgen.language.diagnostics import Problem, did_you_mean
from specgen.language.nodes import EnvironmentVariable, Node, Part, Variable

BUILT_IN_FLAGS = frozenset(
    [
        "work_dir",
        "seed",
        "device",
        "resume_from",
        "load_from",
        "fresh",
        "smoke",
        "no_validate",
        "test",
        "help",
    ]
)
LONGEST_TEXT = 100_000
REFERENCE = re.compile(r"\$\$\{|\$\{([^{}]*)\}|\$\{")


def reference_to(name: str) -> Part:
    if found := re.fullmatch(r"env:([A-Za-z_][A-Za-z0-9_]*)", name):
        return EnvironmentVariable(found[1])
    return Variable(name)


def split_text(text: str) -> list[Part]:
    """The literal stretches and the vars of a string. An unclosed `${` has no name."""
    parts: list[Part] = []
    literal = ""
    end = 0
    for match in REFERENCE.finditer(text):
        literal += text[end : match.start()]
        end = match.end()
        if match[0] == "$${":
            literal += "${"
        else:
            parts += [literal, reference_to(match[1] or "")]
            literal = ""
    return [part for part in [*parts, literal + text[end:]] if part]


def check_variable(name: object, node: Node, names: list[str]) -> Problem | None:
    if (
        not isinstance(name, str)
        or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name)
        or keyword.iskeyword(name)
    ):
        hint = "use ASCII letters, digits and `_`, and no keyword of Python; `data_root` becomes `--data-root`"
        return Problem(f"`{name}` cannot be the name of a var", node.where, hint)
    if name in BUILT_IN_FLAGS:
        return Problem(
            f"every script has a `--{name.replace('_', '-')}` already",
            node.where,
            "give the var another name",
        )
    if isinstance(node.value, bool) and f"no_{name}" in [*names, *BUILT_IN_FLAGS]:
        return Problem(
            f"the switch `--no-{name}` is taken",
            node.where,
            "give the var another name",
        )
    types = {float if type(item.value) is int else type(item.value) for item in node}
    if types & {dict, list, type(None)} or len(types) > 1:
        return Problem(
            f"the var `{name}` must be one value, or a list of values of one type",
            node.place,
        )
    texts = [item.value for item in node if isinstance(item.value, str)]
    parts = [part for text in texts for part in split_text(text)]
    if any(isinstance(part, EnvironmentVariable) for part in parts):
        hint = "write `${env:NAME}` where the value is used"
        return Problem("a var cannot use the environment", node.place, hint)
    if any(isinstance(part, Variable) for part in parts):
        return Problem(
            "a var cannot use another var",
            node.place,
            "join them where they are used, or write `$${` for a literal `${`",
        )
    return None


def substitute(node: Node, values: dict[str, Node], problems: list[Problem]) -> Node:
    """Put in the defaults of vars, and note in `parts` where they went."""
    if isinstance(node.value, dict):
        return node.holding(
            {k: substitute(v, values, problems) for k, v in node.items()}
        )
    if isinstance(node.value, list):
        items = [substitute(item, values, problems) for item in node]
        is_bare = len(items) == 1 and items[0].place == node.place  # `freeze: ${names}`
        if is_bare and items[0].is_variable and isinstance(items[0].value, list):
            return replace(items[0], key_place=node.key_place)
        return node.holding(items)
    if not isinstance(node.value, str) or "${" not in node.value:
        return node
    parts = split_text(node.value)
    names = [part.name for part in parts if isinstance(part, Variable)]
    if unknown := [name for name in names if name not in values]:
        hint = (
            did_you_mean(unknown[0], values)
            or "declare it under `vars`, or write `$${` for a literal `${`"
        )
        if re.match(r"(oc\.)?env\b", unknown[0], re.IGNORECASE):
            hint = "`${env:NAME}` reads an environment variable, and takes no default"
        if unknown[0] in BUILT_IN_FLAGS:
            hint = f"declare a var of another name, and set `{unknown[0]}` to that too"
        message = (
            f"unknown var `{unknown[0]}`"
            if unknown[0]
            else "`${` is not followed by a var's name and `}`"
        )
        problems.append(Problem(message, node.place, hint))
        return node
    if len(parts) == len(names) == 1:
        return replace(node, value=values[names[0]].value, parts=tuple(parts))
    spelt = {name: str(values[name].plain()) for name in set(names)}
    texts = [spelt[p.name] if isinstance(p, Variable) else str(p) for p in parts]
    if sum(map(len, texts)) > LONGEST_TEXT:
        message = (
            f"with its vars put in, this text has over {LONGEST_TEXT:,} characters"
        )
        problems.append(Problem(message, node.place))
        return node
    is_literal = all(isinstance(part, str) for part in parts)
    return replace(node, value="".join(texts), parts=() if is_literal else tuple(parts))


def apply_variables(spec: Node, problems: list[Problem]) -> Node:
    values = {}
    names = [str(name) for name, _ in spec["vars"].items()]
    for name, node in spec["vars"].items():
        if problem := check_variable(name, node, names):
            problems.append(problem)
        values[str(name)] = substitute(node, {}, [])
    result = substitute(
        spec.holding({k: v for k, v in spec.items() if k != "vars"}), values, problems
    )
    declared = spec["vars"].holding(values) if values else spec["vars"]
    return result.holding(result.value | ({"vars": declared} if declared else {}))
