"""How a script calls the model for its predictions."""

from dataclasses import dataclass

from specgen.basis.code import Code
from specgen.basis.switches import Switches
from specgen.features.hub_detectors import with_normalization
from specgen.features.step import inputs_and_targets, model_output


@dataclass(frozen=True)
class Predictor:
    """The script's own `predict`, or the `own` function that it wraps in an ensemble."""

    own: str
    tries_mmcv: bool = False
    inputs_and_targets: str = ""
    output: str = ""


def own_predict(has: Switches, code: Code) -> str:
    node = has.spec["eval.predict"]
    if has.detects_by_adapter:
        return with_normalization("detect", has)
    if has.perplexity_from_loss:
        return "token_logits"
    if node.is_call or not node:
        return code.function("eval.predict", "predict") if node else ""
    if has.scores_boxes:
        return f"partial(detect_{node.value}, dataset, indices, {has.scores_masks})"
    return f"predict_{node.value}"


def plan_predictor(has: Switches, code: Code, own: str) -> Predictor | None:
    ensemble = has.spec["eval.ensemble"].value
    if own or not (has.predicts or has.exports):
        return Predictor(own) if own and ensemble else None
    output = model_output(has, code)
    if ensemble:
        selects = has.spec["select.output"].exists
        restore = (
            f"lambda view: {model_output(has, code, 'view')}" if selects else "model"
        )
        output = f"self_ensemble({restore}, inputs)"
    return Predictor(
        own="",
        tries_mmcv=has.scores_whole_set and not has.spec["select.inputs"],
        inputs_and_targets=inputs_and_targets(has, code, not has.proven_outputs),
        output=output,
    )
