"""Which configs a command line stands for, and where their specs go."""

import os
from pathlib import Path

from specgen.language.diagnostics import Problem, SpecError
from specgen.output.discover import is_hidden

CONFIG_SUFFIXES = (".py", ".yaml", ".yml", ".json")


def configs_below(folder: Path, output: Path) -> list[Path]:
    """Fragments such as `_base_/` are left out, and so are earlier results."""
    home = folder.resolve()
    results = output.resolve()

    def is_result(path: Path) -> bool:
        if not (results.is_relative_to(home) and results in path.resolve().parents):
            return False
        return results != home or path.suffix == ".yaml"

    found = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix in CONFIG_SUFFIXES
        and path.is_file()
        and not any(map(is_hidden, path.relative_to(folder).parts))
        and not is_result(path)
    ]
    if not found:
        raise SpecError(Problem(f"there is no config in `{folder}`"))
    return found


def destinations(sources: list[Path], output: str) -> dict[Path, Path]:
    """Each spec with its config. The configs of a folder keep their subfolders."""
    target = Path(output)
    names_file = target.suffix.lower() in (".yaml", ".yml")
    if names_file and not target.is_dir() and not output.endswith(("/", os.sep)):
        if len(sources) > 1 or sources[0].is_dir():
            raise SpecError(
                Problem(f"several configs need a folder, but `{target}` names a file")
            )
        return {target: sources[0]}
    if target.suffix in CONFIG_SUFFIXES and not target.is_dir():
        raise SpecError(Problem(f"a spec is YAML: `{target}` should end in `.yaml`"))
    pairs: dict[Path, Path] = {}
    for source in sources:
        is_folder = source.is_dir()
        configs = configs_below(source, target) if is_folder else [source]
        for config in configs:
            inner = config.relative_to(source if is_folder else source.parent)
            spec = target / inner.with_suffix(".yaml")
            if pairs.setdefault(spec, config).resolve() != config.resolve():
                message = f"`{pairs[spec]}` and `{config}` would both become `{spec}`"
                hint = "name a folder that holds both, which keeps their subfolders"
                raise SpecError(Problem(message, help=hint))
    return pairs


def check_free(spec: Path, configs: set[Path], force: bool) -> None:
    if spec.resolve() in configs:
        raise SpecError(Problem(f"`{spec}` is a config that is being imported"))
    if os.path.lexists(spec) and not force:
        raise SpecError(Problem(f"`{spec}` exists", help="--force overwrites it"))
