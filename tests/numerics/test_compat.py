"""Each private name of torch that vitmask.numerics uses still does what it is used for."""

import pytest
import torch

from vitmask.numerics._compat import (
    CPU_FUSED_ATTENTION,
    all_finite_on_cpu,
    tensors_by_path,
    with_tensors_by_path,
)


def test_tensors_by_path():
    nested = {"a": [None, tensor := torch.ones(2)]}
    assert tensors_by_path(nested, "x") == {"x['a'][1]": tensor}
    assert with_tensors_by_path(nested, "x", {"x['a'][1]": 3}) == {"a": [None, 3]}


def test_cpu_fused_attention():
    tensors = torch.randn(3, 1, 2, 4, 8)
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors)
    assert torch.equal(CPU_FUSED_ATTENTION(*tensors)[0], expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_all_finite_on_cpu(dtype):
    kind = torch.finfo(dtype)
    edges = torch.tensor([-0.0, kind.max, kind.smallest_normal / 4, 0.1], dtype=dtype).repeat(20)
    assert all_finite_on_cpu([checked := edges.clone()])
    assert torch.equal(checked.view(torch.uint8), edges.view(torch.uint8))
    for junk in (torch.nan, -torch.inf):
        assert not all_finite_on_cpu([edges, torch.tensor([1, junk], dtype=dtype)])
