"""The check in `make lint` that finds statements which do two things."""

import runpy

import pytest

from lab import ROOT

findings_in = runpy.run_path(ROOT / "lint/packed_code.py")["findings_in"]


@pytest.mark.parametrize(
    "source",
    [
        "a, b = f(), g()",
        "a = 1 if x else 2 if y else 3",
        "a = b if c else a",
        "for a in b if c else (): pass",
        "a = [b] * (c > 1)",
        "a = f(b := 1)",
        "a = b[1:][::2]",
        "a = len(range(0, n, k))",
        "vars(self).update(a=1)",
        "try: f()\nexcept SystemExit: pass",
    ],
)
def test_a_packed_statement_is_found(source):
    assert findings_in(source)


@pytest.mark.parametrize(
    "source",
    ["a, b = f()", "a = 1 if x else 2", "a = [0] * count", "if a := f(): pass"],
)
def test_a_plain_statement_passes(source):
    assert findings_in(source) == []
