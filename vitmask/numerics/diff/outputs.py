"""With the same weights in both models: errors, and outputs or dropouts that differ."""

import math

from vitmask.numerics.diff.causes import dropout_cause, output_cause
from vitmask.numerics.diff.locating import Culprit
from vitmask.numerics.diff.pair import Pair, Passes
from vitmask.numerics.diff.report import Difference, described, listed, place
from vitmask.numerics.diff.trace import Trace


def run_with_everything_kept(pair: Pair, training: bool) -> Passes:
    """A dropout by hand may keep what `rand` puts above its rate, or below. Up to 0.5, either is kept."""
    passes = pair.run(training)
    if passes.agree or not any(
        draw.rate is None or draw.rate >= 0.5 for draw in passes.stock.draws + passes.mine.draws
    ):
        return passes
    for uniform in (0.001, 0.999):
        stock = Trace(pair.stock, pair.stock_inputs, training, uniform=uniform)
        mine = Trace(pair.mine, pair.inputs, training, uniform=uniform)
        for other in (Passes(pair, passes.stock, mine), Passes(pair, stock, passes.mine)):
            if other.agree:
                return other
    return passes


def raised(trace: Trace, when: str) -> Difference:
    """The innermost module that was running, short of torch's own layers, whose inputs are to blame."""
    calls = [call for call, _ in trace.open_calls]
    own = [call for call in calls if not type(call.module).__module__.startswith("torch.nn")] or calls
    name = own[-1].name if own else ""
    assert trace.error is not None
    return Difference("error", f"{when}, {place(name)} raises {described(trace.error)}", module=name)


def output_difference(passes: Passes, culprit: Culprit, when: str) -> Difference:
    if not passes.outputs:
        effect = "`mine` returns no tensor"
    elif shapes := [(tuple(a.shape), tuple(b.shape)) for a, b in passes.outputs if a.shape != b.shape]:
        effect = f"The result has shape {shapes[0][1]}, and `stock`'s {shapes[0][0]}"
    elif math.isinf(passes.error):
        is_ours = any((theirs.isfinite() & ~ours.isfinite()).any() for theirs, ours in passes.outputs)
        effect = f"`{'mine' if is_ours else 'stock'}` returns a NaN or an infinity where the other does not"
    else:
        effect = f"The model's result has a relative error of {passes.error:.2g}"
    finding = (
        f"{when}, with the same weights, the output differs from {place(culprit.call.name)} on. {effect}."
    )
    return Difference("output", finding, output_cause(passes, culprit), culprit.call.name)


def dropout_difference(passes: Passes, when: str) -> Difference | None:
    """A dropout on another tensor scales the result as the right one does, but draws another number.

    Where the outputs differ, so may the shapes. Then only the rates are compared.
    """
    if not (overall := dropout_cause(passes.stock.draws, passes.mine.draws, with_sizes=passes.agree)):
        return None
    name, cause = "", overall
    for call in passes.mine.calls:
        if (twin := passes.twin(call)) and (
            found := dropout_cause(twin.draws, call.draws, with_sizes=passes.agree)
        ):
            name, cause = call.name, found
            break
    return Difference("dropout", f"{when}, the dropout differs in {place(name)}.", cause, name)


def setting_differences(passes: Passes, names: list[str]) -> list[Difference]:
    """A norm's eps may matter too little to show on this input, and its momentum shows only later."""
    found: dict[str, list[str]] = {}
    for call in passes.mine.calls:
        for name in names:
            if isinstance(ours := vars(call.module).get(name), float) and (twin := passes.twin(call)):
                theirs = vars(twin.module).get(name)
                if isinstance(theirs, float) and not math.isclose(ours, theirs):
                    found.setdefault(f"{name} is {ours:g} in `mine`, and {theirs:g} in `stock`", []).append(
                        call.name
                    )
    return [
        Difference("setting", f"{text}, in {listed(where)}.", module=where[0])
        for text, where in found.items()
    ]
