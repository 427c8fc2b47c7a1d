"""Laying out a script's imports as isort would, and naming what they need installed."""

import re
import sys
from collections.abc import Iterable
from itertools import groupby

from specgen.emit.library import Import

TORCH = Import("torch")
# By import name. Anything else that a spec names counts as the user's own code.
DISTRIBUTIONS = {
    "torch": "torch",
    "PIL": "pillow>=10.1",
    "sklearn": "scikit-learn",
    "skimage": "scikit-image",
    "mlflow": "mlflow",
    "yaml": "pyyaml",
} | {
    name: name
    for name in (
        "albumentations", "hotcoco", "kornia", "numpy", "peft", "pycocotools", "safetensors",
        "timm", "torchmetrics", "torchvision", "tqdm", "transformers", "wandb",
    )
}  # fmt: skip


def package(item: Import) -> str:
    return item.module.partition(".")[0]


def is_users(item: Import) -> bool:
    return (
        package(item) not in DISTRIBUTIONS
        and package(item) not in sys.stdlib_module_names
    )


def natural(text: str) -> list[str]:
    return [
        part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", text)
    ]


def member_order(item: Import) -> tuple[int, list[str], str, str]:
    """Constants, then classes, then the rest."""
    is_constant = item.name.isupper() and len(item.name) > 1
    rank = 1 if item.name[:1].isupper() else 2
    if is_constant:
        rank = 0
    return rank, natural(item.name.lower()), item.name, item.alias


def import_lines(imports: Iterable[Import]) -> str:
    def order(item: Import) -> tuple[object, ...]:
        return (
            bool(item.name),
            natural(item.module.lower()),
            item.module,
            member_order(item),
        )

    statements: dict[tuple[str, bool, str], list[Import]] = {}
    for item in sorted(imports, key=order):
        statement = (item.module, bool(item.name), item.alias)
        statements.setdefault(statement, []).append(item)
    lines = []
    for (module, has_members, alias), items in statements.items():
        members = ", ".join(item.name for item in items)
        line = f"from {module} import {members}" if has_members else f"import {module}"
        lines.append(f"{line} as {alias}" if alias else line)
    return "\n".join(lines)


def standard_imports(imports: Iterable[Import]) -> str:
    return import_lines(i for i in imports if package(i) in sys.stdlib_module_names)


def library_imports(imports: Iterable[Import]) -> str:
    return import_lines(item for item in imports if package(item) in DISTRIBUTIONS)


def user_imports(imports: Iterable[Import]) -> str:
    """Split by package, because linters differ on which of them are first-party."""
    own = sorted(filter(is_users, imports))
    return "\n\n# isort: split\n".join(
        import_lines(group) for _, group in groupby(own, package)
    )


def requirements(imports: Iterable[Import], torch: str) -> list[str]:
    names = {
        DISTRIBUTIONS[package(item)]
        for item in imports
        if package(item) in DISTRIBUTIONS
    }
    if any(item.module == "torch.utils.tensorboard" for item in imports):
        names.add("tensorboard")
    return sorted(names - {"torch"} | {f"torch>={torch}"})
