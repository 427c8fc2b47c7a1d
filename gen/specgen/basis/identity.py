"""Which keys and vars make an experiment, and which of them are secret."""

import re
from collections.abc import Iterator
from typing import Any

from specgen.basis.traits import Traits
from specgen.language.nodes import Node

# All other keys make the experiment, so a new one counts unless it is added here.
HARMLESS_KEY = re.compile(
    r"(name|script|torch|work_dir|device|gpus|log|checkpoint|resume|export|slurm)\b"
    r"|(extends|vars|sweep)\b"  # They count through what they bring in.
    r"|data\.(persistent_)?workers|dist\.(nodes|backend|(wait_)?timeout)"
    r"|hooks\.(checkpoint|visual|profiler|empty_cache)"
    r"|eval\.(save_images|save_predictions)"
)
HARMLESS_HOOKS = ("checkpoint", "visual", "profiler", "empty_cache")
# A checkpoint records the flags that replace these.
BY_FLAG = ("seed", "load_from.path")
# In `scheme://user:password@host`, or a long token in the place of the user.
URL_PASSWORD = re.compile(
    r"(://[^/\s:@]*:(?!\d*/)|https?://(?=[\w-]{20,}@))([^\s'\"@]+(?:@[^/\s'\"@]*)*)@"
)
CREDENTIAL = re.compile(
    r"(^|_)(pass(word|wd|phrase)|secret|credentials?|token"
    r"|(api|access|private|secret|auth|account)_?key)$"
)
TOKENIZER_WORD = re.compile(
    r"(^|_)(pad|padding|[bes]os|eo[td]|unk|unknown|sep|cls|class|mask|start|end|stop|blank"
    r"|special|placeholder|initializer|instance|trigger|prompt|image|null|new)_token$"
)


def is_credential(name: str) -> bool:
    return bool(
        CREDENTIAL.search(name.lower()) and not TOKENIZER_WORD.search(name.lower())
    )


def credentials(spec: Node) -> list[str]:
    """The vars whose values must not be written anywhere."""
    return [
        name
        for name in sorted(spec.variables())
        if isinstance(spec["vars"][name].value, (str, type(None)))
        and is_credential(name)
    ]


def has_password(node: Node) -> bool:
    """Whether one is written out. A reference to a var or the environment is none."""
    pieces = (piece for each in node.walk() for piece in each.parts or [each.value])
    return any(isinstance(p, str) and URL_PASSWORD.search(p) for p in pieces)


def without_passwords(value: Any) -> Any:
    """A flag's value, as a script records it."""
    if isinstance(value, list):
        return [without_passwords(item) for item in value]
    return URL_PASSWORD.sub(r"\1***@", value) if isinstance(value, str) else value


def deciding_variables(node: Node, key: str) -> set[str]:
    if HARMLESS_KEY.match(key):
        return set()
    if key in ("data", "dist", "eval"):
        inner = (deciding_variables(child, f"{key}.{k}") for k, child in node.items())
        return set[str]().union(*inner)
    return node.variables()


def deciding_hooks(spec: Node) -> list[Node]:
    hooks = spec["hooks"]
    return [h for h in hooks if h.is_call or h["type"].value not in HARMLESS_HOOKS]


def harmless_variables(traits: Traits) -> list[str]:
    """Those that only settings without an effect on the result use."""
    deciding: set[str] = set()
    for key, node in traits.spec.items():
        if key != "hooks":
            deciding |= deciding_variables(node, key)
    for hook in deciding_hooks(traits.spec):
        deciding |= hook.variables()
    if traits.mode == "dp":  # There, the count of GPUs multiplies the batch.
        deciding |= traits.spec["gpus"].variables()
    return sorted(traits.spec.variables() - deciding)


def leaves_below(node: Node, key: str) -> Iterator[tuple[str, Node]]:
    """Each single value or flat list that counts, and that a file has set."""
    if HARMLESS_KEY.match(key) or key in BY_FLAG:
        return
    if key == "fp16" and not node["enabled"].value:
        return
    items = deciding_hooks(Node({key: node})) if key == "hooks" else list(node)
    if isinstance(node.value, dict):
        for name, child in node.items():
            yield from leaves_below(child, f"{key}.{name}".lstrip("."))
    elif any(isinstance(item.value, dict) for item in node) or key == "hooks":
        for number, item in enumerate(items, 1):
            yield from leaves_below(item, f"{key}.{number}")
    elif key == "fp16.enabled" or (node.written and not node.is_default):
        yield key, node
