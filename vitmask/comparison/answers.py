"""The evidence and the outcome in words. A summary is two or three short sentences."""

import re
import textwrap

from vitmask.comparison.evidence import Discrepancy, draws_anew
from vitmask.comparison.findings import Finding
from vitmask.comparison.runs import Run
from vitmask.comparison.statistics import ERROR_RATE, MAX_SEEDS
from vitmask.comparison.verdicts import Comparison, Verdict

Words = tuple[str, str]  # a sentence on what was found, and one on its cause or remedy

_SHORT_DTYPES = {"bfloat16": "bf16", "float16": "fp16"}
_YARDSTICKS = {
    "softmax": "",
    "reference": "It is a variant, judged against its reference.",
    "itself": "It is a variant with no reference, judged against itself: the formula itself is unchecked.",
}
_AGAIN = "Make that the same, and train again."
_IF_MEANT = "Make that the same, or name it in config= if it is meant."
_DISCREPANCIES = {
    "input": ("It differs from {baseline} in its {detail}, with no setting to explain that.", _AGAIN),
    "no pair": ("It and the baseline have not finished on a common seed.", "Train both on the same seeds."),
    "steps": (
        "It ended at step {run.last_step:,}, and {baseline} at step {other.last_step:,}.",
        "Let both run equally long.",
    ),
    "precision": ("It trained in {run.dtype}, and {baseline} in {other.dtype}.", _IF_MEANT),
    "optimizer": ("Its optimiser differs from that of {baseline}.", _IF_MEANT),
    "schedule": ("At step {detail:,}, its optimiser's settings differ from those of {baseline}.", _IF_MEANT),
    "batches": ("At step {detail:,}, its batch differs from that of {baseline}.", _IF_MEANT),
    "missed steps": (
        "Probes missed steps of {run.title} after step {detail:,}, so a bug is not ruled out.",
        "Train it again with probes all through.",
    ),
    "unreached": (
        "Probes cannot reach {detail} in {run.title}, so a bug is not ruled out.",
        "Test that attention with diff_models.",
    ),
    "wrong baseline": ("It is sound, but {baseline} is not.", "Mend that one, or choose another --baseline."),
    "callbacks": ("Its callbacks differ from those of {baseline}, and may change what it learns.", _AGAIN),
    "first weights": ("Its first weights differ from those of {baseline}.", "Start both from the same."),
    "first batch": ("Its first batch differs from that of {baseline}.", "Give both the same batches."),
    "start": (
        "Its first weights or batch differ from those of {baseline}.",
        "Seed both alike; diff_models compares their initialisation.",
    ),
    "no losses": ("It and {baseline} have no train/loss at a common step.", "Log it from the first step."),
    "first losses": (
        "Its first losses differ from those of {baseline} by more than rounding.",
        "Compare their labels, losses and dropout.",
    ),
    "first gradient": (
        "At the first step, its loss has another gradient than that of {baseline}.",
        "Compare their labels, losses and dropout.",
    ),
    "steady gap": (
        "It looks like the same computation, but so steady a gap is rare by luck.",
        "If more seeds keep it, look outside the attention.",
    ),
}
_OBSTACLES = {
    "unfinished": "It has no finished run with a val/top1.",
    "unpaired": "It has no finished run with the same seed as one of {baseline}.",
    "other images": "It was scored on other images than {baseline}, so the scores cannot be compared.",
    "diverged": "A run of it or of {baseline} went non-finite, so the other seeds would flatter that arm.",
    "nothing learned": "Nothing was learned: it and {baseline} both score as guessing does.",
}


def summary_of(verdict: Verdict) -> str:
    """What was found, how much it moved top-1, and the cause or what to do next."""
    answer, finding, discrepancies = verdict.evidence
    if answer == "non-finite":
        return " ".join(_finding(finding))
    if answer in ("bug", "precision"):
        return " ".join(filter(None, (*_finding(finding), _effect(verdict))))
    if verdict.error is not None:
        return f"{_effect(verdict)} Mend that, and run it again."
    if answer == "unknown":
        found, remedy = _discrepancy(discrepancies[0], verdict)
        return f"{found} {_effect(verdict)} {remedy}"
    is_probed = finding.kind == "sound"
    found = {
        "baseline": "It is the baseline, and it is sound." if is_probed else "It is the baseline.",
        "variant": "It is meant to differ, and it is sound." if is_probed else "It is meant to differ.",
        "luck": "It is the same computation.",
    }[answer]
    if verdict.learned_nothing and (top1 := verdict.mean("val/top1")) is not None:
        is_fraction = finding.run.is_watched and top1 <= 1
        remedy = (
            "Log val/top1 in percent." if is_fraction else "Train longer, or check the labels and the rate."
        )
        return f"{found} It scores {top1:.2f}%, as guessing could, so nothing was learned. {remedy}"
    return " ".join(filter(None, (found, _effect(verdict), _conclusion(verdict))))


