"""Settling the `has.` switches of a runtime definition, and filling its `spec.` slots.

The text is edited and not written anew from a tree, so that its comments stay.
"""

import ast
import re
from collections.abc import Iterator, Mapping
from functools import cache

Edit = tuple[int, int, bytes]  # from, to, and what stands there instead
ON_RANK_0 = "world.rank == 0"


class Source:
    """Text with the positions of its nodes, which count bytes."""

    def __init__(self, text: bytes) -> None:
        self.text, self.lines = text, text.splitlines(keepends=True)
        self.starts = [0]
        for line in self.lines:
            self.starts.append(self.starts[-1] + len(line))
        self.tree = ast.parse(text)

    def span(self, node: ast.expr) -> tuple[int, int]:
        end = self.starts[(node.end_lineno or 0) - 1] + (node.end_col_offset or 0)
        return self.starts[node.lineno - 1] + node.col_offset, end

    def dedented(self, first: int, last: int | None) -> bytes:
        return b"".join(line.removeprefix(b"    ") for line in self.lines[first:last])

    def replacing(self, node: ast.stmt, text: bytes) -> Edit:
        return self.starts[node.lineno - 1], self.starts[node.end_lineno or 0], text


def owner_and_name(node: ast.AST) -> tuple[str, str]:
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        return node.value.id, node.attr
    return "", ""


def truth(test: ast.expr, switches: Mapping[str, bool]) -> bool | None:
    """None for a condition that only the running script can tell."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        inner = truth(test.operand, switches)
        return None if inner is None else not inner
    owner, name = owner_and_name(test)
    if owner == "has":
        return switches[name]
    is_alone = not switches.get("distributed", True)
    is_rank_test = isinstance(test, ast.Compare) and ast.unparse(test) == ON_RANK_0
    return True if is_alone and is_rank_test else None


def settle_statement(source: Source, node: ast.If, holds: bool) -> Edit:
    header, body_end = source.lines[node.lineno - 1], node.body[-1].end_lineno
    if header.lstrip().startswith(b"elif"):  # after a condition of the running script
        assert holds and not node.orelse, "only `else` can take its place"
        start, end = source.starts[node.lineno - 1 : node.lineno + 1]
        return start, end, re.sub(rb"elif.*", b"else:", header)
    if holds:
        return source.replacing(
            node, source.dedented(node.test.end_lineno or 0, body_end)
        )
    rest = b"".join(source.lines[body_end : node.end_lineno]).lstrip(b"\n")
    if rest.lstrip().startswith(b"elif"):
        return source.replacing(node, rest.replace(b"elif", b"if", 1))
    first = (node.end_lineno or 0) - rest.count(b"\n") + 1
    return source.replacing(node, source.dedented(first, node.end_lineno))


def settle_expression(source: Source, node: ast.IfExp, chosen: ast.expr) -> Edit:
    (start, end), (first, last) = source.span(node), source.span(chosen)
    opening = re.search(rb"(?<![\w)\]])\(\s*\Z", source.text[:start])  # not a call's
    closing = re.match(rb"\s*\)", source.text[end:])
    binds_tightly = not isinstance(
        chosen, (ast.BoolOp, ast.BinOp, ast.IfExp, ast.Tuple)
    )
    if opening and closing and binds_tightly:  # The brackets were the condition's.
        start, end = opening.start(), end + closing.end()
    return start, end, source.text[first:last]


def only_raises(node: ast.Try) -> bool:
    bodies = [ast.unparse(handler.body[0]) for handler in node.handlers]
    return bodies == ["raise"] and not (node.orelse or node.finalbody)


def outermost_edits(
    source: Source, node: ast.AST, switches: Mapping[str, bool]
) -> Iterator[Edit]:
    if isinstance(node, ast.Try) and only_raises(node):  # Its handler was a guard.
        body = source.dedented(node.lineno, node.body[-1].end_lineno)
        yield source.replacing(node, body)
        return
    holds = (
        truth(node.test, switches) if isinstance(node, (ast.If, ast.IfExp)) else None
    )
    if holds is None:
        for child in ast.iter_child_nodes(node):
            yield from outermost_edits(source, child, switches)
    elif isinstance(node, ast.If):
        yield settle_statement(source, node, holds)
    elif isinstance(node, ast.IfExp):
        yield settle_expression(source, node, node.body if holds else node.orelse)


def without_unused_options(text: str) -> str:
    """A function keeps its `**options` only where a branch that reads them is left."""
    found = re.match(r"def [^\n]*?(, \*\*(\w+): Any)\)", text)
    is_unused = found and not re.search(rf"\b{found[2]}\b", text[found.end() :])
    return text.replace(found[1], "", 1) if found and is_unused else text


@cache
def switches_in(text: str) -> list[str]:
    return sorted(
        {*re.findall(r"\bhas\.(\w+)", text), *["distributed"] * (ON_RANK_0 in text)}
    )


@cache
def settled(text: str, values: tuple[bool, ...]) -> str:
    """`values` are those of `switches_in(text)`."""
    if not values:
        return text
    switches = dict(zip(switches_in(text), values, strict=True))
    # What loses a branch may fit on a line again, so black's trailing commas go.
    source = Source(re.sub(r",(\n *[)\]}])", r"\1", f"{text}\n").encode())
    while edits := sorted(outermost_edits(source, source.tree, switches), reverse=True):
        edited = source.text
        for start, end, replacement in edits:
            edited = edited[:start] + replacement + edited[end:]
        source = Source(edited)
    return without_unused_options(source.text.decode().rstrip())


@cache
def cut_at_slots(text: str) -> list[str]:
    """Pieces of `text`, with the name of a slot between each two."""
    if "spec." not in text:
        return [text]
    source, pieces, done = Source(text.encode()), [], 0
    slots = [
        (source.span(node), node.attr)
        for node in ast.walk(source.tree)
        if isinstance(node, ast.Attribute) and owner_and_name(node)[0] == "spec"
    ]
    for (start, end), name in sorted(slots):
        pieces += [source.text[done:start].decode(), name]
        done = end
    return [*pieces, source.text[done:].decode()]


def specialized(text: str, has: object, spec: object) -> str:
    """A misspelt name, or a slot that the plan has left empty, fails."""
    values = tuple(bool(getattr(has, name)) for name in switches_in(text))
    pieces = list(cut_at_slots(settled(text, values)))
    for place in range(1, len(pieces), 2):
        if not (expression := getattr(spec, pieces[place])):
            raise LookupError(f"specgen planned no `{pieces[place]}` for:\n{text}")
        pieces[place] = expression
    return "".join(pieces)
