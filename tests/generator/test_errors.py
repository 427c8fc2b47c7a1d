import subprocess
import sys

import pytest

from lab import VAL, call, ref
from options import ADAM, HEAD, SGD
from projects import SPEC
from specgen.checks.experiment import load_experiment
from specgen.language.diagnostics import SpecError

CLEAN = SPEC.replace(" {type: SGD, lr: 0.1}", "\n  type: SGD\n  lr: 0.0001")
EVAL = {"data__val": VAL, "eval": {"type": "accuracy"}}
STEPS_ITSELF = {"forward": "train_step", "optimizer": None, "optimizers": {"head": SGD}}


def error_of(path):
    with pytest.raises(SpecError) as caught:
        load_experiment(path)
    return str(caught.value)


def test_the_command_shows_every_mistake_and_writes_nothing(lab):
    lab.write("base.yaml", CLEAN + "  momentun: 0.9\n")
    lab.write("exp.yaml", "extends: base.yaml\nseed: -1\nfp16: true\nbf16: true\n")
    lab.write("good.yaml", CLEAN)
    command = [
        sys.executable,
        "-m",
        "specgen",
        "render",
        "good.yaml",
        "exp.yaml",
        "-o",
        "out",
    ]
    result = subprocess.run(
        command, cwd=lab.folder, capture_output=True, text=True, check=False
    )
    assert result.returncode == 1 and not (lab.folder / "out").exists()
    assert result.stderr.startswith("""\
error: unknown key `momentun` in `optimizer`
 --> base.yaml:9:3
  |
9 |   momentun: 0.9
  |   ^^^^^^^^
help: did you mean `momentum`?

error: `seed` must be a whole number from 0 to 4294967295, not `-1`
 --> exp.yaml:2:7
""")
    assert (
        "`fp16` and `bf16` exclude each other" in result.stderr
        and "Traceback" not in result.stderr
    )


