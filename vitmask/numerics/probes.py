"""Probes: measurements of a backend against float64 on the queries, keys and values that a model produces."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Call
from vitmask.attention.inspection import kernel_name
from vitmask.errors import WrongKernelError
from vitmask.numerics.attention_weights import attention_weights, mean_entropy, wrong_softmax_axis
from vitmask.numerics.capture import Captured, Loss, capture_calls
from vitmask.numerics.checks.cases import Cases
from vitmask.numerics.checks.formula import dropout as check_dropout
from vitmask.numerics.checks.report import Grade
from vitmask.numerics.differentiate import Results, random_upstream, run_seeded, subject_of
from vitmask.numerics.finite_differences import wrong_gradient
from vitmask.numerics.lost_gradient import LOST, better_backend, largest_gradient_error
from vitmask.numerics.oracle import Oracle, visible, worst
from vitmask.numerics.precision import HALF, reseed, unnoticed, without_tf32
from vitmask.numerics.rounding import is_rounding
from vitmask.numerics.subject import Subject, judging_device, on
from vitmask.numerics.variant_oracle import VariantOracle, oracle_for, widest_copy

Measurement = dict[str, float | str | bool | None]

TOKENS = 128  # per site: enough for a steady error, and few enough to cost little in float64
_DROPS_NOTHING = 1e-30  # a rate that chooses the kernel with dropout, and leaves its result exact


def probe(
    model: nn.Module,
    forward: Callable[[], Any],
    dtype: torch.dtype,
    *,
    loss: Loss | None = None,
    compiler: str | None = None,
) -> dict[str, Measurement]:
    """One measurement per attention site. It is a pass of its own, which training cannot feel.

    Args:
        model: A swapped model, or one that calls torch's SDPA.
        forward: Runs the model on a few images.
        dtype: What autocast computes in, or float32 without it.
        loss: The loss of what `forward` returns. Without it, the upstream gradient is random.
        compiler: The `torch.compile` backend that the model trains through.
    """
    with unnoticed(next(model.parameters()).device):
        return {
            site: _Site(_first_images(captured)).measure(compiler)
            for site, captured in capture_calls(model, forward, dtype, loss).items()
            if all(
                tensor.isfinite().all() for tensor in captured.call[:3]
            )  # else an earlier layer is to blame
        }


class _Site:
    """One site's backend and call, made ready to be measured."""

    def __init__(self, captured: Captured) -> None:
        self.device = captured.call.query.device
        self.backend = Subject.of(captured.backend, self.device, autocast=captured.autocast)
        self.dropout_p = captured.call.dropout_p
        self.call = _as_leaves(on(judging_device(self.device), captured.call))._replace(dropout_p=0.0)
        # What a fully masked row returns is a convention, not an error. A NaN there still counts.
        self.live = visible(self.call).any(-1, keepdim=True)
        self.noise = random_upstream(self.call) * self.live
        self.real = _normalised(captured.upstream, self.noise, self.live)
        self.trained, self.rate = _as_in_training(self.backend, self.call, self.dropout_p)

    def measure(self, compiler: str | None) -> Measurement:
        # The arithmetic: all as it is in training.
        subject, upstream = self.trained.compiled_by(compiler), self.noise if self.real is None else self.real
        results = self._run(subject, self.call, upstream)
        oracle = oracle_for(self.backend, self.call, upstream)
        found = self._judge(subject, oracle, results)
        with without_tf32():
            formula = found if self._proves_formula(found, upstream) else self._formula()
            softmax = oracle if isinstance(oracle, Oracle) else oracle.softmax
            weights = self._weights(softmax, formula or found, runs_in_float32=bool(formula))
            return {
                **self._description(),
                "max_score": softmax.scores.abs().max().item(),
                "entropy": None if weights is None else mean_entropy(weights, self.live).mean().item(),
                **found,
                **(self._gradient_figures(oracle, results) if found["finite"] else {}),
                **{f"float32_{name}": value for name, value in formula.items()},
                **(self._faults(weights, rounds=bool(formula.get("is_rounding"))) if found["finite"] else {}),
            }

    def _proves_formula(self, found: Measurement, upstream: Tensor) -> bool:
        """Whether training's own arithmetic met float32's budget, with a gradient at every token."""
        is_sound = self.call.value.dtype == torch.float32 and float(found["budget_used"] or 0) <= 1
        return is_sound and bool((upstream.any(-1, keepdim=True) | ~self.live).all())

    def _formula(self) -> Measurement:
        """In true float32, with a gradient that reaches every token."""
        try:
            subject, wide = _in_float32(self.trained), self.call.to(torch.float32)
            results = self._run(subject, wide, self.noise)
            return self._judge(subject, oracle_for(self.backend, wide, self.noise), results)
        except WrongKernelError:
            raise
        except Exception:
            return {}  # a kernel for half precision only; the verdict says so

    def _run(self, subject: Adapter, call: Call, upstream: Tensor) -> Results:
        results = run_seeded(subject, call._replace(dropout_p=self.rate), upstream)
        return results | {"output": results["output"] * self.live}

    def _judge(self, subject: Adapter, oracle: Oracle | VariantOracle, results: Results) -> Measurement:
        call, backend = oracle.call, self.backend
        output, *gradients = deviations = oracle.judge(results, call.value.dtype)
        used = worst(deviations).budget_used
        found: Measurement = {
            "output_error": output.error,
            "gradient_error": max(gradient.error for gradient in gradients),
            "budget_used": used,
            "worst": worst(deviations).subject,
            "output_is_off": output.budget_used > 1,
            "finite": math.isfinite(used),
        }
        if 1 < used < math.inf and (not backend.variant or backend.reference is not None):
            run = partial(self._run, subject)
            if oracle.upstream is not self.noise:  # a real one may reach a single token: too few to judge by
                oracle, results = oracle_for(backend, call, self.noise), run(call, self.noise)
                deviations = oracle.judge(results, call.value.dtype)
            found["is_rounding"] = is_rounding(backend, run, oracle, results, deviations)
        return found

    def _weights(self, softmax: Oracle, found: Measurement, *, runs_in_float32: bool) -> Tensor | None:
        if not self.backend.variant and float(found["budget_used"] or 0) <= 1:
            return softmax.weights
        if runs_in_float32:
            return attention_weights(_in_float32(self.backend), self.call.to(torch.float32))
        return attention_weights(self.backend, self.call)

    def _description(self) -> Measurement:
        backend, call = self.backend, on(self.device, self.call._replace(dropout_p=self.rate))
        with torch.enable_grad():
            call = call._replace(query=call.query.detach().requires_grad_()).cloned()
            kernel = kernel_name(self.trained, call, self.trained(call))
        yardstick = {"judged_against": "itself" if backend.reference is None else "reference"}
        return {
            "kernel": kernel,
            "dtype": str(call.value.dtype).removeprefix("torch."),
            "tokens": call.key.shape[-2],
            "dropout_p": self.dropout_p,
            "upstream": "random" if self.real is None else "real",
            **(yardstick if backend.variant else {}),
        }

    def _gradient_figures(self, oracle: Oracle | VariantOracle, results: Results) -> Measurement:
        part, error, bias = largest_gradient_error(results, oracle.truth)
        if error < LOST or self.call.value.dtype not in HALF:
            return {"gradient_bias": bias}
        name, its_error = better_backend(oracle, self.device) or (None, None)
        lost: Measurement = {"lost": subject_of(part), "lost_error": error}
        return {"gradient_bias": bias, **lost, "better": name, "better_error": its_error}

    def _faults(self, weights: Tensor | None, *, rounds: bool) -> Measurement:
        """What a comparison with the oracle cannot show."""
        if self.backend.variant:
            axis = wrong_softmax_axis(weights) if self.backend.reference is None else None
            return {"fault": wrong_gradient(*widest_copy(self.backend, self.call), self.noise) or axis}
        if self.dropout_p:
            with torch.no_grad(), suppress(Exception):  # it may fit no other shape than the model's
                reseed(self.device)
                cases = Cases(self.call.query.device, self.call.value.dtype)
                grade, detail = check_dropout(self.trained, cases, rounds=rounds)
                return {"fault": detail if grade == Grade.FAIL else None}
        return {}


