"""Holding the arguments of a `_target_` against its signature, without calling it."""

import ast
import difflib
import inspect
import textwrap
from collections.abc import Iterator
from inspect import Parameter
from typing import Any

from specgen.language.calls import arguments
from specgen.language.diagnostics import Problem, closest, listing
from specgen.language.nodes import Node

BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
NEARLY_EQUAL = (
    0.88  # `num_clases` and `num_classes`; not `drop_rate` and `drop_path_rate`
)


def words_behind(callee: Any, depth: int = 4) -> set[str]:
    """The names that `callee` takes or mentions, and those it passes `**kwargs` on to."""
    is_class = inspect.isclass(callee)
    words = set()
    functions = [c.__init__ for c in callee.__mro__] if is_class else [callee]
    for function in functions:
        try:
            function = inspect.unwrap(function)
            tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
        except (OSError, TypeError, SyntaxError):
            continue
        for node in ast.walk(tree):
            match node:
                case ast.arg(arg=word) | ast.Constant(value=str(word)):
                    words.add(word)
                case ast.Call(func=ast.Name(id=name), keywords=keywords) if depth:
                    if any(keyword.arg is None for keyword in keywords):
                        inner = getattr(function, "__globals__", {}).get(name)
                        words |= words_behind(inner, depth - 1)
    return words


def check_arguments(
    callee: Any, call: Node, own_keys: tuple[str, ...], gets_first: bool
) -> Iterator[Problem]:
    path = call.callee
    if not callable(callee):
        hint = "`_ref_` gives the object itself"
        yield Problem(f"`{path.value}` cannot be called", path.place, hint)
        return
    try:
        parameters = inspect.signature(callee).parameters.values()
    except (TypeError, ValueError):  # Written in C, so there is nothing to go by.
        return
    kinds = {parameter.kind for parameter in parameters}
    count = gets_first + len(list(call["_args_"]))
    filled = [p.name for p in parameters if p.kind in BY_POSITION][:count]
    if len(filled) < count and Parameter.VAR_POSITIONAL not in kinds:
        message = (
            f"`{path.value}` takes {len(filled)} positional arguments, but gets {count}"
        )
        yield Problem(message, call["_args_"].where or path.place)

    given = dict(arguments(call, own_keys))
    names = [p.name for p in parameters if p.kind in BY_NAME]
    free = [name for name in names if name not in filled and name not in given]
    meant = set()
    for name, node in given.items():
        if name in names:
            if name in filled:
                message = f"`{path.value}` gets `{name}` by position already"
                yield Problem(message, node.where)
            continue
        if Parameter.VAR_KEYWORD in kinds:
            # Any name might be right, so only an evident slip counts.
            words = words_behind(callee)
            near = difflib.get_close_matches(name, words - set(given), 1, NEARLY_EQUAL)
            if name in words or not near:
                continue
            intended: str | None = near[0]
        else:
            intended = closest(name, free)
        meant.add(intended)
        takes = f"it takes {listing(names)}" if names else "it takes no keywords"
        hint = f"did you mean `{intended}`?" if intended else takes
        yield Problem(f"`{path.value}` has no argument `{name}`", node.where, hint)

    missing = [
        p.name
        for p in parameters
        if p.default is p.empty
        and p.kind in BY_POSITION + BY_NAME
        and p.name not in {*filled, *given, *meant}
    ]
    if missing and (gets_first or not call["_partial_"].value):
        yield Problem(f"`{path.value}` needs {listing(missing)}", path.place)
