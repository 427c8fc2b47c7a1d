"""Turn mmcv or mmengine configs into specs.

A Python config is executed, as OpenMMLab's own tools do: import only files you trust.
What has no counterpart is named on stderr, and in a `# TODO` comment in the spec.

examples:
  specgen import configs/retinanet_r50_fpn_1x.py -o retinanet.yaml
  specgen import configs -o specs --strict
  specgen import old.py -o exp.yaml --model nets.Net --dataset data.Photos
"""

import argparse
import os
import sys
from pathlib import Path

from specgen.diagnostics import Problem, SpecError

CONFIG_SUFFIXES = (".py", ".yaml", ".yml", ".json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "configs",
        nargs="+",
        type=Path,
        metavar="CONFIG",
        help="a config, or a folder of them. A Python config is executed: "
        "import only files that you trust",
    )
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="SPEC",
        help="a .yaml file, or a folder that gets a spec for each config",
    )
    parser.add_argument(
        "--project",
        metavar="PACKAGE",
        help="the package whose builders to call, such as mmdet (told from the config)",
    )
    parser.add_argument(
        "--model", metavar="PATH", help="an import path to call for the model"
    )
    parser.add_argument(
        "--dataset", metavar="PATH", help="an import path to call for each dataset"
    )
    parser.add_argument(
        "--keep-arguments",
        action="store_true",
        help="call --model and --dataset with the config's entries, except `type`",
    )
    parser.add_argument(
        "--strict", action="store_true", help="exit with 1 if a spec has a TODO"
    )
    parser.add_argument(
        "--force", action="store_true", help="overwrite specs that exist"
    )


def configs_below(folder: Path, output: Path) -> list[Path]:
    """Fragments such as `_base_/` are left out, and so are earlier results."""
    found = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix in CONFIG_SUFFIXES
        and path.is_file()
        and not any(part[0] in "_." for part in path.relative_to(folder).parts)
        and (
            output.resolve() not in path.resolve().parents
            or not output.resolve().is_relative_to(folder.resolve())
            or (output.resolve() == folder.resolve() and path.suffix != ".yaml")
        )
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
        for config in configs_below(source, target) if is_folder else [source]:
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


def write_spec(spec: Path, text: str) -> None:
    unfinished = spec.with_name(f".{spec.name}.tmp")
    try:
        spec.parent.mkdir(parents=True, exist_ok=True)
        unfinished.write_bytes(text.encode())
        unfinished.replace(spec)
    except OSError as error:
        raise SpecError(Problem(f"cannot write `{spec}`: {error.strerror}")) from None


def run(args: argparse.Namespace) -> int:
    from specgen.importer.convert import NotForTraining, import_config
    from specgen.importer.projects import Choices
    from specgen.importer.reading import config_class

    try:
        choices = Choices(args.project, args.model, args.dataset, args.keep_arguments)
        config_class()
        pairs = destinations(args.configs, args.output)
    except SpecError as error:
        print(error, file=sys.stderr)
        return 1
    configs = {config.resolve() for config in pairs.values()}
    written = unfinished = failed = 0
    for spec, config in pairs.items():
        try:
            check_free(spec, configs, args.force)
            imported = import_config(config, spec, choices)
            write_spec(spec, imported.text)
        except SpecError as error:
            if isinstance(error, NotForTraining) and config not in args.configs:
                print(f"skipped {config}: it trains nothing", file=sys.stderr)
            else:
                print(f"cannot import {config}\n{error}", file=sys.stderr)
                failed += 1
            continue
        for todo in imported.todos:
            print(f"{spec}: TODO: {todo}", file=sys.stderr)
        print(f"wrote {spec}")
        written, unfinished = written + 1, unfinished + bool(imported.todos)
    if len(pairs) > 1:
        print(f"{written} written, {unfinished} of them with a TODO; {failed} failed")
    return int(bool(failed or not written or (args.strict and unfinished)))
