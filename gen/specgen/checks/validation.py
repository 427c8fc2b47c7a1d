"""Holding a merged spec against the schema, and filling in its defaults."""

import math
from dataclasses import replace

from jsonschema import Draft202012Validator

from specgen.checks.wording import (
    intended_key,
    key_hint,
    kind_hint,
    misfit,
    value_hint,
    value_types,
)
from specgen.language.calls import (
    CALL_KEYS,
    check_call,
    check_data,
    is_misspelt_call_key,
)
from specgen.language.diagnostics import Place, Problem, did_you_mean, listing
from specgen.language.nodes import MISTAKE, Node, Unreliable, from_plain
from specgen.language.schema import (
    VARIABLE_PATTERN,
    Schema,
    child_schema,
    kinds,
    resolve,
    root_schema,
)

# What a value must satisfy by itself. The walk below takes care of what is inside it.
OWN_KEYWORDS = frozenset(
    ["enum", "pattern", "minLength", "minimum", "maximum", "exclusiveMinimum"]
    + ["exclusiveMaximum", "minItems", "maxItems", "uniqueItems", "minProperties"]
)


def failed_keywords(node: Node, rules: Schema) -> list[str]:
    own = {key: value for key, value in rules.items() if key in OWN_KEYWORDS}
    if own.get("pattern") == VARIABLE_PATTERN:
        del own["pattern"]
    elif "pattern" in own:  # Its `$` would also fit before a final newline.
        own["pattern"] = f"(?a:{own['pattern']})(?!\n)"
    if types := value_types(rules):
        own["type"] = types
    errors = Draft202012Validator(own).iter_errors(node.plain())
    failed = [str(error.validator) for error in errors]
    is_endless = isinstance(node.value, float) and not math.isfinite(node.value)
    may_be_endless = is_endless and rules.get("x-infinite") and node.value > 0
    if node.value is None or (is_endless and not may_be_endless):
        failed.append("type")
    return failed


def is_default(node: Node, rules: Schema) -> bool:
    try:
        return not node.variables() and node.plain() == rules.get("default")
    except Unreliable:
        return False


