"""`python real_groups.py CASES RESULT`: each parameter's factors under mmcv or mmengine."""

import json
import sys
from pathlib import Path

from torch import nn

OPTIMIZER = {"type": "SGD", "lr": 1.0, "weight_decay": 1.0}


def model_for(rules):
    """Each kind of layer, by itself and below each of the `custom_keys`."""

    def layers():
        convolutions = [nn.Conv2d(1, 4, 1), nn.Conv2d(4, 4, 1, groups=4)]
        return nn.Sequential(
            *convolutions, nn.Linear(2, 2), nn.BatchNorm2d(2), nn.RMSNorm(2)
        )

    model = layers()
    for key in rules.get("custom_keys", {}):
        owner = model
        for name in filter(None, key.split(".")):
            if not hasattr(owner, name):
                owner.add_module(name, layers())
            owner = getattr(owner, name)
            if not isinstance(owner, nn.Module):
                break
    return model


def factors(rules, is_engine):
    model = model_for(rules)
    if is_engine:
        from mmengine.optim import build_optim_wrapper

        config = {
            "type": "OptimWrapper",
            "optimizer": OPTIMIZER,
            "paramwise_cfg": rules,
        }
        optimizer = build_optim_wrapper(model, config).optimizer
    else:
        from mmcv.runner import build_optimizer

        optimizer = build_optimizer(model, OPTIMIZER | {"paramwise_cfg": rules})
    groups = {p: g for g in optimizer.param_groups for p in g["params"]}
    named = model.named_parameters()
    return {name: [groups[p]["lr"], groups[p]["weight_decay"]] for name, p in named}


if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps([factors(*case) for case in cases]))
