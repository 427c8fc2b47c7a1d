"""Running the importer, and fetching the real OpenMMLab packages for slow tests."""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from specgen.cli import main
from specgen.importer.projects import Choices

TOYS = Choices(model="toys.models.Net", dataset="toys.data.Points")


def run_import(*arguments):
    return main(["import", *map(str, arguments)])


def installed(config, name, *arguments, using=None):
    """A folder in pytest's cache that holds some packages. The venv stays as it is."""
    cache = config.cache.mkdir("openmmlab")
    if not (cache / name).exists():
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            target = Path(scratch, name)
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
            subprocess.run(
                [*pip, "--no-compile", "--target", target, *arguments],
                env=os.environ | ({"PYTHONPATH": str(using)} if using else {}),
                check=True,
            )
            with suppress(OSError):  # Another worker was faster.
                target.rename(cache / name)
    return cache / name


def release(config, package, version):
    return installed(config, f"{package}-{version}", f"{package}=={version}")


def opencv(config):
    """The runners of both mmcv and mmengine import it."""
    return installed(config, "opencv", "opencv-python-headless")


def mmcv_path(config):
    """mmcv 1.7.2's build needs `pkg_resources`, and so an older setuptools."""
    tools = installed(config, "tools", "setuptools<80", "wheel")
    mmcv = installed(config, "mmcv", "--no-build-isolation", "mmcv==1.7.2", using=tools)
    return [mmcv, opencv(config), tools]
