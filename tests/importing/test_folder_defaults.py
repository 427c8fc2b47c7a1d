"""YAML laid out as BEVFusion's is."""

import pytest
from import_support import run_import

TOP = """
seed: 5
max_epochs: 9
size: [256, 704]
runner: {type: EpochBasedRunner, max_epochs: "${max_epochs}"}
"""
MIDDLE = """
root: data/cars/
limits: {x: [-54, 54]}
model: {type: BEVFusion, grid: "${[size[0] // 8, limits.x[1] * 2]}", depth: 1}
data:
  samples_per_gpu: 4
  train: {type: Cars, ann_file: "${root + 'train.pkl'}", count: "${len(size)}"}
optimizer: {type: AdamW, lr: 1.0e-4}
"""


@pytest.fixture
def leaf(lab, imported):
    lab.write("configs/default.yaml", TOP)
    lab.write("configs/cars/default.yaml", MIDDLE)
    flags = ("--project", "mmdet3d")
    return lambda text, **more: imported(
        text, *flags, name="configs/cars/a/b.yaml", **more
    )


def test_inner_values_win_and_expressions_see_them(leaf):
    spec = leaf("max_epochs: 6\nsize: [128, 352]\nmodel: {depth: 2}")
    model, data = spec["model"]["cfg"], spec["data"]["train"]["cfg"]
    assert (spec["epochs"], spec["seed"]) == (6, 5)
    assert (model["grid"], model["depth"]) == ([16, 108], 2)
    assert (data["ann_file"], data["count"]) == ("data/cars/train.pkl", 2)


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("open('made', 'w')", "more than names, items and arithmetic"),
        ("root.upper()", "more than names, items and arithmetic"),
        ("root.__class__", "string indices"),
        ("[n for n in size]", "more than names, items and arithmetic"),
        ("9 ** 9 ** 9", "387420489"),
        ("odd", "`odd` is defined by itself"),
        ("limits.y", "there is no 'y'"),
        ("sizes", "sizes"),
    ],
)
def test_an_expression_is_no_code(leaf, capsys, monkeypatch, lab, expression, cause):
    monkeypatch.chdir(lab.folder)
    assert leaf(f'odd: "${{{expression}}}"', status=1) is None
    message = capsys.readouterr().err
    assert "b.yaml" in message and "at `odd`" in message and cause in message
    assert not (lab.folder / "made").exists()


def test_a_whole_folder_imports(leaf, lab):
    leaf("max_epochs: 6")
    out = lab.folder / "specs"
    assert run_import(lab.folder / "configs", "-o", out, "--project", "mmdet3d") == 0
    assert (out / "cars/a/b.yaml").exists() and not (out / "default.yaml").exists()
