"""Try `swap_attention` on a small member of each model family that has attention, and count those reached.

    python scripts/survey.py [PATTERN...]      as in "timm/swin*"; by default every family

A family is `reached` if, swapped to `masked_safe`, it gives the stock model's logits and gradients, and no
softmax runs outside the backend. The exit status is 1 if any is `wrong`, `crashed` or `untested`.
"""

import argparse
import copy
import fnmatch
import sys
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

sys.path.append(str(Path(__file__).resolve().parents[1]))  # it runs from a checkout that is not installed

from families import Build, families

from vitmask import swap_attention
from vitmask.attention import attention_sites, masked_safe
from vitmask.errors import AttentionError

_LOGITS_TOLERANCE, _GRADIENTS_TOLERANCE = 1e-4, 1e-3


def survey(build: Build) -> tuple[str, str]:
    """One family's outcome, and the evidence for it."""
    torch.manual_seed(0)
    model, inputs = build()
    perturb(model.eval(), inputs)
    stock = logits_and_gradients(copy.deepcopy(model), inputs)  # some models cache a bias, graph and all
    try:
        ours = logits_and_gradients(swap_attention(model, masked_safe), inputs)
        left_out = modules_that_take_a_softmax(model, inputs)
        with torch.no_grad():
            control = gap(logits_of(swap_attention(model, at_half_scale), inputs), stock[0])
    except AttentionError as refusal:
        return "refused", str(refusal).partition(". ")[0]
    except Exception as error:
        return "crashed", repr(error)
    logits, gradients = map(gap, ours, stock)
    evidence = (
        f"{len(attention_sites(model)):2} sites, logits {logits:.0e}, gradients {gradients:.0e}, "
        f"logits at half the scale {control:.0e}"
    )
    if not (logits <= _LOGITS_TOLERANCE and gradients <= _GRADIENTS_TOLERANCE):
        return "wrong", evidence
    if not control > 10 * logits:  # a wrong backend would have passed too
        return "untested", evidence
    return (
        ("partly", f"{evidence}; a softmax is left in {left_out[0]}") if left_out else ("reached", evidence)
    )


@torch.no_grad()
def perturb(model: nn.Module, inputs: Any) -> None:
    """Make attention matter: at initialisation, scores are near zero, and so are many gains and heads."""
    for parameter in model.parameters():
        if parameter.numel() and parameter.min() == parameter.max():
            parameter.add_(0.2 * torch.randn_like(parameter))
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.weight.normal_(0, layer.weight[0].numel() ** -0.5)
    # Untrained statistics normalise nothing, so activations would vanish, or grow until softmax saturates.
    probe = copy.deepcopy(model)
    for layer in probe.modules():
        if getattr(layer, "running_var", None) is not None:
            layer.register_forward_pre_hook(fit_variance)
    logits_of(probe, inputs)
    model.load_state_dict(probe.state_dict())


def fit_variance(norm: Any, inputs: tuple[Tensor]) -> None:
    norm.running_var.fill_(inputs[0].square().mean())


def logits_of(model: nn.Module, inputs: Any) -> Tensor:
    torch.manual_seed(0)  # some models sample their tokens
    output = model(inputs)
    return output if isinstance(output, Tensor) else output[0]


def logits_and_gradients(model: nn.Module, inputs: Any) -> tuple[Tensor, Tensor]:
    logits, weights = logits_of(model, inputs), [each for each in model.parameters() if each.requires_grad]
    upstream = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))
    gradients = torch.autograd.grad(logits, weights, upstream, materialize_grads=True)
    return logits.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def gap(ours: Tensor, stock: Tensor) -> float:
    return ((ours - stock).norm() / stock.norm()).item()


def at_half_scale(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, scale: float | None = None
) -> Tensor:
    return masked_safe(query / 2, key, value, attn_mask, scale=scale)


@torch.no_grad()
def modules_that_take_a_softmax(model: nn.Module, inputs: Any) -> list[str]:
    """Where torch really computes a softmax or a fused attention. `masked_safe` is an operator of its own."""
    found, running = [], []
    for name, module in model.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: running.append(name))
        module.register_forward_hook(lambda *_: running.__delitem__(-1))

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func.namespace == "aten" and any(word in func.name() for word in ("softmax", "attention")):
                found.append(running[-1])
            return func(*args, **(kwargs or {}))

    with Watcher():
        logits_of(model, inputs)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="PATTERN")
    patterns = parser.parse_args().patterns
    warnings.simplefilter("ignore")  # the libraries' own
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for name, build in families():
        if any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
            outcome, evidence = survey(build)
            counts[name.partition("/")[0]][outcome] += 1
            print(f"{name:48} {outcome:8} {evidence}", flush=True)
    if not counts:
        parser.error("no family has such a name. Names start with the library, as in 'timm/swin*'.")
    total = sum(counts.values(), Counter())
    for library, count in (counts | {"all": total}).items():
        others = "".join(f", {number} {outcome}" for outcome, number in count.items() if outcome != "reached")
        print(f"{library}: {count['reached']} of {count.total()} reached{others}")
    sys.exit(bool(total.keys() & {"wrong", "crashed", "untested"}))


if __name__ == "__main__":
    main()
