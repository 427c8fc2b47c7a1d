"""specgen as others get it: from a wheel, from a git URL, and through pre-commit."""

import json
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

import specgen
from lab import ROOT
from projects import commit, publish, shell, source_files

PACKED = {
    "gen/specgen/": "specgen/",
    "spec/schema.json": "specgen/spec/schema.json",
    "templates/": "specgen/templates/",
}
pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a clone")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    return publish(folder)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    shell(
        sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, ROOT
    )
    (path,) = folder.glob("*.whl")
    return path


def test_the_wheel_holds_just_the_tracked_files(wheel):
    expected = {
        packed + name.removeprefix(source)
        for name in source_files()
        for source, packed in PACKED.items()
        if name.startswith(source)
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {n for n in archive.namelist() if ".dist-info/" not in n} == expected
    assert "specgen/templates/starters/gan/gan.yaml" in expected


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_renders_without_torch_and_the_script_trains(
    project, wheel, repository, source
):
    url, revision = repository
    shell(sys.executable, "-m", "venv", "--without-pip", "venv")
    python, command = (
        project.folder / "venv/bin" / name for name in ("python", "specgen")
    )
    wanted = wheel if source == "wheel" else f"git+{url}@{revision}"
    shell(sys.executable, "-m", "pip", "--python", python, "install", wanted)
    assert "No module named" in shell(python, "-c", "import torch", code=1)
    assert str(project.folder) in shell(python, "-c", "import specgen; print(specgen)")

    assert "pip install numpy 'torch>=" in shell(
        command, "init", "classification", "demo"
    )
    shell(command, "render", "classification.yaml", "-o", "generated", cwd="demo")
    assert "lr: first" in shell(command, "explain", "classification.yaml", cwd="demo")
    script = Path("generated/classification/train.py")
    assert ("demo" / script).read_text() == specgen.render("demo/classification.yaml")[
        "train.py"
    ]

    # The script needs torch, which the tests' own environment lends, and no specgen.
    shell(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "uninstall",
        "-y",
        "torch-specgen",
    )
    lent = {"cwd": "demo", "PYTHONPATH": sysconfig.get_path("purelib")}
    shell(python, "-c", "import specgen", code=1, **lent)
    shell(python, script, **lent)
    metrics = json.loads(Path("demo/work_dirs/classification/metrics.json").read_text())
    assert metrics["top1"] > 0.95


@pytest.mark.slow
def test_the_real_pre_commit_runs_the_hooks(project, repository, tmp_path_factory):
    url, revision = repository
    hooks = [{"id": "specgen-check"}, {"id": "specgen-render", "stages": ["manual"]}]
    config = {"repos": [{"repo": url, "rev": revision, "hooks": hooks}]}
    project.write(".pre-commit-config.yaml", json.dumps(config))
    project.write("specs/a.yaml")
    commit(project.folder)
    home = {"PRE_COMMIT_HOME": tmp_path_factory.mktemp("pre-commit")}
    pre_commit = (sys.executable, "-m", "pre_commit")
    rendering = (*pre_commit, "run", "specgen-render", "--hook-stage=manual")
    assert "missing generated/a/train.py" in shell(*pre_commit, "run", code=1, **home)
    shell(*rendering, **home)
    commit(project.folder)
    assert "Passed" in shell(*pre_commit, "run", **home)

    shell(*pre_commit, "install", **home)
    project.edit("specs/a.yaml", "lr: 0.1", "lr: 0.2")
    refused = shell("git", "commit", "-am", "faster", code=1, **home)
    assert "stale generated/a/train.py" in refused
    assert "+LR = 0.2" in refused
    shell("git", "add", "specs")
    assert "modified by this hook" in shell(*rendering, code=1, **home)
    assert "Passed" in shell("git", "commit", "-am", "faster", **home)

    project.edit("generated/a/train.py", "def build_model", "# mine\ndef build_model")
    assert "edited generated/a" in shell("git", "commit", "-am", "mine", code=1, **home)
    project.run("render", "specs", "--merge")
    commit_all = ("git", "commit", "-am", "mine")
    shell("git", "add", "generated")
    assert "Passed" in shell(*commit_all, **home)
    project.edit("specs/a.yaml", "lr: 0.2", "lr: 0.3")
    shell("git", "add", "specs")
    assert "merged generated/a/train.py" in shell(*rendering, code=1, **home)
    assert "Passed" in shell(*commit_all, **home)
    assert "# mine" in Path("generated/a/train.py").read_text()