class Validation:
    """One walk over a spec. Whatever is reported is replaced by MISTAKE."""

    def __init__(self, problems: list[Problem]) -> None:
        self.problems = problems
        self.reported = {problem.place for problem in problems}
        self.fractional: set[str] = set()  # vars that stand where any number may
        self.whole: set[str] = set()

    def report(
        self, message: str, place: Place | None, hint: str | None = None
    ) -> None:
        if place not in self.reported:
            self.problems.append(Problem(message, place, hint))

    def check(self, node: Node, schema: Schema, path: str) -> Node:
        rules = resolve(schema, node)
        if rules.get("x-data"):
            if not self.fits(node, rules, path):
                return MISTAKE
            for problem in check_data(node):
                self.report(problem.message, problem.place, problem.help)
            return node
        items = resolve(rules.get("items", {}), Node(""))
        is_value = rules.get("x-value") or (
            rules.get("x-bare-item") and items.get("x-value")
        )
        if node.parts:
            node = replace(node, rules=rules)
        if node.parts and not is_value:
            message = (
                f"`{path}` decides the shape of the script, so it cannot use a var"
            )
            self.report(
                message,
                node.place,
                "write the value, and use `extends` for a spec with another",
            )
            return MISTAKE
        if node.is_variable and node.value is None and value_types(rules) == ["string"]:
            return node
        if not self.fits(node, rules, path):
            return MISTAKE
        if isinstance(node.value, dict):
            return self.check_mapping(node, rules, path)
        if isinstance(node.value, list):
            return self.check_list(node, rules, path)
        if node.is_variable:
            kind = self.fractional if "number" in value_types(rules) else self.whole
            kind.update(node.variables())
        if isinstance(node.value, float) and "integer" in value_types(rules):
            return node.holding(int(node.value))
        return node

    def check_list(self, node: Node, rules: Schema, path: str) -> Node:
        schemas = rules.get("prefixItems") or [rules.get("items", {})] * len(node.value)
        items = []
        for index, (item, inner) in enumerate(zip(node, schemas, strict=True)):
            is_gap = rules.get("x-null-items") and not item
            items.append(
                item if is_gap else self.check(item, inner, f"{path}[{index}]")
            )
        return node.holding(items)

    def fits(self, node: Node, rules: Schema, path: str) -> bool:
        if rules.get("x-data") and path.startswith("vars"):
            return True
        failed = failed_keywords(node, rules)
        if failed:
            self.report(
                f"`{path}` {misfit(failed[0], node, rules)}",
                node.place,
                value_hint(node, rules),
            )
        return not failed

    def check_mapping(self, node: Node, rules: Schema, path: str) -> Node:
        if not self.names_its_kind(node, rules, path):
            return MISTAKE
        known = [
            key
            for key in rules.get("properties", {})
            if key not in rules.get("x-aliases", {})
        ]
        children = {}
        meant = set()
        for key, child in node.items():
            inner = child_schema(rules, key)
            inner_path = f"{path}.{key}".lstrip(".")
            if key in rules.get("x-aliases", {}):
                self.report(
                    f"`{key}` is another name of `{rules['x-aliases'][key]}`, which is set too",
                    child.where,
                )
            elif inner is None and node.is_call and rules.get("x-call"):
                children[key] = child
            elif inner is None or not isinstance(key, str):
                if child.exists or not (
                    child.inherited or node[rules.get("x-kind", "")].inherited
                ):
                    where = f" in `{path}`" if path else ""
                    self.report(
                        f"unknown key `{key}`{where}",
                        child.where,
                        key_hint(str(key), known),
                    )
                    meant |= {key, intended_key(str(key), known) or key}
            elif child.exists or path == "vars":
                children[key] = self.check(child, inner, inner_path)
        if rules.get("x-call"):
            own_keys = tuple(
                key for key in known if child_schema(rules, key) is not None
            )
            for problem in check_call(node, own_keys):
                self.report(problem.message, problem.place, problem.help)
                children |= dict.fromkeys(children.keys() & CALL_KEYS, MISTAKE)
        children = dict.fromkeys(meant, MISTAKE) | children
        return self.completed(node.holding(children), rules, path)

    def completed(self, node: Node, rules: Schema, path: str) -> Node:
        """With the defaults of the keys that it lacks."""
        children = dict(node.value)
        for key in rules.get("x-required", ()):
            if key not in children:
                self.report(f"`{path}` needs `{key}`", node.where)
                children[key] = MISTAKE
        for key, inner in rules.get("properties", {}).items():
            if key not in children and "default" in inner:
                default = from_plain(inner["default"])
                children[key] = self.check(default, inner, f"{path}.{key}".lstrip("."))
            if is_default(children.get(key, MISTAKE), inner):
                is_new = "x-since" in inner
                children[key] = replace(
                    children[key], is_default=True, changes_nothing=is_new
                )
        return node.holding(children)

    def names_its_kind(self, node: Node, rules: Schema, path: str) -> bool:
        """A block's keys can be judged only once its `type`, `policy` or call is known."""
        key = rules.get("x-kind")
        is_open = not rules.get("properties") and "additionalProperties" not in rules
        if node.is_call or not (key or is_open or rules.get("x-call")):
            return True
        if key and node[key].parts:
            self.report(
                f"`{path}.{key}` decides the shape of the script, so it cannot use a var",
                node[key].place,
            )
        elif key and node[key]:
            if "unevaluatedProperties" in rules or node[key].value in kinds(rules):
                return True
            word = str(node[key].plain())
            hint = kind_hint(word, kinds(rules))
            self.report(f"unknown {key} `{word}` in `{path}`", node[key].place, hint)
        else:
            wanted = [*filter(None, [key]), "_target_", "_ref_"]
            for name, child in node.items():
                if (
                    is_misspelt_call_key(name)
                    or name == "target"
                    or (key and intended_key(str(name), [key]))
                ):
                    self.report(
                        f"unknown key `{name}` in `{path}`",
                        child.where,
                        did_you_mean(name, wanted),
                    )
                    return False
            self.report(f"`{path}` needs one of {listing(wanted)}", node.where)
        return False


def validate(spec: Node, problems: list[Problem]) -> Node:
    """The spec with its defaults. Mistakes are added to `problems`."""
    validation = Validation(problems)
    checked = validation.check(spec, root_schema(), "")
    if problems or not checked["vars"]:
        return checked
    # `lr: 1` must not make `--lr` a flag for whole numbers, nor `epochs: 2.0` one for any.
    variables = dict(checked["vars"].items())
    for name in validation.whole | validation.fractional:
        if type(value := variables[name].value) in (int, float):
            kind = int if name in validation.whole else float
            variables[name] = variables[name].holding(kind(value))
    return checked.holding(checked.value | {"vars": checked["vars"].holding(variables)})