@pytest.mark.parametrize(
    ("line", "place", "words"),
    [
        ("epochs: 3", "9:1", "duplicate key `epochs`"),
        ("\tmomentum: 0.9", "9:1", "indent with spaces"),
        ("  momentum: .nan", "9:13", "must be a number"),
        ("  momentum: 0,9", "9:13", "decimal point"),
        ("  momentum: '0.9'", "9:13", "remove the quotes"),
        ("  nesterov: yes", "9:13", "write `true`"),
        ("fp16: on", "9:7", "write `true`"),
        ("accumulate: 2.5", "9:13", "must be a whole number"),
        ("grad_clip: None", "9:12", "write `null`"),
        ("batch_size: 4", "9:1", "belongs under `data`"),
        ("  epochs: 4", "9:3", "belongs at the top level"),
        ("lr_config: {policy: step}", "9:1", "did you mean `lr_schedule`"),
        ("lr_schedule: cosine", "9:14", "did you mean `CosineAnnealing`"),
        ("lr_schedule: step", "9:1", "needs `step`"),
        ("log: {every: 50}", "9:14", "such as `1 epoch`"),
        ("dist: dpp", "9:7", "did you mean `d"),
        ("loss: torch.nn.L1Loss", "9:7", "{_target_: torch.nn.L1Loss}"),
        ("loss: {_traget_: a.B}", "9:8", "did you mean `_target_`"),
        ("loss: {_target_: 'os.system(1)'}", "9:18", "not an import path"),
        ("loss: {_target_: a.B, x: None}", "9:26", "write `null`"),
        ("loss: {_target_: a.B, x: (1, 2)}", "9:26", "no tuples"),
        ("loss: {_target_: a.B, x: {_ref_: a.c, y: 1}}", "9:39", "takes no `y`"),
        ("loss: {_target_: a.B, _unset_: [x]}", "9:33", "not inherited"),
        ("loss: !!python/name:os.system", "9:7", "tags are not supported"),
        ("load_from: ${wieghts}\nvars: {weights: a}", "9:12", "did you mean `weights`"),
        ("load_from: a${b", "9:12", "not followed by a var's name"),
        ("dist: ${mode}\nvars: {mode: ddp}", "9:7", "shape of the script"),
        ("vars: {seed: 1}", "9:8", "has a `--seed` already"),
        ("vars: {unused: 1}", "9:8", "has no effect"),
        ("name: ../outside", "9:7", "one folder"),
        ("freeze: *.bias", "9:9", "quote a value"),
        ("extends: absent.yaml", "9:10", "cannot read"),
        ("resume: true", "9:9", "`auto`, `never`"),
        ("loss: {_target_: a.B, _delete_: true}", "9:23", "`_unset_`"),
        (
            "lr_schedule: {_ref_: torch.optim.lr_scheduler.StepLR}",
            "9:22",
            "goes under `scheduler`",
        ),
        ("extends: exp.yaml", "9:10", "cycle"),
        ("---\nseed: 1", "9:1", "one YAML document"),
        ("seed: \x01", "9:7", "control character"),
    ],
)
def test_a_mistake_is_named_at_its_place(lab, line, place, words):
    message = error_of(lab.write("exp.yaml", f"{CLEAN}{line}\n"))
    assert f"exp.yaml:{place}\n" in message and words in message, message


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": None}, "needs `model`"),
        ({"epochs": None}, "needs `epochs` or `iters`"),
        ({"iters": 5}, "exclude each other"),
        ({"data__batch_size": None}, "needs `data.batch_size`"),
        ({"optimizer__betas": [0.9, 0.99]}, "unknown key `betas`"),
        ({"optimizer": ADAM | {"betas": [0.9]}}, "at least 2 items"),
        ({"optimizer": {"type": "SGD", "nesterov": True}}, "needs a `momentum`"),
        (
            {"optimizer": {"type": "Adagrad"}, "momentum_schedule": "cyclic"},
            "no momentum",
        ),
        ({"optimizer__paramwise": {"norm_decay_mult": 0}}, "without a `weight_decay`"),
        ({"optimizer": {"type": "LBFGS"}, "accumulate": 2}, "LBFGS"),
        ({"forward": "loss_dict", "loss": call("a.B")}, "`loss` has no effect"),
        ({"forward": "loss_dict", "select": {"output": "x"}}, "`select` has no effect"),
        ({"lr_schedule": {"policy": "fixed", "warmup_iters": 5}}, "without `warmup`"),
        ({"lr_schedule": {"policy": "step", "step": [3, 1]}}, "rising order"),
        ({"dist": {"mode": "none", "sync_bn": True}}, "under `dist: none`"),
        ({"dist": "none", "gpus": 2}, "one device"),
        (
            {"dist": {"static_graph": True}, "accumulate": 2},
            "unknown key `static_graph`",
        ),
        ({"data__val": VAL}, "`data.val` has no effect"),
        ({"workflow": [["train", 1], ["val", 1]]}, "needs `data.val`"),
        ({**EVAL, "eval__iou": 0.5}, "`eval.iou` has no effect"),
        ({**EVAL, "eval__save_best": "top5"}, "no metric `top5`"),
        ({"hooks": ["early_stopping"]}, "needs an `eval.type`"),
        ({"slurm": {"options": {"nodes": 2}}}, "use `dist.nodes`"),
        (
            {"slurm": {"memory": "1G", "options": {"mem-per-cpu": 1}}},
            "exclude each other",
        ),
        ({"hooks": ["ema", "ema"]}, "one `ema` hook"),
        (
            {"data__sampler": call("a.B"), "data__group_by": ref("a.b")},
            "exclude each other",
        ),
        ({**STEPS_ITSELF, "fp16": True}, "steps by itself cannot have `fp16`"),
        ({**STEPS_ITSELF, "accumulate": 2}, "steps by itself cannot have `accumulate`"),
        ({**STEPS_ITSELF, "grad_clip": 1}, "steps by itself cannot have `grad_clip`"),
        (
            {**STEPS_ITSELF, "optimizers": {"head": SGD | {"loss": HEAD}, "body": SGD}},
            "all optimizers have a `loss` or none",
        ),
    ],
)
def test_keys_that_do_not_go_together(lab, changes, words):
    message = lab.error(**changes)
    assert (
        words in message and "exp.yaml:" in message and message.count("error:") == 1
    ), message


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "  # note\n\n").rstrip(),
        f"---\n{CLEAN}...\n",
        CLEAN.replace("0.0001", "1e-4")
        .replace("epochs: 2", "epochs: 2.0")
        .replace("SGD", "sgd"),
        CLEAN.replace("  ", "    ").replace("SGD", "'SGD'")
        + "fp16: False\nlr_schedule:\n",
    ],
)
def test_a_spec_renders_the_same_however_it_was_saved(lab, saved):
    assert (
        lab.render(lab.write("saved/exp.yaml", saved)).text
        == lab.render(lab.write("exp.yaml", CLEAN)).text
    )


BOMB = "a0: &a0 [1, 1]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40)
)
CHAIN = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(70))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN + "#" * 2**20, "larger than 1 MiB"),
        ("a: " + "[" * 100_000, "more than 64 deep"),
        (CHAIN, "more than 64 deep"),
        (BOMB, "aliases expanded"),
        ("a: &a [*a]", "no complete anchor"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("- a\n", "a spec is a mapping"),
        ("", "needs `model`"),
    ],
    ids=range(8),
)
def test_limits(lab, content, words):
    assert words in error_of(lab.write("exp.yaml", content))