def explain_numerics(verdict: Verdict) -> str:
    """The measurement that decided, where it was made, and every discrepancy."""
    _, finding, discrepancies = verdict.evidence
    (layer, step, seed, _, against), record = finding.place, finding.run.record
    sentences = [record["error"] if finding.kind == "diverged" else _finding(finding)[0]]
    if finding.kind == "unprobed":
        sentences.append(record["probe_error"] or record["error"])
    if off := finding.deviation:
        used = f"{off.budget_used:{',.0f' if off.budget_used >= 10 else '.2f'}}"
        sentences.append(f"The error of its {off.worst} is {used} times what rounding allows.")
    if finding.lost:
        sentences.append(f"The lost gradient has a bias of {finding.lost.figures['gradient_bias']:.2f}.")
    sentences.append(_YARDSTICKS[against])
    if step is not None:
        sentences.append(f"Decided by {layer or 'the loss'} at step {step:,}, seed {seed}.")
    if finding.verdict in ("rounding", "unknown"):
        firsts = {each.kind: each for each in reversed(discrepancies)}
        sentences += [_discrepancy(each, verdict)[0] for each in discrepancies if each is firsts[each.kind]]
    return " ".join(dict.fromkeys(filter(None, sentences)))


def explain_outcome(verdict: Verdict, margin: float) -> str:
    """What the outcome means, or why there is none."""
    baseline = verdict.group.baseline
    if verdict.is_baseline:
        return "The others are compared with it, seed by seed."
    if verdict.obstacle:
        return _OBSTACLES[verdict.obstacle].format(baseline=baseline)
    doubt = "One seed cannot tell" if len(verdict.pairs) == 1 else "The gap may be luck"
    more = f"{'Over' if verdict.seeds_needed == MAX_SEEDS else 'About'} {verdict.seeds_needed} seeds in all"
    how = ", and sweep.max_seeds adds them" * verdict.sweep_adds_seeds
    return {
        "equivalent": f"Its top-1 is within {margin:g} points of {baseline}'s.",
        "better": f"Its top-1 is higher than {baseline}'s by more than luck explains.",
        "worse": f"Its top-1 is lower than {baseline}'s by more than luck explains.",
        "inconclusive": f"{_by_loss(verdict) or f'{doubt}.'} {more} should settle it{how}.",
    }[verdict.outcome]


def explain_method(comparison: Comparison) -> str:
    """The baseline, the error rate, the margin and the look."""
    if comparison.baseline is None:
        return "Every arm crashed, so there is no baseline."
    later = f" This is look {comparison.look} at these runs, and the intervals allow for the earlier ones."
    return (
        f"Differences are from {comparison.baseline}, paired by seed. The chance of any false outcome is at "
        f"most {ERROR_RATE:.0%}. The margin for equivalence is {comparison.margin:g} top-1 points."
    ) + later * (comparison.look > 1)


def _by_loss(verdict: Verdict) -> str:
    if not (verdict.loss_outcome and verdict.val_loss):
        return ""
    loss = f"{abs(verdict.val_loss.mean):.3f} {'lower' if verdict.loss_outcome == 'better' else 'higher'}"
    return f"Top-1 cannot tell, but its validation loss is {loss}, which is more than luck."


def _effect(verdict: Verdict) -> str:
    baseline, top1 = verdict.group.baseline, verdict.mean("val/top1")
    if verdict.error is not None:
        cause = re.split(r"\.\s|\n", verdict.error.strip())[0].rstrip(".")
        return f"It crashed: {textwrap.shorten(cause, 100, placeholder=' …')}."
    if top1 is None:
        return "It has no final top-1."
    if verdict.obstacle == "other images":
        return f"It scores {top1:.2f}%, on other images than {baseline}."
    tuned = f"At {verdict.tuned.removeprefix('at ')} it" if verdict.tuned else "It"
    if verdict.top1 is None:
        return f"{tuned} scores {top1:.2f}%."
    if abs(gap := verdict.top1.difference.mean) < 0.005:
        return f"{tuned} scores the same as {baseline}."
    return f"{tuned} scores {abs(gap):.2f} points {'above' if gap > 0 else 'below'} {baseline}."


