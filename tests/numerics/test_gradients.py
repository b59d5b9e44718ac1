"""`gradient_report` sorts parameters by the state of their gradient."""

import torch
from torch import nn

from vitmask import gradient_report


def test_missing_zero_and_non_finite_are_told_apart():
    model = nn.ParameterDict(
        {name: torch.zeros(2) for name in ("unused", "idle", "broken", "fine", "frozen")}
    )
    model["frozen"].requires_grad_(False)
    (0 * model["idle"] + model["broken"].sqrt() + model["fine"]).sum().backward()
    report = gradient_report(model)
    assert (report.missing, report.zero, report.non_finite, report.healthy) == (
        ["unused"],
        ["idle"],
        ["broken"],
        ["fine"],
    )
    assert not report.ok
    assert all(name in str(report) for name in ("unused", "idle", "broken", "1 of 4"))
