"""Which constants and flags a run may change and still be the same experiment."""

import re

from specgen.checks.traits import Traits
from specgen.language.nodes import Node

# The keys of settings that change no result, as constants have them.
HARMLESS_KEY = re.compile(
    r"(log|checkpoint|work_dir|device|sweep|vars)\b|data\.(persistent_)?workers"
    r"|hooks\.(checkpoint|visual)|eval\.(save_images|save_predictions|min_score)"
)
CREDENTIAL = re.compile(
    r"(^|_)(password|passwd|secret|credentials?|(api|access|private)_?key|token)$"
)
TOKENIZER_WORD = re.compile(
    r"(^|_)(pad|bos|eos|unk|sep|cls|mask|start|end|stop)_token$"
)


def credentials(spec: Node) -> list[str]:
    """The vars whose values must not be written anywhere."""
    return [
        name
        for name in sorted(spec.variables())
        if isinstance(spec["vars"][name].value, (str, type(None)))
        and CREDENTIAL.search(name.lower())
        and not TOKENIZER_WORD.search(name.lower())
    ]


def deciding_variables(node: Node, key: str) -> set[str]:
    if HARMLESS_KEY.match(key):
        return set()
    if key in ("data", "eval"):
        inner = (deciding_variables(child, f"{key}.{k}") for k, child in node.items())
        return set[str]().union(*inner)
    return node.variables()


def harmless_variables(traits: Traits) -> list[str]:
    """Those that only settings without an effect on the result use."""
    deciding: set[str] = set()
    for key, node in traits.spec.items():
        if key != "hooks":
            deciding |= deciding_variables(node, key)
    harmless_hooks = traits.hooks("checkpoint") + traits.hooks("visual")
    for hook in traits.spec["hooks"]:
        if hook not in harmless_hooks:
            deciding |= hook.variables()
    return sorted(traits.spec.variables() - deciding)
