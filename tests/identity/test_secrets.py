"""A planted secret is in nothing that a run writes or prints."""

import subprocess

import pytest

from lab import VAL, call
from parts.records import secrets
from specgen.basis import identity
from specgen.checks.doubts import doubts

SECRET = "s3cr3t-Planted"
SOURCE = """import os

from toys.data import Points


def points(key):
    assert os.environ["EXPECTED"] in key, f"The server refuses {key}."
    return Points()
"""
# The spec's changes, then the flags and the environment that bring the secret.
WAYS = {
    "credential": ({"vars": {"hf_token": None}}, "${hf_token}", ["--hf-token", SECRET]),
    "environment": ({}, "Bearer ${env:PLANTED}", []),
    "address": (
        {"vars": {"store": "data"}},
        "${store}",
        [f"--store=https://me:{SECRET}@localhost/set"],
    ),
    "address as a default": (
        {"vars": {"store": f"s3://me:{SECRET}@set"}},
        "${store}",
        [],
    ),
    "address in the spec": ({}, f"https://me:{SECRET}@localhost/set", []),
}
ENV = {"PLANTED": SECRET, "EXPECTED": SECRET}


def script_for(lab, way, **changes):
    variables, key, flags = WAYS[way]
    lab.write("mine.py", SOURCE)
    spec = {"data__train": call("mine.points", key=key), "data__val": VAL}
    return lab.script(**spec, eval="accuracy", **variables, **changes), flags


def assert_kept_secret(lab):
    written = [*lab.folder.glob("work/**/*"), *lab.folder.glob("output_*")]
    files = [path for path in written if path.is_file()]
    assert len(files) > 3
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []


@pytest.mark.both_forms
@pytest.mark.parametrize("way", WAYS)
def test_training_testing_and_a_refusal_hold_none(lab, way):
    script, flags = script_for(lab, way, log={"to": ["tensorboard"]})
    script.run(*flags, env=ENV)
    script.run(*flags, "--test", "work/latest.pth", env=ENV)
    assert "has changed" in script.fail(*flags, "--seed", 1, env=ENV).output
    assert_kept_secret(lab)


@pytest.mark.slow
@pytest.mark.both_forms
def test_the_other_trackers_get_none(lab):
    script, flags = script_for(lab, "credential", log={"to": ["mlflow", "wandb"]})
    script.run(*flags, env=ENV)
    assert list(lab.folder.glob("work/wandb/*/*.wandb"))
    assert_kept_secret(lab)


@pytest.mark.both_forms
@pytest.mark.parametrize("way", WAYS)
def test_an_error_of_the_users_code_shows_none(lab, way):
    script, flags = script_for(lab, way)
    failed = script.fail(*flags, env=ENV | {"EXPECTED": "another"})
    assert "The server refuses" in failed.output and SECRET not in failed.output


@pytest.mark.both_forms
@pytest.mark.parametrize("way", ["credential", "environment", "address"])
def test_a_new_secret_is_the_same_experiment(lab, way):
    script, flags = script_for(lab, way)
    script.fail(*flags, env=ENV | {"TRIP": "step 8 SIGKILL"})
    flags = [flag.replace(SECRET, "renewed") for flag in flags]
    assert script.run(*flags, env=dict.fromkeys(ENV, "renewed")).status == "finished"


@pytest.mark.both_forms
def test_a_missing_variable_is_named_before_anything_is_built(lab):
    failed = script_for(lab, "environment")[0].fail()
    assert "PLANTED" in failed.output and "Traceback" not in failed.output
    assert not failed.folder.exists()


def test_an_export_and_the_saved_diff_hold_none(lab):
    script, flags = script_for(lab, "credential", export="safetensors")
    lab.write(".env", "TOKEN=none\n")
    author = ["-c", "user.name=Test", "-c", "user.email=test@localhost"]
    for words in (
        ["init"],
        ["add", ".env", "mine.py"],
        [*author, "commit", "-m", "Add"],
    ):
        subprocess.run(["git", *words], cwd=lab.folder, check=True, capture_output=True)
    lab.write(".env", f"TOKEN={SECRET}\n")
    lab.write("mine.py", f"{SOURCE}# The token is {SECRET}.\n")
    result = script.run(*flags, env=ENV)
    script.run(*flags, "--export", "work/latest.pth", env=ENV)
    assert list(result.folder.glob("uncommitted_*"))
    exported = {path.suffix for path in (result.folder / "export").iterdir()}
    assert exported == {".safetensors", ".json"}
    assert_kept_secret(lab)


@pytest.mark.parametrize("name", ["max_tokens", "pad_token", "placeholder_token"])
def test_a_var_about_tokens_is_no_credential(lab, name):
    hooks = [call("toys.awkward.Setting", value=f"${{{name}}}")]
    result = lab.script(vars={name: "kept"}, hooks=hooks).run()
    assert result.checkpoint()["flags"][name] == "kept"


TOKEN = {"vars": {"api_key": "a"}, "data__train": call("a.Set", key="${api_key}")}
STORE = {"vars": {"store": "a"}, "data__train": call("a.Set", url="${store}")}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"work_dir": "${env:SCRATCH}/run"}, "`work_dir` cannot use `${env:...}`"),
        ({"checkpoint": {"meta": {"a": "${env:A}"}}}, "`checkpoint.meta.a` cannot"),
        (STORE | {"vars": {"store": "${env:A}"}}, "a var cannot use the environment"),
        (STORE | {"sweep": {"store": ["${env:A}"]}}, "`sweep.store.0` cannot"),
        ({"model__name": "${env:A,default}"}, "takes no default"),
        ({"optimizer__lr": "${env:LR}"}, "`optimizer.lr` must be"),
        (TOKEN | {"sweep": {"api_key": ["b", "c"]}}, "`api_key` has a secret"),
        (STORE | {"sweep": {"store": ["s3://me:pw@a"]}}, "`store` has a secret"),
        (TOKEN | {"work_dir": "runs/${api_key}"}, "the credential `api_key`"),
        (TOKEN | {"checkpoint": {"meta": {"a": "${api_key}"}}}, "the credential"),
        ({"vars": {"fresh": 1}, "epochs": "${fresh}"}, "has a `--fresh` already"),
    ],
)
def test_a_spec_that_would_write_one_down_is_refused(lab, changes, message):
    error = lab.error(**changes)
    assert message in error and "exp.yaml:" in error


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("s3://me:p/w@d@bucket/a@b", "s3://me:***@bucket/a@b"),
        (f"https://{'t' * 20}@localhost/a", "https://***@localhost/a"),
        ("http://localhost:80/set@main", None),
        ("ssh://git@localhost/set", None),
    ],
)
def test_scripts_and_commands_hide_the_same_part_of_an_address(address, shown):
    for hide in (secrets.without_passwords, identity.without_passwords):
        assert hide([address]) == [shown or address]


def test_a_secret_that_is_written_into_the_spec_is_warned_of(lab):
    spec = lab.load(lab.spec(model__secret_key=SECRET)).spec
    (warning,) = map(str, doubts(spec))
    assert "`secret_key` goes into the script" in warning and SECRET not in warning