def _first_images(captured: Captured) -> Captured:
    backend, call, autocast, upstream = captured
    images = -(-TOKENS // call.key.shape[-2])
    if call.query.ndim != 4 or len(call.query) <= images or backend.takes_context or backend.reference:
        return captured
    first = [item[:images] if isinstance(item, Tensor) and item.ndim == 4 else item for item in call]
    return Captured(backend, Call(*first), autocast, None if upstream is None else upstream[:images])  # type: ignore[arg-type]


def _as_leaves(call: Call) -> Call:
    mask = call.attn_mask
    return call if mask is None else call._replace(attn_mask=mask.detach().requires_grad_(mask.requires_grad))


def _normalised(upstream: Tensor | None, like: Tensor, live: Tensor) -> Tensor | None:
    """Scaled exactly to a usual size. None if it says nothing, as below a zero-initialised head."""
    if upstream is None or not 1e-30 < (peak := (upstream.to(like) * live).abs().max().item()) < math.inf:
        return None
    return (upstream.to(like) * live * 2.0 ** (2 - math.frexp(peak)[1])).to(upstream.dtype).to(like)


def _as_in_training(backend: Subject, call: Call, dropout_p: float) -> tuple[Subject, float]:
    """The backend in training mode and a dropout rate that takes its path, unless that makes it random."""
    trained, rate = backend, _DROPS_NOTHING if dropout_p else 0.0
    if backend.module is not None and not backend.variant:
        trained = Subject.of(backend.isolated_copy(), backend.device, autocast=backend.autocast)
        trained.module.train()  # type: ignore[union-attr]
    if rate or trained is not backend:
        with torch.no_grad():
            first, second = (trained(call.cloned()._replace(dropout_p=rate)).nan_to_num() for _ in range(2))
        if not torch.equal(first, second):
            return backend, 0.0
    return trained, rate


def _in_float32(backend: Subject) -> Adapter:
    copy = backend.isolated_copy(torch.float32)
    if copy.module is not None and backend.module is not None:
        copy.module.train(backend.module.training)
    return copy
