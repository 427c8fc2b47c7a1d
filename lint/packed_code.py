"""`python lint/packed_code.py FOLDER...` finds statements that do two things."""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

Finding = tuple[ast.AST, str]
CONDITIONS = (ast.If, ast.While, ast.IfExp)


def is_swap(node: ast.Assign) -> bool:
    names = [
        sorted(map(ast.unparse, getattr(side, "elts", [])))
        for side in (node.targets[0], node.value)
    ]
    return names[0] == names[1]


def is_truth_value(node: ast.expr) -> bool:
    """As far as its form and its name tell."""
    if isinstance(node, (ast.Compare, ast.BoolOp)):
        return True
    if isinstance(node, ast.UnaryOp):
        return isinstance(node.op, ast.Not)
    return isinstance(node, ast.Call) and ast.unparse(node.func) == "bool"


def is_text_or_list(node: ast.expr) -> bool:
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return is_text or isinstance(node, (ast.JoinedStr, ast.List))


def is_count(node: ast.expr) -> bool:
    """A factor must show that it is a number, since a name may hide a truth value."""
    if isinstance(node, ast.Constant):
        return type(node.value) is int
    if isinstance(node, ast.BinOp):
        return True
    if isinstance(node, ast.Call):
        return ast.unparse(node.func) in ("len", "max", "min", "int")
    name = getattr(node, "id", getattr(node, "attr", "")).lower()
    return name.endswith(
        ("size", "count", "width", "depth", "ranks", "parts", "axis", "indent")
    )


def is_slice(node: ast.AST) -> bool:
    return isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice)


def in_assignment(node: ast.Assign) -> Iterator[Finding]:
    target = node.targets[0]
    if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
        if not is_swap(node):
            yield node, "several assignments in one"
    elif isinstance(node.value, ast.IfExp):
        branches = map(ast.unparse, (node.value.body, node.value.orelse))
        if ast.unparse(target) in branches:
            yield node, "a conditional expression in the place of an `if`"


def in_product(node: ast.BinOp) -> Iterator[Finding]:
    for sequence, factor in ((node.left, node.right), (node.right, node.left)):
        is_list = is_text_or_list(sequence) and not is_count(factor)
        if is_list or (is_truth_value(factor) and not is_count(sequence)):
            yield node, "a product with what may be a truth value"
            return


def conditionals_in(node: ast.AST) -> Iterator[Finding]:
    places = []
    if isinstance(node, CONDITIONS):
        places.append(node.test)
    if isinstance(node, ast.IfExp):
        places += [node.body, node.orelse]
    if isinstance(node, (ast.For, ast.comprehension)):
        places.append(node.iter)
    for place in places:
        if isinstance(place, ast.IfExp):
            yield place, "a conditional expression as a condition, a source or a branch"


def in_call(node: ast.Call) -> Iterator[Finding]:
    text = ast.unparse(node)
    if text.startswith("len(range("):
        yield node, "a division by measuring a range"
    if re.match(r"vars\((self|run)\b.*\)\.update\(", text):
        yield node, "attributes that are set by name"


def catches_exit(handler: ast.ExceptHandler) -> bool:
    return isinstance(handler.type, ast.Name) and handler.type.id == "SystemExit"


def in_node(node: ast.AST) -> Iterator[Finding]:
    yield from conditionals_in(node)
    if isinstance(node, ast.Assign):
        yield from in_assignment(node)
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        yield from in_product(node)
    elif isinstance(node, ast.Call):
        yield from in_call(node)
    elif isinstance(node, ast.Subscript) and is_slice(node) and is_slice(node.value):
        yield node, "a slice of a slice"
    elif isinstance(node, ast.ExceptHandler) and catches_exit(node):
        yield node, "an exit that is caught to steer the program"


def misplaced_walruses(tree: ast.AST) -> Iterator[Finding]:
    conditions: list[ast.expr] = []
    for node in ast.walk(tree):
        if isinstance(node, (ast.If, ast.While)):
            conditions.append(node.test)
        elif isinstance(node, ast.comprehension):
            conditions += node.ifs
    allowed = {inner for condition in conditions for inner in ast.walk(condition)}
    for node in ast.walk(tree):
        if isinstance(node, ast.NamedExpr) and node not in allowed:
            yield node, "a walrus outside of a condition"


def findings_in(source: str) -> list[tuple[int, str]]:
    tree = ast.parse(source)
    found = [finding for node in ast.walk(tree) for finding in in_node(node)]
    found += misplaced_walruses(tree)
    return sorted((getattr(node, "lineno", 0), kind) for node, kind in found)


def main() -> None:
    paths = [path for folder in sys.argv[1:] for path in Path(folder).rglob("*.py")]
    lines = [
        f"{path}:{line}: {kind}"
        for path in sorted(paths)
        for line, kind in findings_in(path.read_text("utf-8"))
    ]
    if lines:
        sys.exit("\n".join(lines))


if __name__ == "__main__":
    main()
