"""The loss of `forward: supervised`: the spec's own, or the one that the task implies."""

from specgen.basis.code import Builder, Code
from specgen.basis.literals import call, only_if
from specgen.basis.rule import Problems, conflict, rule
from specgen.basis.switches import Switches
from specgen.basis.traits import Traits
from specgen.language.nodes import Node


def void_label(has: Switches, code: Code) -> str:
    """That of the pixels which do not count. Empty where there are no masks."""
    if "miou" in has.kinds:
        return code.value("eval.ignore_index")
    return only_if(has.datasets_of("masks"), "255")


def implied_loss(has: Switches, code: Code) -> str:
    if has.implied_loss == "classes":
        return call("ClassLoss", void_label(has, code))
    names = {
        "numbers": "nn.MSELoss",
        "tags": "nn.BCEWithLogitsLoss",
        "tokens": "TokenLoss",
    }
    return call(names[has.implied_loss])


def plan_loss(has: Switches, code: Code) -> None:
    node = has.spec["loss"]
    made = code.call(node) if node else implied_loss(has, code)
    builder = Builder("build_loss", "loss", made, "Any", cached=True, moved="criterion")
    code.builder(builder, node)


def fits_targets(has: Switches) -> bool:
    """A loss of the user's own gets its targets as the dataset gives them."""
    if not has.spec["loss"]:
        return has.implied_loss in ("numbers", "tags")
    is_per_output = {"binary", "multilabel", "regression"} & set(has.kinds)
    is_for_classes = "CrossEntropy" in str(has.spec["loss"].callee.value)
    may_differ = is_per_output or has.named_datasets or "miou" in has.kinds
    return bool(may_differ) and has.torchs_loss and not is_for_classes


def loss_call(has: Switches, code: Code, output: str) -> str:
    if not has.own_loss:
        return f"cross_entropy({output}, targets)"
    if fits_targets(has):
        return call(
            "fitted_loss", "criterion", output, "targets", void_label(has, code)
        )
    return f"criterion({output}, targets)"


def named_losses(has: Switches, code: Code, output: str) -> str:
    """A mapping with the `loss`, and with any terms that it is made of."""
    loss = loss_call(has, code, output)
    return f"loss_terms({loss})" if has.may_name_terms else f'{{"loss": {loss}}}'


@rule
def scores_get_logits(spec: Node, traits: Traits) -> Problems:
    name = str(spec["loss"].callee.value).rpartition(".")[2]
    takes_shares = traits.torchs_loss and name in ("BCELoss", "binary_cross_entropy")
    kinds = sorted({"binary", "multilabel", "miou"} & set(traits.kinds))
    if takes_shares and kinds and not spec["eval.predict"]:
        message = f"`{kinds[0]}` scores logits, but `{name}` takes probabilities"
        hint = (
            "leave the sigmoid out of the model, and use `torch.nn.BCEWithLogitsLoss`"
        )
        yield conflict(message, spec["loss"], spec["eval.type"], hint)
