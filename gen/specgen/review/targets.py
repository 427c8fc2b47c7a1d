"""`validate --imports`: importing what a spec names, and checking each call's arguments."""

import os
import pkgutil
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib import import_module, invalidate_caches
from importlib.machinery import PathFinder
from typing import Any

from specgen.checks.experiment import Experiment
from specgen.language.calls import ImportPath, split_path
from specgen.language.diagnostics import Problem, SpecError, did_you_mean
from specgen.language.nodes import Node
from specgen.language.schema import Schema, child_schema, resolve, root_schema
from specgen.review.signatures import check_arguments


@contextmanager
def importing_from(folders: list[str]) -> Iterator[None]:
    """Search as the script will. Afterwards, forget what was found in `folders`."""
    path = sys.path[:]
    known = set(sys.modules)
    sys.path[:0] = folders
    invalidate_caches()
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.path[:] = path
        for name in set(sys.modules) - known:
            if PathFinder.find_spec(name.partition(".")[0], folders):
                del sys.modules[name]


def members(owner: Any) -> list[str]:
    folders = getattr(owner, "__path__", [])
    return [*dir(owner), *(module.name for module in pkgutil.iter_modules(folders))]


def missing_module_hint(name: str) -> str:
    parent, _, last = name.rpartition(".")
    if parent in sys.modules and hasattr(sys.modules[parent], last):
        return (
            f"it is an attribute of `{parent}`: write `{parent}:{last}.` and the rest"
        )
    choices = (
        members(sys.modules.get(parent))
        if parent
        else [
            *filter(os.path.isdir, os.listdir()),
            *(m.name for m in pkgutil.iter_modules()),
        ]
    )
    return (
        did_you_mean(last, choices)
        or "run this in the folder that you launch the script in, set `python_path`, or install the package"
    )


def import_failure(error: BaseException, module: str, node: Node) -> SpecError:
    if (
        isinstance(error, ModuleNotFoundError)
        and error.name
        and f"{module}.".startswith(f"{error.name}.")
    ):
        hint = missing_module_hint(error.name)
        return SpecError(
            Problem(f"there is no module `{error.name}`", node.place, hint)
        )
    frames = traceback.extract_tb(error.__traceback__)
    inner = [frame for frame in frames if frame.name == "<module>"]
    where = f" at {inner[-1].filename}:{inner[-1].lineno}" if inner else ""
    message = f"importing `{module}` fails{where}: {type(error).__name__}: {error}"
    return SpecError(Problem(message, node.place))


def find(target: ImportPath, node: Node) -> Any:
    """What `from module import name`, and then its attributes, give."""
    trail = target.module
    try:
        found = import_module(trail)
        if not hasattr(found, target.name) and target.name in members(found):
            import_module(f"{trail}.{target.name}")
    except (Exception, SystemExit) as error:
        raise import_failure(error, trail, node) from error
    for name in (target.name, *target.attributes):
        if not hasattr(found, name):
            hint = did_you_mean(name, members(found))
            raise SpecError(Problem(f"`{trail}` has no `{name}`", node.place, hint))
        found = getattr(found, name)
        trail = f"{trail}.{name}"
    return found


def gets_first_argument(keys: tuple[Any, ...]) -> bool:
    """Whether the script passes the parameter groups, the optimizer or the dataset."""
    if "lr_schedule" in keys and "scheduler" in keys:
        inner = keys[keys.index("scheduler") + 1 :]
        return set(inner) <= {"schedulers", None} and inner[-1:] != ("schedulers",)
    is_named_optimizer = len(keys) == 2 and keys[0] == "optimizers"
    return is_named_optimizer or keys in (("optimizer",), ("data", "sampler"))


def check_node(node: Node, schema: Schema, keys: tuple[Any, ...]) -> Iterator[Problem]:
    rules = resolve(schema, node)
    if node.is_call:
        path = node.callee
        target = split_path(path.value)
        assert target, "validation lets no malformed path through"
        own_keys = tuple(
            k for k, _ in node.items() if child_schema(rules, k) is not None
        )
        try:
            callee = find(target, path)
        except SpecError as error:
            yield from error.problems
        else:
            is_chain = path.value.endswith("ChainedScheduler")  # It takes a list first.
            if (first := gets_first_argument(keys) and not is_chain) or node[
                "_target_"
            ]:
                yield from check_arguments(callee, node, own_keys, first)
    if isinstance(node.value, list):
        for item in node:
            yield from check_node(item, rules.get("items", {}), (*keys, None))
    for key, child in node.items():
        yield from check_node(child, child_schema(rules, key) or {}, (*keys, key))


def check_targets(
    results: Sequence[Experiment | SpecError],
) -> list[Experiment | SpecError]:
    """`results`, and an error for each experiment whose calls would fail."""
    by_folders: dict[tuple[str, ...], list[Experiment]] = {}
    for result in results:
        if isinstance(result, Experiment):
            folders = (".", *(node.value for node in result.spec["python_path"]))
            by_folders.setdefault(folders, []).append(result)
    errors = []
    for folders, experiments in by_folders.items():
        with importing_from([os.path.abspath(folder) for folder in folders]):
            for experiment in experiments:
                if problems := list(check_node(experiment.spec, root_schema(), ())):
                    errors.append(SpecError(*problems))
    return [*results, *errors]
