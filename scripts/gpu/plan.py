"""The steps of `make gpu`, in three phases. Compiling takes longest, so it is done side by side."""

from functools import partial
from typing import NamedTuple

from gpu import installed, numerics, speed, training
from gpu.machine import DTYPES
from gpu.steps import Step
from vitmask.attention.backends.masked_safe.triton.tiling import KERNELS

_COMPILES_MUCH = 6  # the weight of such a step
_PARTS = 8  # in which the kernels of `check` are compiled
_WAYS = {"": (False, 1), " compiled": (True, 1), " on 2 ranks": (False, 2), " compiled on 2 ranks": (True, 2)}


class Phase(NamedTuple):
    steps: list[Step]
    ends_at: float  # as a share of the whole time; what it leaves goes to the next
    is_timed: bool = False  # its steps have the machine to themselves
    is_reported: bool = True


def phases(backends: list[str], only: list[str], *, on_gpu: bool) -> list[Phase]:
    def chosen(steps: list[Step]) -> list[Step]:
        return [step for step in steps if not only or any(text in step.name for text in only)]

    timed = chosen(_timed_steps())
    untimed = sorted(chosen(_untimed_steps(backends)), key=lambda step: -step.weight)
    warm_ups = [Step(f"compile for {step.name}", partial(step.work, timed=False)) for step in timed]  # type: ignore[call-arg]
    if any(step.name == "check masked_safe" for step in untimed):
        warm_ups += [
            Step(f"compile for check, part {part + 1}", partial(numerics.compile_for_check, part, _PARTS), 2)
            for part in range(_PARTS)
        ]
    timing_ends_at = 0.5 if untimed else 1.0
    return [
        Phase(warm_ups if on_gpu else warm_ups[:1] + warm_ups[-1:], timing_ends_at / 2, is_reported=False),
        Phase(timed, timing_ends_at, is_timed=True),
        Phase(untimed, 1.0),
    ]


def _timed_steps() -> list[Step]:
    return [
        *(
            Step(f"speed {dtype} {mask}", partial(speed.against_fused, dtype, mask))
            for dtype in sorted(DTYPES, key=lambda name: name == "float32")
            for mask in speed.TARGETS
        ),
        *(
            Step(f"tiles {kernel} {tokens}", partial(speed.tile_sizes, kernel, tokens))
            for kernel in KERNELS
            for tokens in speed.TILED_TOKENS
        ),
    ]


def _untimed_steps(backends: list[str]) -> list[Step]:
    steps = []
    for backend in backends:
        weight = 1 if backend in ("sdpa", "reference", "reference_upcast") else _COMPILES_MUCH
        steps.append(Step(f"check {backend}", partial(numerics.check, backend), weight))
        steps.append(Step(f"probes {backend}", partial(numerics.probes, backend), min(weight, 2)))
        for way, (compiled, ranks) in _WAYS.items():
            if not way or backend == "masked_safe" or (backend, ranks) == ("sdpa", 1):
                work = partial(
                    training.train, name := f"train {backend}{way}", backend, compiled=compiled, ranks=ranks
                )
                steps.append(Step(name, work, _COMPILES_MUCH if compiled else 2))
    for way, (compiled, ranks) in _WAYS.items():
        work = partial(installed.vitmask_train, name := f"vitmask train{way}", compiled=compiled, ranks=ranks)
        steps.append(Step(name, work, _COMPILES_MUCH))
    for path in installed.files_with_gpu_tests():
        name = f"tests {path.parent.name}/{path.name}"
        steps.append(Step(name, partial(installed.gpu_tests, name, path), _COMPILES_MUCH))
    return steps
