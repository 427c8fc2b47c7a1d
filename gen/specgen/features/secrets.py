"""Credentials, `${env:NAME}` and passwords in URLs, which no run may write down."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from specgen.basis.identity import credentials, has_password
from specgen.basis.literals import literal
from specgen.basis.rule import Problems, rule
from specgen.basis.traits import Traits
from specgen.language.diagnostics import Problem
from specgen.language.nodes import Node

TAKES_ENVIRONMENT = re.compile(r"data\.(train|val|test)\b|load_from(\.\d+)?\.path$")
WRITTEN_DOWN = ("work_dir", "checkpoint.meta", "resume.from")


@dataclass(frozen=True)
class Secrets:
    construction: str
    are_in_spec: bool  # or else only a flag can bring one, as a URL's password
    environment: str  # the names of the variables that the script needs, if any
    public_flags: str  # a plain script's flags, as it may write them down


def plan_secrets(traits: Traits) -> Secrets:
    spec = traits.spec
    named = credentials(spec)
    environment = sorted(spec.environment())
    arguments = ["vars(args)"]
    if named:
        arguments.append(f"credentials={literal(named)}")
    if environment:
        arguments.append(f"variables={literal(environment)}")
    construction = f"Secrets({', '.join(arguments)})"
    are_in_spec = bool(named or environment) or has_password(spec)
    values = [
        each.value for name in spec.variables() for each in spec["vars"][name].walk()
    ]
    takes_text = any(isinstance(value, (str, type(None))) for value in values)
    public_flags = "vars(args)"
    if are_in_spec:
        public_flags = "secrets().public(vars(args))"
    elif takes_text or spec["load_from"]:
        public_flags = "without_passwords(vars(args))"
    return Secrets(
        construction,
        are_in_spec,
        literal(environment) if environment else "",
        public_flags,
    )


def outside_of_calls(node: Node, key: str) -> Iterator[tuple[str, Node]]:
    if node.is_call:
        return
    if isinstance(node.value, dict):
        for name, child in node.items():
            yield from outside_of_calls(child, f"{key}.{name}".lstrip("."))
    elif isinstance(node.value, list):
        for number, item in enumerate(node):
            yield from outside_of_calls(item, f"{key}.{number}")
    else:
        yield key, node


@rule
def environment_is_only_handed_on(spec: Node, _: Traits) -> Problems:
    for key, node in outside_of_calls(spec, ""):
        if node.environment() and not TAKES_ENVIRONMENT.match(key):
            yield Problem(
                f"`{key}` cannot use `${{env:...}}`, since a run records this value",
                node.place,
                "use a var; the environment serves calls, datasets and `load_from`",
            )


@rule
def secrets_are_not_written_down(spec: Node, _: Traits) -> Problems:
    named = set(credentials(spec))
    for key in WRITTEN_DOWN:
        for name in sorted(named & spec[key].variables()):
            yield Problem(
                f"`{key}` is written down, so it cannot use the credential `{name}`",
                spec[key].where,
                "if it is no credential, give the var another name",
            )
    for grid in spec["sweep"]:
        for name, values in grid.items():
            if name in named or has_password(values):
                yield Problem(
                    f"`{name}` has a secret, which `sweep.txt` and folder names would show",
                    values.where,
                    "write `${env:NAME}` where the secret is used",
                )
