"""Turn mmcv or mmengine configs into specs.

A Python config is executed, as OpenMMLab's own tools do: import only files you trust.
What has no counterpart is named on stderr, and in a `# TODO` comment in the spec.

examples:
  specgen import configs/retinanet_r50_fpn_1x.py -o retinanet.yaml
  specgen import configs -o specs --strict
  specgen import old.py -o exp.yaml --model nets.Net --dataset data.Photos
"""

import argparse
from pathlib import Path

from specgen.cli.console import show, warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "configs",
        nargs="+",
        type=Path,
        metavar="CONFIG",
        help="a config, or a folder of them. A Python config is executed: "
        "import only files that you trust",
    )
    add(
        "-o",
        "--output",
        required=True,
        metavar="SPEC",
        help="a .yaml file, or a folder that gets a spec for each config",
    )
    add(
        "--project",
        metavar="PACKAGE",
        help="the package whose builders to call, such as mmdet (told from the config)",
    )
    add("--model", metavar="PATH", help="an import path to call for the model")
    add("--dataset", metavar="PATH", help="an import path to call for each dataset")
    add(
        "--keep-arguments",
        action="store_true",
        help="call --model and --dataset with the config's entries, except `type`",
    )
    add(
        "--torch",
        metavar="VERSION",
        help="the oldest torch to write for (1.13 for mmcv's projects, 2.1 for mmengine's)",
    )
    add("--strict", action="store_true", help="exit with 1 if a spec has a TODO")
    add("--force", action="store_true", help="overwrite specs that exist")


def run(args: argparse.Namespace) -> int:
    from specgen.importer.convert import NotForTraining, import_config
    from specgen.importer.files import check_free, destinations
    from specgen.importer.projects import Choices
    from specgen.importer.reading import config_class
    from specgen.language.diagnostics import SpecError
    from specgen.output.transaction import change_files

    choices = Choices(
        args.project, args.model, args.dataset, args.keep_arguments, args.torch
    )
    config_class()  # Without mmengine, one message is enough.
    pairs = destinations(args.configs, args.output)
    configs = {config.resolve() for config in pairs.values()}
    written = unfinished = failed = 0
    for spec, config in pairs.items():
        try:
            check_free(spec, configs, args.force)
            imported = import_config(config, spec, choices)
            change_files({spec: imported.text.encode()}, hint=None)  # Others stay.
        except SpecError as error:
            if isinstance(error, NotForTraining) and config not in args.configs:
                warn(f"skipped {config}: it trains nothing")
            else:
                warn(f"cannot import {config}\n{error}")
                failed += 1
            continue
        for todo in imported.todos:
            warn(f"{spec}: TODO: {todo}")
        show(f"wrote {spec}")
        written += 1
        if imported.todos:
            unfinished += 1
    if len(pairs) > 1:
        show(f"{written} written, {unfinished} of them with a TODO; {failed} failed")
    return int(bool(failed or not written or (args.strict and unfinished)))
