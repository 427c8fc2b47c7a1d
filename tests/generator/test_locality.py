"""One changed value is one changed line, and no key of the schema is ignored."""

import ast
import difflib
import json
import re

import pytest

from lab import changed
from schema_cases import EVALUATED, MORE_THAN_ONE_LINE, cases
from specgen.checks.experiment import load_experiment
from specgen.emit.rendering import render_files
from specgen.language.diagnostics import SpecError

SHAPE_A_PLAIN_SCRIPT = ("eval.save_predictions",)
LEAVE_A_PLAIN_SCRIPT_ALONE = (
    "script",
    "hook.checkpoint.priority",  # Saving always follows the hooks.
    "lr_schedule.fixed.by_epoch",  # A fixed value is the same in either unit.
)


def files(spec):
    return "".join(
        render_files(load_experiment("exp.yaml", lambda *_: json.dumps(spec))).values()
    )


def difference(old, new):
    lines = difflib.unified_diff(old.splitlines(), new.splitlines(), n=0, lineterm="")
    return [
        line for line in lines if line[0] in "+-" and line[:3] not in ("+++", "---")
    ]


@pytest.mark.parametrize(
    ("make", "rules", "values"),
    [
        pytest.param(
            *case[1:], id=case[0], marks=[pytest.mark.slow] * (number % 15 > 0)
        )
        for number, case in enumerate(cases())
    ],
)
def test_each_key_changes_the_output_and_a_value_changes_one_line(
    make, rules, values, request
):
    first = files(make(values[0]))
    if re.search(r"(cyclic|OneCycle)\.by_epoch", request.node.callspec.id):
        with pytest.raises(SpecError, match="counts iterations"):
            files(make(True))
        return
    if values[0] == values[1]:
        assert first != files(make(None))
        return
    lines = difference(first, files(make(values[1])))
    assert lines
    is_value = rules.get("x-value") or isinstance(values[0], dict)
    if (
        is_value
        and request.node.callspec.id not in MORE_THAN_ONE_LINE
        and "fused" not in request.node.callspec.id
    ):
        assert [line[0] for line in lines] == ["-", "+"], lines


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("make", "rules", "values"),
    [
        pytest.param(
            *case[1:], id=case[0], marks=[pytest.mark.slow] * (number % 15 > 0)
        )
        for number, case in enumerate(cases())
        if case[0] not in LEAVE_A_PLAIN_SCRIPT_ALONE
        and not re.search(r"(cyclic|OneCycle)\.by_epoch", case[0])
    ],
)
def test_a_plain_script_follows_each_key_or_refuses_it(make, rules, values, request):
    second = None if values[0] == values[1] else values[1]
    try:
        texts = [files(make(v) | {"script": "plain"}) for v in (values[0], second)]
    except SpecError as error:
        assert "a plain script cannot have" in str(error)
        assert "`script: full`" in str(error)
        return
    lines = difference(*texts)
    assert lines
    key = request.node.callspec.id
    has_shape = key in MORE_THAN_ONE_LINE + SHAPE_A_PLAIN_SCRIPT or "fused" in key
    if rules.get("x-value") and second is not None and not has_shape:
        assert [line[0] for line in lines] == ["-", "+"], lines


def sections(spec):
    """The experiment's own lines, and each definition of the support code by its name."""
    text = files(spec)
    own, support = text[text.index("BATCH_SIZE") :].split("# Support code")
    nodes = ast.parse(support.partition("\n")[2]).body
    return own, {n.name: ast.unparse(n) for n in nodes if hasattr(n, "name")}


@pytest.mark.parametrize(
    ("before", "after", "belongs", "most"),
    [
        (
            {},
            {"fp16": True},
            r"scaler|fp16|autocast|entropy|backward|step|log_losses",
            20,
        ),
        (
            {},
            {"accumulate": 4},
            r"(?i)accumulate|shares|update|gradients|window|entropy|backward|optimizer\.",
            20,
        ),
        ({}, {"grad_clip": 5}, r"(?i)grad_", 6),
        ({}, {"hooks": ["ema"]}, r"(?i)ema(\b|_)|evaluat|state_dict|return model", 20),
    ],
)
def test_switching_a_feature_on_adds_its_own_lines_and_whole_definitions(
    before, after, belongs, most
):
    old, old_support = sections(changed(EVALUATED, before))
    new, new_support = sections(changed(EVALUATED, after))
    lines = [line for line in difference(old, new) if re.search(r"\w", line)]
    assert [line for line in lines if not re.search(belongs, line)] == []
    assert 0 < len(lines) <= most, lines
    shared = old_support.keys() & new_support.keys()
    assert len(shared) > 80
    assert [name for name in shared if old_support[name] != new_support[name]] == []
