"""`masked_safe` in plain PyTorch operations, for any device.

A tile holds whole rows of scores, so its softmax is the ordinary one and the backward pass just repeats
it. Dead queries and keys are zeroed on the way in and on the way out, so what they hold cannot matter.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from vitmask.attention._compat import cpu_has_bf16, softmax_backward
from vitmask.attention.backends.masked_safe.layout import empty_result
from vitmask.attention.backends.masked_safe.tiles import HeadGroup, head_groups, tile_bias

_MIN_SCORES_FOR_BF16 = 128 * 128  # below this, starting a bf16 product costs more than it saves


class PortableKernel:
    """One pass over 4-D inputs. G is the number of heads in a group, and R the rows of a tile."""

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        seed: Tensor | None,
        dropout_p: float,
        is_causal: bool,
        scale: float,
    ) -> None:
        self.query, self.key, self.value, self.mask = query, key, value, mask
        self.dropout_p, self.is_causal, self.scale = dropout_p, is_causal, scale
        self.generator = None if seed is None else torch.Generator(query.device).manual_seed(int(seed))
        # Scores and softmax need float32. The other products may use bf16, but fp16 would overflow.
        self.score_dtype = torch.promote_types(query.dtype, torch.float32)
        bf16_pays = query.shape[2] * key.shape[2] >= _MIN_SCORES_FOR_BF16 and (
            not query.is_cpu or cpu_has_bf16()
        )
        self.product_dtype = query.dtype if query.dtype == torch.bfloat16 and bf16_pays else self.score_dtype

    def forward(self) -> Tensor:
        output = self._result(self.query, width=self.value.shape[-1])
        for group in self._groups():
            query, key = self._score_inputs(group)
            value = _gather(group.of_keys(self.value), group.dead_keys, self.product_dtype)
            target = group.of_queries(output)
            for rows, keys, weights in self._weights(group, query, key):
                if self.generator is not None:
                    weights *= self._dropout_factors(weights)
                if self.product_dtype == self.score_dtype:
                    _store_product(target[:, :, rows], weights, value[:, :keys])
                    continue
                # Tied weights of 1/n would all round to bf16 the same way, but powers of two are exact.
                excess = (2 * torch.frexp(weights.amax(-1, keepdim=True)).mantissa).clamp(min=1)
                product = torch.bmm(weights.div_(excess).to(self.product_dtype), value[:, :keys])
                target[:, :, rows] = (product * excess).unflatten(0, target.shape[:2])
            _zero(target, group.dead_queries)
        return output

    def backward(self, grad_output: Tensor, mask_needs_grad: bool) -> list[Tensor]:
        grad_query, grad_key, grad_value = map(self._result, (self.query, self.key, self.value))
        mask_shape = self.mask.shape if self.mask is not None and mask_needs_grad else (0,)
        grad_mask = self.query.new_zeros(mask_shape, dtype=self.score_dtype)
        dtype = self.product_dtype
        for group in self._groups():
            query, key = score_inputs = self._score_inputs(group)
            query_scale = 1.0  # the query for the scores is scaled already
            if dtype != self.score_dtype:
                query = _gather(group.of_queries(self.query), group.dead_queries, dtype)
                key = _gather(group.of_keys(self.key), group.dead_keys, dtype)
                query_scale = self.scale
            value = _gather(group.of_keys(self.value), group.dead_keys, dtype)
            upstream = _gather(group.of_queries(grad_output), group.dead_queries, dtype)
            to_query = group.of_queries(grad_query)
            to_key, to_value = (
                _SumOverTiles(group, grad, self.score_dtype) for grad in (grad_key, grad_value)
            )

            for rows, keys, weights in self._weights(group, *score_inputs):
                grad_weights = torch.bmm(upstream[:, rows], value[:, :keys].mT).to(self.score_dtype)
                kept = weights
                if self.generator is not None:
                    factors = self._dropout_factors(weights)
                    kept, grad_weights = weights * factors, grad_weights * factors
                to_value.add(kept.to(dtype).mT, upstream[:, rows])
                # weights * (grad_weights - sum(weights * grad_weights)), in one pass
                grad_scores = softmax_backward(grad_weights, weights)
                if mask_needs_grad:
                    to_mask = group.of_mask(grad_mask, rows, keys)
                    to_mask += grad_scores.unflatten(0, to_query.shape[:2]).sum_to_size(to_mask.shape)
                grad_scores = grad_scores.to(dtype)
                _store_product(to_query[:, :, rows], grad_scores, key[:, :keys], self.scale)
                to_key.add(grad_scores.mT, query[:, rows], query_scale)

            _zero(to_query, group.dead_queries)
            to_key.finish()
            to_value.finish()
        return [grad_query, grad_key, grad_value, grad_mask]

    def _groups(self) -> Iterator[HeadGroup]:
        # With dropout, both passes must cut the same tiles even if the thread count changes between them.
        threads = torch.get_num_threads() if self.query.is_cpu and self.generator is None else 2
        return head_groups(self.query, self.key, self.mask, self.is_causal, threads)

    def _result(self, like: Tensor, width: int | None = None) -> Tensor:
        skips_nothing = self.mask is None and not self.is_causal and self.query.numel() and self.key.numel()
        return empty_result(like, width) if skips_nothing else empty_result(like, width).zero_()

    def _score_inputs(self, group: HeadGroup) -> tuple[Tensor, Tensor]:
        # Scaling first keeps the product finite whenever the scores are.
        query = _gather(group.of_queries(self.query), group.dead_queries, self.score_dtype) * self.scale
        return query, _gather(group.of_keys(self.key), group.dead_keys, self.score_dtype)

    def _weights(self, group: HeadGroup, query: Tensor, key: Tensor) -> Iterator[tuple[slice, int, Tensor]]:
        """For each tile: its rows, how many keys they can see, and their softmax (G, R, keys)."""
        heads = group.of_queries(self.query).shape[:2]
        for rows in group.row_tiles():
            keys = min(group.keys, rows.stop) if self.is_causal else group.keys
            scores = torch.bmm(query[:, rows], key[:, :keys].mT)
            bias = tile_bias(group, rows, keys, self.mask, self.is_causal, like=scores)
            if bias is not None:
                scores.unflatten(0, heads).add_(bias)
            yield rows, keys, torch.softmax(scores, dim=-1, out=scores)

    def _dropout_factors(self, weights: Tensor) -> Tensor:
        keep = 1 - self.dropout_p
        return torch.empty_like(weights).bernoulli_(keep, generator=self.generator).div_(keep or 1)


class _SumOverTiles:
    """A key or value gradient, to which every row tile of a group contributes."""

    def __init__(self, group: HeadGroup, gradient: Tensor, dtype: torch.dtype) -> None:
        self.target, self.dead = group.of_keys(gradient), group.dead_keys
        self.total: Tensor | None = None
        if group.queries > group.rows_per_tile:
            self.total = self.target.new_zeros(self.target.shape, dtype=dtype).flatten(0, 1)

    def add(self, left: Tensor, right: Tensor, factor: float = 1.0) -> None:
        if self.total is None:
            _store_product(self.target, left, right, factor)
        elif left.dtype == self.total.dtype:
            self.total[:, : left.shape[1]].baddbmm_(left, right, alpha=factor)
        else:
            self.total[:, : left.shape[1]].add_(torch.bmm(left, right), alpha=factor)

    def finish(self) -> None:
        if self.total is not None:
            self.target.copy_(self.total.view(self.target.shape))
        _zero(self.target, self.dead)


def _gather(tensor: Tensor, dead: Tensor | None, dtype: torch.dtype) -> Tensor:
    """(B, H, N, E) -> (G, N, E), with zeros in place of dead rows."""
    tensor = tensor.to(dtype, memory_format=torch.contiguous_format)
    return (tensor if dead is None else torch.where(dead, 0.0, tensor)).flatten(0, 1)


def _store_product(target: Tensor, left: Tensor, right: Tensor, factor: float = 1.0) -> None:
    """target (B, H, N, E) = factor * left @ right, without a copy where the layout allows."""
    in_place = target.dtype == left.dtype and target.is_contiguous()
    product = target if in_place else left.new_empty(target.shape)
    product.flatten(0, 1).baddbmm_(left, right, beta=0, alpha=factor)
    if not in_place:
        target.copy_(product)


def _zero(tensor: Tensor, dead: Tensor | None) -> None:
    if dead is not None:
        tensor.masked_fill_(dead, 0.0)
