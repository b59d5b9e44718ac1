import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vitmask import masked_softmax


@given(st.integers(-3, 2), st.lists(st.booleans(), min_size=3, max_size=3), st.integers(0, 999))
def test_it_is_the_softmax_of_the_allowed_entries(dim, broadcast, seed):
    torch.manual_seed(seed)
    scores = torch.randn(2, 3, 4, dtype=torch.float64) * 50
    mask = (
        torch.rand([1 if shared else size for shared, size in zip(broadcast, scores.shape, strict=True)])
        < 0.5
    )
    result = masked_softmax(scores.masked_fill(~mask, torch.nan), mask, dim)
    rows = (tensor.movedim(dim, -1).flatten(0, 1) for tensor in (result, scores, mask.expand_as(scores)))
    for weights, row, allowed in zip(*rows, strict=True):
        torch.testing.assert_close(weights[allowed], row[allowed].softmax(0))
        assert not weights[~allowed].any()


@pytest.mark.parametrize("dim", [0, 1])
def test_first_and_second_derivatives_with_an_empty_row(dim):
    scores, bias = (torch.randn(3, 4, dtype=torch.float64, requires_grad=True) for _ in range(2))
    blocked = torch.tensor([[0, 1, 0, 1], [1, 1, 1, 1], [0, 0, 0, 1]], dtype=torch.bool)

    def function(scores, bias):
        return masked_softmax(scores, bias.masked_fill(blocked, -torch.inf), dim)

    assert torch.autograd.gradcheck(function, (scores, bias))
    assert torch.autograd.gradgradcheck(function, (scores, bias))


def test_half_precision_keeps_its_dtype_and_the_lowest_value_blocks():
    scores = torch.tensor([[6e4, 6e4, 1], [1, 2, 3]], dtype=torch.float16)
    mask = torch.tensor([[0, 0, 0], [1, 1, 1]], dtype=torch.float16) * torch.finfo(torch.float16).min
    assert torch.equal(
        masked_softmax(scores, mask), torch.tensor([[0.5, 0.5, 0], [0, 0, 0]], dtype=torch.float16)
    )
