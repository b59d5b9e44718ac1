"""One small pass before the real ones, which refuses what would fail and finds out what really runs."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vitmask.attention._compat import map_tensors
from vitmask.attention.adapter import Adapter
from vitmask.attention.call import Call
from vitmask.attention.inspection import kernel_name, parameters_behind
from vitmask.attention.observing import observing
from vitmask.attention.swap import extra_loss
from vitmask.data.batches import Images
from vitmask.data.transforms import with_short_side
from vitmask.errors import AttentionError, ConfigError, VitmaskError
from vitmask.models.build import whole_patches_only
from vitmask.models.structure import Usage
from vitmask.numerics.gradients import gradient_report
from vitmask.numerics.precision import autocast_to
from vitmask.numerics.runner import first_call
from vitmask.recording.flops import count_flops
from vitmask.recording.replay import Replay, unreached_sites
from vitmask.targets import place_of
from vitmask.terminal import some_of
from vitmask.training.setup import Setup

_SIZE_ERRORS = (RuntimeError, AssertionError, ValueError)


@dataclass(frozen=True)
class DryRun:
    """What the pass showed: above all, which attention kernels really run."""

    kernels: dict[str, str]  # for each site that was reached
    sites: list[str]  # those of them that have the backend; the others have sdpa
    is_stock: bool  # nothing is swapped, and the sites are all that probes can measure
    unreached: list[str]  # attention that is left as it is, and that probes do not measure
    tokens: int
    flops: int | None  # of one image's forward pass
    unused: list[str]  # parameters that got no gradient
    strays: int  # parameters that got one, and that the model does not hold
    buffers_change: bool  # as BatchNorm's do

    @property
    def kernel(self) -> str:
        return " and ".join(dict.fromkeys(self.kernels[site] for site in self.sites))

    @property
    def has_second_derivative(self) -> bool:
        return set(self.kernels.values()) <= {"python", "math", "dense"}

    def summary(self) -> str:
        others = ["sdpa"] * (len(self.sites) < len(self.kernels)) + ["the model's own"] * bool(self.unreached)
        if others and not self.is_stock:
            elsewhere = f"{' or '.join(others)} at the other sites"
            return f"at {some_of(self.sites)} ({self.kernel} kernel), and {elsewhere}"
        sites = f"{len(self.sites)} site{'s' * (len(self.sites) > 1)} ({self.kernel} kernel)"
        if not self.is_stock:
            return f"at {sites}"
        missed = f"cannot reach {some_of(self.unreached, limit=2)}" if self.unreached else ""
        if not self.sites:
            return f"with nothing swapped; probes {missed or 'find no attention'}"
        return f"with nothing swapped; probes reach {sites}{missed and f', and {missed}'}"

    def record(self) -> dict[str, object]:
        kernels = {"kernel": self.kernel, "kernel_by_site": self.kernels}
        return {"sites": self.sites, "unreached": self.unreached, **kernels}


def dry_run(setup: Setup, images: Images, dtype: torch.dtype) -> DryRun:
    """Run `images` forward, and in training mode backward too. The model is left as it was found."""
    module, classes, kernels, lengths = setup.module, setup.head.outputs, {}, []

    def observe(site: str, backend: Adapter, call: Call) -> Tensor:
        if not call.value.requires_grad:  # as in a frozen block; only the graph can name the kernel
            call = call._replace(value=call.value.detach().requires_grad_().clone())
        output = first_call(site, backend, call)
        kernels[site] = kernel_name(backend, call, output)
        lengths.append(call.key.shape[-2])
        return output

    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    with torch.enable_grad(), observing(module.model, observe):
        failure = f"The model fails on images of {setup.data.transform.shape}"
        with (
            _explained(failure, "If it takes another size, set data.image_size.", _SIZE_ERRORS),
            nullcontext() if setup.has_own_size else whole_patches_only(module.model),
            autocast_to(module.device, dtype),
            Usage() as module.usage,
        ):
            logits = module(images)
        strays = 0
        if module.training:
            loss = logits.sum() + extra_loss(module.model)
            strays = len(parameters_behind(loss) - set(module.model.parameters()))
            with _explained("The backward pass fails", "`vitmask check` tries the attention on its own."):
                loss.backward()
            _try_smaller_sizes(setup, images, dtype)
    unused = gradient_report(module.model).missing
    module.zero_grad()
    one_image = map_tensors(lambda tensor: tensor[:1], images)
    flops = count_flops(Replay(module.model, one_image, module, lambda logits: None, dtype))
    # BatchNorm may be frozen now and thawed later, and a module may replace a buffer rather than write to it.
    buffers_change = (
        any(getattr(part, "track_running_stats", False) for part in module.modules())
        or list(map(id, module.buffers())) != [id(buffer) for buffer, _ in buffers]
        or not all(torch.equal(buffer, before) for buffer, before in buffers)
    )
    for buffer, before in buffers:
        buffer.copy_(before)
    if logits.shape[1:] != (classes,):
        raise ConfigError(
            f"The model returns shape {tuple(logits.shape)}, not logits of shape (images, {classes}). "
            "End it in a classifier with num_classes outputs."
        )
    sites, is_stock = [site for site in kernels if site in (setup.sites or kernels)], setup.sites is None
    if not sites and not is_stock:
        raise AttentionError(
            "The model ran without reaching any attention site. Train it as it is with attention=stock."
        )
    unreached = unreached_sites(module.model, kernels)
    return DryRun(
        kernels, sites, is_stock, unreached, max(lengths, default=1), flops, unused, strays, buffers_change
    )


def _try_smaller_sizes(setup: Setup, images: Any, dtype: torch.dtype) -> None:
    """Refuses now a size in `augment.sizes` that would end the run later."""
    remedy = (
        "Each size must be a multiple of the patch size, and timm's ViTs need model.dynamic_img_size=true. "
        "If the model or its attention takes only one size, set augment.sizes=null."
    )
    for side in sorted(set(setup.data.augment.sizes or ()) - {min(setup.data.transform.preprocessing.size)}):
        with (
            _explained(f"The model fails on images of {side} px, from augment.sizes", remedy),
            whole_patches_only(setup.module.model, "that size in augment.sizes"),
            autocast_to(setup.module.device, dtype),
        ):
            setup.module(with_short_side(images, side))


@contextmanager
def _explained(what: str, remedy: str, helps_with: Any = Exception) -> Iterator[None]:
    try:
        yield
    except (VitmaskError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        advice = f"\n{remedy}" if isinstance(error, helps_with) else ""
        raise ConfigError(f"{what}{place_of(error)}: {type(error).__name__}: {error}{advice}") from error
