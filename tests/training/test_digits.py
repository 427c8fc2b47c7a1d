"""The committed scripts on scikit-learn's digits."""

import pytest
import torch

from lab import ROOT, Script


def test_the_demo_reaches_98_percent_under_torchrun(lab):
    result = Script(ROOT / "generated/digits/train.py", lab).torchrun()
    assert result.metrics["top1"] >= 0.98 and result.status == "finished"


@pytest.mark.slow
def test_the_gan_learns_what_digits_look_like(lab, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from examples.digits import Digits
    from examples.gan import DigitGan

    path = ROOT / "spec/examples/gan.yaml"
    result = lab.script({"extends": str(path), "epochs": 50}).run()
    real, model = Digits(train=False).images, DigitGan()

    def distance_to_real():
        torch.manual_seed(0)
        return torch.cdist(real.flatten(1), model(real).flatten(1)).min(1).values.mean()

    untrained = distance_to_real()
    model.load_state_dict(result.weights)
    assert distance_to_real() < 0.65 * untrained
    assert len(list(result.folder.glob("visuals/*.png"))) == 2
