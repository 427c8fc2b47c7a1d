"""Writing out short forms and other spellings, so that equal things merge."""

from dataclasses import replace

from specgen.language.nodes import Node
from specgen.language.schema import Schema, child_schema, kinds, resolve


def expand(node: Node, schema: Schema) -> Node:
    if not node.exists:
        return node
    rules = resolve(schema, node)
    is_foreign_call = node.is_call and not rules.get("x-call")
    is_bare = is_foreign_call or not isinstance(node.value, dict)
    if is_bare and "x-short" in rules:
        node = node.holding({rules["x-short"]: node})
    elif rules.get("x-bare-item") and not isinstance(node.value, list):
        may_be_a_list = rules.get("x-value") and str(node.value).startswith("${")
        if not may_be_a_list:
            node = node.holding([replace(node, key_place=None)])
    if rules.get("x-any-case"):
        node = with_known_case(node, rules)
    rules = resolve(schema, node)
    if isinstance(node.value, list) and "items" in rules:
        return node.holding([expand(item, rules["items"]) for item in node])
    if not isinstance(node.value, dict):
        return node
    children = {}
    for key, child in node.items():
        if rules.get("x-aliases", {}).get(key, key) not in node.value:
            key = rules["x-aliases"][key]
        inner = child_schema(rules, key)
        children[key] = child if inner is None else expand(child, inner)
    return node.holding(children)


def with_known_case(node: Node, rules: Schema) -> Node:
    def known(word: Node, names: list[str]) -> Node:
        by_lower_case = {name.lower(): name for name in names if name}
        return word.holding(by_lower_case.get(str(word.value).lower(), word.value))

    if "x-kind" not in rules:
        return known(node, rules["enum"])
    key = rules["x-kind"]
    if node.is_call or not node[key]:
        return node
    return node.holding(node.value | {key: known(node[key], kinds(rules))})