def _conclusion(verdict: Verdict) -> str:
    """What to make of the score of a sound arm."""
    answer, run = verdict.answer, verdict.runs[0]
    if answer == "baseline":
        return ""
    if verdict.top1 is None or verdict.obstacle:
        return {
            "other images": "Score both on the same images.",
            "unpaired": "Train both on the same seeds.",
            "diverged": "A run of the baseline went non-finite, so there is no outcome.",
        }.get(verdict.obstacle or "", "")
    if answer == "luck":
        if verdict.baseline and verdict.baseline.evidence.verdict == "precision":
            return "The baseline loses precision, so there is nothing to fix in this one."
        if verdict.top1.difference.mean == 0:
            return "There is nothing to fix."
        is_redrawn = any(draws_anew(*pair) for pair in verdict.pairs)
        cause = "rounding, or another draw of dropout" if is_redrawn else "amplified rounding"
        return f"That is {cause}, so there is nothing to fix."
    if verdict.outcome != "inconclusive":
        return "That is within the margin." if verdict.outcome == "equivalent" else "That is more than luck."
    if verdict.loss_outcome or run.is_evaluation:
        return _by_loss(verdict)
    if len(verdict.pairs) == 1:
        return "One seed cannot tell that from luck, so train three."
    if (needed := verdict.seeds_needed) in (None, MAX_SEEDS):
        return "That may be luck, and it would take a steadier recipe to tell."
    how = f"sweep.max_seeds={needed}" if verdict.sweep_adds_seeds else f"about {needed} seeds"
    return f"That may be luck, and {how} should settle it."


def _discrepancy(found: Discrepancy, verdict: Verdict) -> Words:
    (kind, run, other, detail), baseline = found, verdict.group.baseline
    if kind == "unprobed":
        return _unprobed(run)
    text, remedy = _DISCREPANCIES[kind]
    return text.format(baseline=baseline, run=run, other=other, detail=detail), remedy


def _finding(found: Finding) -> Words:
    run, (layer, step, _, _, against) = found.run, found.place
    figures, where = found.reading.figures if found.reading else {}, f" in {layer}" if layer else ""
    other = found.other.title if found.other else ""
    match found.kind:
        case "diverged":
            remedy, when = run.record["non_finite"]["remedy"], f"at step {step:,}{where and ','}"
            return f"It went non-finite {when}{where}.", f"{remedy[:1].upper()}{remedy[1:]}."
        case "non-finite result":
            cause = "Look for a fully masked row, or for scores that overflow."
            return f"Its {figures['worst']}{where} has a NaN or an infinity from finite inputs.", cause
        case "fault":
            return figures["fault"], ""
        case "other formula":
            unnamed = "That is not softmax attention: declare it a variant if it is meant."
            unnamed = unnamed if against == "softmax" else "It differs from its reference."
            return f"In {_error(found)}, and not by rounding.", figures.get("cause", unnamed)
        case "other scale":
            cause = figures.get("cause", f"Scale the scores as {other} does.")
            return f"Its attention scale{where} is {found.size:.3g} times that of {other}.", cause
        case "other output":
            text = f"From the same weights and batch as {other}, its output is off by {_percent(found.size)}."
            return text, "The cause lies around the attention calls: diff_models names the module."
        case "beyond budget" | "lost gradient":
            return _lost_precision(found)
        case "sound":
            return "Its probes are sound.", ""
        case "unprobed":
            return _unprobed(run)


def _unprobed(run: Run) -> Words:
    if run.failed:
        return f"A crash came before any probe of {run.title}.", "Mend that, and run it again."
    if run.record["probe_error"]:
        reason, remedy = "Probing failed", "Its run.json says why, under probe_error."
    elif run.is_evaluation:
        reason, remedy = "An evaluation runs no probe", "Only training gives an answer."
    elif run.is_watched or run.has_nothing_to_probe:
        reason, remedy = "Probes found no plain softmax attention", "Test it with diff_models."
    else:
        reason, remedy = "No probe ran", "Train with probes.enabled=true."
    return f"{reason} in {run.title}, so a bug is not ruled out.", remedy


def _lost_precision(found: Finding) -> Words:
    assert found.deviation is not None
    if found.lost:  # the larger error
        figures, remedy = found.lost.figures, "Compute that attention in float32."
        error = _is_off(figures["dtype"], figures["lost"], figures["lost_error"])
        if better := figures["better"]:
            remedy = f"Use {better}, which is off by {_percent(figures['better_error'])} on the same inputs."
    elif found.deviation.dtype == "float32":
        error, remedy = _error(found), "It computes in TF32 or half precision: turn that off for float32."
    elif found.reading and (operations := found.reading.figures.get("rounded_by_autocast")):
        error, remedy = _error(found), f"Autocast rounds the float32 {operations}: turn it off there."
    else:
        example = ", as masked_safe does" * (found.place.judged_against == "softmax")
        error, remedy = _error(found), f"Compute its scores and softmax in float32{example}."
    return f"The formula is right, but in {error}.", remedy


def _error(found: Finding) -> str:
    assert found.deviation is not None
    return _is_off(found.deviation.dtype, found.deviation.part, found.deviation.error)


def _is_off(dtype: str, part: str, error: float) -> str:
    return f"{_SHORT_DTYPES.get(dtype, dtype)} its {part} is off by {_percent(error)}"


def _percent(share: float) -> str:
    if share >= 10:
        return f"{share:,.0f} times its size"
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"
