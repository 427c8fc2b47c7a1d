"""Whatever a spec says, text stays text, and a mistake is never a crash."""

import ast
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lab import BASE, ROOT, call, changed
from options import combine, draw
from specgen.checks.experiment import load_experiment
from specgen.emit.rendering import render_files
from specgen.language.diagnostics import SpecError

NASTY = [
    '"',
    "'",
    '"""',
    "\\",
    "\n",
    "\r",
    "{",
    "}",
    "{{",
    "{% x %}",
    "$",
    "\0",
    "\x000\x00",
    "#",
    "é",
    "名",
    "\u202e",
    "/",
    "..",
    " ",
    "a",
]
TEXT = (
    st.lists(st.sampled_from(NASTY) | st.characters(max_codepoint=0xD7FF), max_size=6)
    .map("".join)
    .filter(lambda text: "${" not in text)
)
DATA = st.recursive(
    TEXT
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.booleans()
    | st.none(),
    lambda inner: st.lists(inner, max_size=3)
    | st.dictionaries(TEXT.filter(lambda key: key[:1] != "_"), inner, max_size=3),
    max_leaves=6,
)


def quick(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def render(spec, file="exp.yaml"):
    experiment = load_experiment(file, lambda *_: json.dumps(spec, indent=1))
    return experiment, render_files(experiment)["train.py"]


def run_part(text, *names):
    """Execute a script's flags and some of its definitions, without its imports."""
    names = ("make_parser", *names)
    starts = ("args = ", *(f"{name} = " for name in names))
    nodes = [
        n
        for n in ast.parse(text).body
        if getattr(n, "name", None) in names or ast.unparse(n).startswith(starts)
    ]
    scope = {"nn": type("nn", (), {"Module": None}), "argparse": __import__("argparse")}
    exec(compile(ast.Module(nodes, []), "train.py", "exec"), scope)  # noqa: S102
    return scope


@quick(25)
@given(
    DATA,
    TEXT.filter(lambda key: key[:1] != "_" and key not in ("data", "joined")),
    TEXT.filter(lambda text: text[-1:] != "$"),
    TEXT,
)
def test_values_and_keys_arrive_as_they_were_written(data, key, around, default):
    model = call("builtins.dict", data=data, joined=f"{around}${{var}}{around}") | {
        key: 1
    }
    _, text = render(
        changed(BASE, {"vars": {"var": default}})
        | {"model": model, "checkpoint": {"meta": {"m": [data]}}}
    )
    scope = run_part(text, "build_model", "CHECKPOINT_META")
    assert scope["build_model"]() == {
        "data": data,
        "joined": around + default + around,
        key: 1,
    }
    assert scope["CHECKPOINT_META"] == {"m": [data]}


def shape(text):
    return [
        type(node).__name__
        for node in ast.walk(ast.parse(text))
        if isinstance(node, (ast.stmt, ast.Call))
    ]


def with_names(name, other):
    entry = {"type": "SGD", "loss": {"_ref_": "a.b"}}
    return BASE | {
        "name": name,
        "optimizer": None,
        "optimizers": {other: entry},
        "work_dir": other,
        "python_path": [other],
        "freeze": [other],
        "load_from": other,
    }


@quick(25)
@given(TEXT, TEXT.filter(bool))
def test_names_become_neither_code_nor_a_way_out_of_the_folder(name, other):
    file = other.replace("/", "").replace("\0", "") + "x.yaml"
    try:
        experiment, text = render(with_names(name, other), file)
    except SpecError as error:
        assert [problem.message for problem in error.problems] == [
            "`name` must be the name of one folder"
        ]
        experiment, text = render(with_names("safe", other), file)
    assert os.path.dirname(os.path.normpath(Path("/out", experiment.name))) == "/out"
    assert shape(text) == shape(render(with_names("plain", "plain"))[1])
    assert run_part(text)["args"].work_dir == other


def places(value):
    for key, inner in (
        value.items()
        if isinstance(value, dict)
        else enumerate(value) if isinstance(value, list) else ()
    ):
        yield value, key
        yield from places(inner)


ODD = [
    None,
    True,
    False,
    0,
    -1,
    1,
    2.5,
    "x",
    "",
    "${v}",
    "1 epoch",
    [],
    [1],
    [[]],
    [None],
    {},
    {"x": 1},
    {"type": []},
    {"_target_": 1},
    {"_ref_": "a.b"},
]


@pytest.mark.slow
def test_a_damaged_spec_is_refused_or_rendered_and_never_crashes():
    generator, refused = random.Random(0), 0
    for seed in range(int(os.getenv("SPECGEN_DAMAGED_SPECS", "200"))):
        spec = combine(draw(seed))
        owner, key = generator.choice(list(places(spec)))
        owner[key] = generator.choice(ODD)
        if owner[key] == "${v}":
            spec["vars"] = {"v": generator.choice(ODD)}
        try:
            experiment = load_experiment(
                "exp.yaml", lambda *_, spec=spec: json.dumps(spec)
            )
        except SpecError as error:
            refused += 1
            assert all(problem.place for problem in error.problems), spec
        else:
            compile(render_files(experiment)["train.py"], "train.py", "exec")
    assert refused > 100


def shuffled(value, generator):
    if isinstance(value, dict):
        items = generator.sample(list(value.items()), len(value))
        return {
            key: inner if key == "optimizers" else shuffled(inner, generator)
            for key, inner in items
        }
    return (
        [shuffled(item, generator) for item in value]
        if isinstance(value, list)
        else value
    )


@pytest.mark.slow
def test_the_same_bytes_in_any_folder_locale_hash_seed_and_key_order(lab):
    outputs = []
    for number, locale in enumerate(["C.UTF-8", "C", "POSIX"]):
        folder = lab.folder / f"place {number}"
        for seed in range(3):
            spec = shuffled(
                combine(draw(seed)) | {"work_dir": "répertoire"}, random.Random(number)
            )
            lab.write(
                f"{folder.name}/specs/s{seed}.yaml",
                json.dumps(spec, ensure_ascii=False),
            )
        env = os.environ | {
            "LC_ALL": locale,
            "PYTHONHASHSEED": str(number),
            "PYTHONUTF8": "0",
            "PYTHONCOERCECLOCALE": "0",
        }
        subprocess.run(
            [
                sys.executable,
                "-m",
                "specgen",
                "render",
                folder / "specs",
                "-o",
                folder / "out",
            ],
            cwd=[folder, ROOT, "/"][number],
            env=env,
            check=True,
        )
        outputs.append(
            {
                path.relative_to(folder): path.read_bytes()
                for path in folder.glob("out/*/*")
            }
        )
    assert outputs[0] == outputs[1] == outputs[2] and len(outputs[0]) >= 6
