"""Over every pair of options, a plain script trains as the full one does."""

import shutil
import signal

import pytest

from lab import assert_same, assert_same_result, scores_by_step
from options import all_pairs, combine, ranks_for

ROWS = all_pairs("plain")
QUICK = (3, 10, 17, 26)


def middle_of(result):
    """A forward pass in the second half of the run, as `TRIP` counts them."""
    return max(2 * result.checkpoint()["meta"]["iter"] // 3, 2)


@pytest.mark.parametrize(
    "number",
    [
        pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow)
        for n in range(len(ROWS))
    ],
)
def test_weights_and_scores_are_the_full_forms_also_after_a_kill(lab, number):
    row = ROWS[number]
    ranks = ranks_for(row, 1 + number % 3)
    full = lab.script(combine(row), script="full")
    plain = lab.script(combine(row), script="plain")
    expected = full.run(ranks=ranks, work="full")

    trip = {"TRIP": f"step {middle_of(expected)} SIGKILL {ranks - 1}"}
    killed = plain.start(ranks=ranks, env=trip).wait()
    assert -signal.SIGKILL in killed.codes, killed.output
    shutil.copytree(killed.folder, lab.folder / "killed")
    resumed = plain.run(ranks=ranks)
    assert resumed.status == "finished"
    assert_same_result(expected, resumed)

    has_saved = (lab.folder / "killed/latest.pth").exists()
    if has_saved:
        flags = ["--resume-from", "killed/latest.pth"]
        handed_over = full.run(*flags, ranks=ranks, work="handed_over")
        assert_same(dict(handed_over.weights), dict(expected.weights))
        assert scores_by_step(handed_over).items() <= scores_by_step(expected).items()
