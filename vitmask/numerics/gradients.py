"""Which parameters got no gradient, a zero one, or a non-finite one."""

import textwrap
from dataclasses import dataclass

from torch import nn

_TITLES = {"missing": "No gradient (missing)", "zero": "Zero gradient", "non_finite": "Non-finite gradient"}
EXPLANATIONS = {
    "missing": "They are not on the path to the loss: unused, detached, or backward() has not run.",
    "zero": (
        "They are on the path, but the loss does not depend on them at this point. That is correct when they "
        "weigh zeros or equal things, or sit below a zero-initialised layer on its first step."
    ),
    "non_finite": "A NaN or an infinity flowed back into them; check_attention tests for the usual causes.",
}


@dataclass(frozen=True)
class GradientReport:
    """Parameter names by the state of their gradient. Frozen parameters are left out."""

    missing: list[str]
    zero: list[str]
    non_finite: list[str]
    healthy: list[str]

    @property
    def ok(self) -> bool:
        return not (self.missing or self.zero or self.non_finite)

    def __str__(self) -> str:
        total = sum(map(len, (self.missing, self.zero, self.non_finite, self.healthy)))
        lines = [f"{len(self.healthy)} of {total} trainable parameters have a usable gradient."]
        for kind, title in _TITLES.items():
            if names := getattr(self, kind):
                lines.append(textwrap.fill(f"{title}: {', '.join(names)}", 100, subsequent_indent="  "))
                lines.append(textwrap.indent(textwrap.fill(EXPLANATIONS[kind], 98), "  "))
        return "\n".join(lines)


def gradient_report(model: nn.Module) -> GradientReport:
    """The parameters of a model, sorted by the state of their gradient.

    Args:
        model: Any module, after `backward()` and before its gradients are cleared.
    """
    report = GradientReport([], [], [], [])
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        if parameter.grad is None:
            report.missing.append(name)
            continue
        values = parameter.grad.coalesce().values() if parameter.grad.is_sparse else parameter.grad
        if not values.isfinite().all():
            report.non_finite.append(name)
        else:
            (report.healthy if values.any() else report.zero).append(name)
    return report
