"""Formatting a script block by block gives what black makes of the whole."""

import pytest

from options import combine, draw
from specgen.emit import rendering
from specgen.emit.format import SENTINEL, format_python


@pytest.mark.parametrize("seed", range(5))
def test_blocks_equal_the_whole(lab, monkeypatch, seed):
    spec = combine(draw(seed))
    spec["model"] |= {"note": "text\n@that\ndef looks(like): code\nclass "}
    in_blocks = lab.text(spec)
    monkeypatch.setattr(
        rendering,
        "format_blocks",
        lambda source: format_python(source + SENTINEL).removesuffix(SENTINEL),
    )
    assert lab.text(spec) == in_blocks
