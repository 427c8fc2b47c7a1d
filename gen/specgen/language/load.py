"""From the text of a YAML file to nodes."""

import math
import re
from dataclasses import replace
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from specgen.language.diagnostics import Place, Problem, SpecError
from specgen.language.nodes import Node
from specgen.language.scalars import scalar_value

MAX_DEPTH = 64
MAX_VALUES = 100_000


class Reader:
    """Builds nodes from the parser's events, and stops as soon as a limit is passed."""

    def __init__(
        self, text: str, file: str, inherited: bool, problems: list[Problem]
    ) -> None:
        self.file = file
        self.inherited = inherited
        self.problems = problems
        self.lines = text.split("\n")
        self.events = YAML(typ="safe", pure=True).parse(text)
        self.anchors: dict[str, tuple[Node, int, int]] = {}  # node, size, depth
        self.size = self.deepest = 0

    def place(self, start: Any, end: Any = None) -> Place:
        line = min(start.line, len(self.lines) - 1)
        length = end.column - start.column if end and end.line == start.line else 1
        return Place(self.file, line + 1, start.column + 1, length, self.lines[line])

    def document(self) -> Node:
        root = Node({}, Place(self.file))
        starts = (e for e in self.events if isinstance(e, events.DocumentStartEvent))
        for count, event in enumerate(starts):
            node = self.node(next(self.events), 1)
            if count and node.exists:
                message = "a spec is one YAML document, but a second one starts here"
                raise SpecError(
                    Problem(message, self.place(event.start_mark, event.end_mark))
                )
            if node.exists:
                root = node
        return root

    def count(self, size: int, depth: int, place: Place) -> None:
        self.size += size
        self.deepest = max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise SpecError(
                Problem(f"the spec is nested more than {MAX_DEPTH} deep", place)
            )
        if self.size > MAX_VALUES:
            message = f"with its aliases expanded, the spec is too large: over {MAX_VALUES:,} values"
            raise SpecError(Problem(message, place))

    def node(self, event: Any, depth: int) -> Node:
        place = self.place(event.start_mark, event.end_mark)
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self.anchors:
                message = (
                    f"the alias `*{event.anchor}` has no complete anchor before it"
                )
                raise SpecError(
                    Problem(message, place, "quote a value that starts with `*`")
                )
            node, size, height = self.anchors[event.anchor]
            self.count(size, depth + height, place)
            return node
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            hint = "name Python objects with `_target_` or `_ref_`"
            self.problems.append(Problem("YAML tags are not supported", place, hint))
        size_before = self.size
        deepest_before = self.deepest
        self.deepest = 0
        node = Node(None, place, inherited=self.inherited)
        if isinstance(event, events.ScalarEvent):
            # Long text counts as many values, since an alias can multiply it too.
            self.count(1 + len(event.value) // 100, depth - 1, place)
            quoted = bool(event.style or event.tag)
            node = replace(
                node,
                value=event.value if quoted else scalar_value(event.value),
                quoted=quoted,
            )
        else:
            self.count(1, depth, place)
            children = []
            while not isinstance(child := next(self.events), events.CollectionEndEvent):
                children.append(self.node(child, depth + 1))
            is_list = isinstance(event, events.SequenceStartEvent)
            node = node.holding(children if is_list else self.mapping(children))
        if event.anchor:
            self.anchors[event.anchor] = (
                node,
                self.size - size_before,
                self.deepest - depth,
            )
        self.deepest = max(self.deepest, deepest_before)
        return node

    def mapping(self, children: list[Node]) -> dict[Any, Node]:
        merged: dict[Any, Node] = {}
        own: dict[Any, Node] = {}
        for key, value in zip(children[::2], children[1::2], strict=True):
            is_nan = isinstance(key.value, float) and math.isnan(key.value)
            if isinstance(key.value, (dict, list)) or is_nan:
                message = "a key must be text or a number"
                hint = "quote a value that starts with `{` or `[`"
                self.problems.append(Problem(message, key.place, hint))
            elif key.value == "<<" and not key.quoted:
                if not all(isinstance(source.value, dict) for source in value):
                    message = "`<<` merges mappings only"
                    self.problems.append(Problem(message, value.place))
                for source in value:
                    merged = dict(source.items()) | merged
            elif key.value in own:
                message = f"duplicate key `{key.value}`"
                hint = "keep one of the two"
                first = own[key.value].key_place
                self.problems.append(Problem(message, key.place, hint, first))
            else:
                own[key.value] = replace(value, key_place=key.place)
        return merged | own


def syntax_problem(error: MarkedYAMLError, reader: Reader) -> Problem:
    place = reader.place(error.problem_mark or error.context_mark)
    began = reader.place(error.context_mark) if error.context_mark else place
    if "simple key" in str(error.context):  # The parser notices a line too late.
        place = began
    hint = None
    if "\t" in place.source:
        hint = "indent with spaces: YAML allows no tab here"
    elif "\xa0" in place.source:
        hint = "this line has a no-break space; use plain spaces"
    elif re.search(r"[\[{,].*\$\{", place.source):
        hint = 'inside `{...}` or `[...]`, quote a var: "${name}"'
    elif "escape" in str(error.problem) + str(error.context):
        hint = "a backslash in double quotes starts an escape; use single quotes"
    message = " ".join(filter(None, (error.problem, error.context)))
    return Problem(
        f"invalid YAML: {message}",
        place,
        hint,
        began if began.line != place.line else None,
    )


def parse(
    text: str, file: str, problems: list[Problem], inherited: bool = False
) -> Node:
    """Mistakes that leave the tree readable go into `problems`; others are raised."""
    reader = Reader(text, file, inherited, problems)
    try:
        root = reader.document()
    except MarkedYAMLError as error:
        raise SpecError(syntax_problem(error, reader)) from None
    except ReaderError as error:
        before = text[: error.position].split("\n")
        place = Place(
            file, len(before), len(before[-1]) + 1, 1, reader.lines[len(before) - 1]
        )
        message = f"the control character U+{error.character:04X} is not allowed"
        raise SpecError(
            Problem(message, place, "save the file as UTF-8 text")
        ) from None
    if not isinstance(root.value, dict):
        raise SpecError(
            Problem("a spec is a mapping, with lines such as `epochs: 12`", root.place)
        )
    return root
