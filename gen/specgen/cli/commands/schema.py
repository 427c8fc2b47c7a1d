"""Print the JSON Schema of a spec. With it, editors complete and describe keys.

examples:
  specgen schema > specgen.schema.json
  # and as a spec's first line:
  # yaml-language-server: $schema=specgen.schema.json
"""

import argparse
import json

import specgen
from specgen.cli.console import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command takes none."""


def run(args: argparse.Namespace) -> int:
    show(json.dumps(specgen.json_schema(), indent=2), {})
    return 0
