"""Bug, precision or luck? The answer for each arm, and all the sentences that explain it."""

import math
import re
from typing import NamedTuple

from vitmask.comparison import evidence
from vitmask.comparison.outcomes import at_chance, learned_nothing
from vitmask.comparison.statistics import ERROR_RATE, MAX_SEEDS
from vitmask.comparison.verdicts import Comparison, Verdict

_SHORT_DTYPES = {"bfloat16": "bf16", "float16": "fp16"}
_FAULTS = {
    "wrong_backward": "its backward pass disagrees with finite differences",
    "detached": "a path is detached, so its gradient disagrees with finite differences",
    "softmax_axis": "its softmax runs over the wrong axis",
    "dropout": "its attention dropout is wrong",
    "extra_loss": "its extra loss differs from its reference's",
}
_MISMATCHES = {
    "steps": "its number of steps differs",
    "optimizer": "its optimiser differs",
    "first weights": "its first weights or batch differ",
    "first losses": "its first losses differ by more than rounding",
}
_YARDSTICKS = {
    "softmax": "",
    "reference": " It is a variant, judged against its reference.",
    "itself": " It is a variant with no reference, judged against itself: the formula itself is unchecked.",
}


class Wording(NamedTuple):
    """An arm's evidence in words."""

    explanation: str  # whole sentences
    finding: str  # the same in one clause
    remedy: str = ""  # another clause


def answer_of(verdict: Verdict) -> str:
    """One word: non-finite, unknown, bug, precision, baseline, luck or variant."""
    if verdict.is_baseline and _is_taken_as_it_is(verdict):
        return "baseline"
    if (numerics := verdict.evidence.verdict) != "rounding":
        return "bug" if numerics == "different" else numerics
    return "baseline" if verdict.is_baseline else "luck" if verdict.evidence.is_softmax else "variant"


def summary_of(verdict: Verdict) -> str:
    """One sentence: what was found, how much it moved top-1, and what to do next."""
    finding, remedy = _summary(verdict)
    return f"{_capitalised(finding)}: {remedy}."


def wording_of(found: evidence.Evidence) -> Wording:
    """The words for each kind of evidence."""
    record, against = found.run.record, found.place.judged_against
    check = "check_attention" if found.run.is_watched else "`vitmask check`"
    match found:
        case evidence.Diverged(place=place):
            where = f"at step {place.step:,}" + (f", in {place.layer}" if place.layer else "")
            return Wording(record["error"], f"it went non-finite {where}", record["non_finite"]["remedy"])
        case evidence.NonFiniteResult(reading=reading):
            what = f"its {reading.figures['worst']} has a NaN or an infinity from finite inputs"
            return Wording(
                f"{_capitalised(what)}.", f"{what} in {reading.layer}", f"{check} tries the usual causes"
            )
        case evidence.Fault(reading=reading):
            finding = _FAULTS[reading.figures["fault_kind"]]
            return Wording(reading.figures["fault"], finding, f"run {check} for the details")
        case evidence.OtherOutput(baseline=baseline, gap=gap):
            finding = (
                f"from the same weights and batch as {baseline.title}, its output is off by {_percent(gap)}"
            )
            remedy = "run diff_models on the two to find the module"
            return Wording(f"Its attention calls are right, but {finding}.", finding, remedy)
        case evidence.OtherScale():
            return _other_scale(found)
        case evidence.OtherFormula():
            return _other_formula(found, check)
        case evidence.BeyondBudget():
            return _beyond_budget(found)
        case evidence.LostGradient():
            return _lost_gradient(found)
        case evidence.Sound(deviation=deviation):
            within = f"Its error in {_dtype(found)} is at most {_budgets(deviation)}."
            return Wording(within + _YARDSTICKS[against], "its probes were sound")
    return _unprobed(found)


def explain_numerics(verdict: Verdict) -> str:
    """The evidence, and the probe that it comes from."""
    layer, step, seed, *_ = verdict.evidence.place
    where = "" if step is None else f" Decided by {layer or 'the loss'} at step {step:,}, seed {seed}."
    return wording_of(verdict.evidence).explanation + where


def explain_outcome(verdict: Verdict, margin: float) -> str:
    """What the outcome means, or why there is none."""
    baseline = verdict.group.baseline
    if verdict.is_baseline:
        return "The others are compared with it, seed by seed."
    if not verdict.seeds:
        return "It has no finished run with a val/top1."
    if not verdict.pairs:
        return f"It has no finished run with the same seed as one of {baseline}."
    if diverged := sum(run.diverged for run in verdict.runs):
        return f"{diverged} of its {len(verdict.runs)} runs went non-finite, so the rest would flatter it."
    if learned_nothing(verdict.pairs):
        return f"Nothing was learned: it and {baseline} both score at chance level."
    doubt = "One seed cannot tell" if len(verdict.pairs) == 1 else "The gap may be luck"
    more = f"{'Over' if verdict.seeds_needed == MAX_SEEDS else 'About'} {verdict.seeds_needed} seeds in all"
    how = "" if verdict.runs[0].is_watched else ", and sweep.max_seeds adds them"
    return {
        "equivalent": f"Its top-1 is within {margin:g} points of {baseline}'s.",
        "better": f"Its top-1 is higher than {baseline}'s by more than luck explains.",
        "worse": f"Its top-1 is lower than {baseline}'s by more than luck explains.",
        "inconclusive": f"{doubt}. {more} should settle it{how}.",
    }[verdict.outcome]


def explain_method(comparison: Comparison) -> str:
    """The baseline, the error rate, the margin and the look."""
    if comparison.baseline is None:
        return "Every backend crashed, so there is no baseline."
    later = f" This is look {comparison.look} at these runs, and the intervals allow for the earlier ones."
    return (
        f"Differences are from {comparison.baseline}, paired by seed. The chance of any false outcome is at "
        f"most {ERROR_RATE:.0%}. The margin for equivalence is {comparison.margin:g} top-1 points."
    ) + later * (comparison.look > 1)


def _is_taken_as_it_is(verdict: Verdict) -> bool:
    """Whether it is the trainer's `stock` on a model in which probes have nothing to judge."""
    run = verdict.evidence.run
    return verdict.evidence.verdict == "unknown" and run.has_nothing_to_probe and not run.is_watched


def _summary(verdict: Verdict) -> tuple[str, str]:
    answer, (_, finding, remedy), effect = answer_of(verdict), wording_of(verdict.evidence), _effect(verdict)
    if answer == "non-finite":
        return finding, remedy
    if verdict.error is not None:
        error = re.sub(r"\.\s+", "; ", verdict.error.strip().partition("\n")[0].rstrip(". "))
        probed = "" if answer == "unknown" else f"{finding}, but "
        return f"{probed}it crashed ({error})", "mend that, and run it again"
    if answer in ("unknown", "bug", "precision"):
        return f"{finding}, and {effect}", remedy
    finished = [run for run in verdict.runs if run.finished]
    sound = "the model as it is, with nothing to probe" if _is_taken_as_it_is(verdict) else "sound"
    if learned_nothing(verdict.pairs) if verdict.pairs else finished and at_chance(finished):
        kind = {"variant": "meant to differ and sound", "luck": "the same computation"}.get(answer, sound)
        remedy = "train longer, or check the labels and the learning rate"
        if verdict.runs[0].is_watched and (verdict.mean("val/top1") or 0) <= 1:
            remedy = "if val/top1 was logged as a fraction, log it in percent"
        return f"it is {kind}, but nothing was learned, as {_score(verdict)}, which is chance", remedy
    if answer == "baseline":
        return f"it is {sound}, and {effect}", "the others are compared with it"
    if answer == "variant":
        return f"it is meant to differ and is sound, and {effect}", _next_for_variant(verdict)
    return _luck(verdict, effect)


def _luck(verdict: Verdict, effect: str) -> tuple[str, str]:
    run, baseline = verdict.runs[0], verdict.baseline
    sound = f"it is softmax attention within rounding, and {effect}"
    if baseline is None or verdict.top1 is None:
        return sound, "to see a gap, finish both it and the baseline on one seed"
    if not baseline.evidence.is_softmax:
        other = {"different": "has a bug", "precision": "loses precision", "rounding": "is a variant"}
        why = other.get(baseline.evidence.verdict, "is not known to be")
        return f"{sound}, which {why}", "there is nothing to fix in this one"
    same = f"it is the same computation, and {effect}"
    if run.tuning != baseline.runs[0].tuning:
        return same, "the gap is luck or that setting"
    if mismatch := evidence.find_mismatch(verdict.pairs):
        what = "the two loops" if run.is_watched else "the two runs' devices, versions and callbacks"
        finding = f"its attention is the same computation, and {effect}, but {_MISMATCHES[mismatch]}"
        return finding, f"compare {what}, and run diff_models on the models"
    if verdict.top1.difference.mean == 0:
        return same, "there is nothing to fix"
    if verdict.outcome in ("better", "worse"):
        return same, "so steady a gap is rare by luck, so run `vitmask check` and add seeds"
    cause = "rounding, or another draw of dropout" if run.attention_dropout else "amplified rounding"
    if run.is_watched:
        return same, f"if the two loops are the same, that is {cause}"
    return same, f"that is {cause}, so there is nothing to fix"


def _next_for_variant(verdict: Verdict) -> str:
    if not verdict.pairs:
        return "train the baseline on the same seeds"
    if verdict.outcome != "inconclusive":
        return {
            "better": "that is more than luck, so try it at full scale",
            "worse": "that is more than luck, so retune it or drop it",
            "equivalent": "that is no real difference, so choose by speed",
        }[verdict.outcome]
    if len(verdict.pairs) == 1:
        return "one seed cannot tell that from luck, so train three"
    if (needed := verdict.seeds_needed) in (None, MAX_SEEDS):
        return "that may be luck, and it would take a steadier recipe to tell"
    how = f"about {needed} seeds" if verdict.runs[0].is_watched else f"sweep.max_seeds={needed}"
    return f"that may be luck, and {how} should settle it"


def _effect(verdict: Verdict) -> str:
    if verdict.top1 is None:
        effect = _score(verdict)
    elif abs(gap := verdict.top1.difference.mean) < 0.005:
        effect = f"it scores the same as {verdict.group.baseline}"
    else:
        effect = f"it scores {abs(gap):.2f} points {'above' if gap > 0 else 'below'} {verdict.group.baseline}"
    return f"{verdict.tuned} {effect}".lstrip()


def _score(verdict: Verdict) -> str:
    top1 = verdict.mean("val/top1")
    return "it has no final top-1" if top1 is None else f"it scores {top1:.2f}%"


def _unprobed(found: evidence.Evidence) -> Wording:
    record = found.run.record
    if found.run.failed:
        explanation = f"It crashed before any probe. {record['error'] or ''}"
        return Wording(explanation, "it crashed before any probe", "mend that")
    if error := record["probe_error"]:
        return Wording(f"Probing failed. {error}", "probing failed", "run.json says why, under probe_error")
    if found.run.is_watched or found.run.has_nothing_to_probe:
        finding = "the probes found no plain softmax attention in it, so a bug is not ruled out"
        remedy = "compare it with a model that you trust, by diff_models"
        return Wording(f"{_capitalised(finding)}.", finding, remedy)
    explanation = "Its runs have no probes. Train with probes.enabled=true."
    return Wording(explanation, "no probe ran, so a bug is not ruled out", "train with probes.enabled=true")


def _other_scale(found: evidence.OtherScale) -> Wording:
    ratio, other = found.reading.figures["scale"] / found.other.figures["scale"], found.other.run.title
    finding = (
        f"its attention scale in {found.reading.layer or 'the model'} is {ratio:.3g} times that of {other}"
    )
    remedy = "divide the scores by the square root of the head width, once"
    if not math.isclose(found.other.figures["scale"], 1):
        remedy = f"scale the scores as {other} does"
    return Wording(f"It computes a softmax rightly, but {finding}.", finding, remedy)


def _other_formula(found: evidence.OtherFormula, check: str) -> Wording:
    deviation, remedy = found.deviation, f"run {check} to name the cause"
    where = "even in float32" if found.in_float32 else f"in {_dtype(found)}, and not by rounding,"
    explanation = f"{_capitalised(where).rstrip(',')}, its {deviation.worst} is off by {_budgets(deviation)}."
    if found.place.judged_against == "softmax":
        right, remedy = "softmax attention", f"{remedy}, or declare it a variant if that is meant"
        explanation += " That is a bug, unless it is meant to differ: then set attention.variant=true."
    else:
        right = "what its reference computes"
        explanation += f" It is not {right}."
    return Wording(explanation, f"it is not {right}, since {where} {_error(deviation)}", remedy)


def _beyond_budget(found: evidence.BeyondBudget) -> Wording:
    deviation, dtype, against = found.deviation, _dtype(found), found.place.judged_against
    if against == "itself":
        right = "Its backward pass is right"
    elif (in_float32 := found.reading.deviation(in_float32=True)) is None:
        right = "It does not run in float32, and its error is that of rounding"
    else:
        right = "It is right in float32" if in_float32.budget_used <= 1 else "Its formula is right"
    score = found.reading.figures["max_score"]
    scores = "" if score is None else f", with scores up to {score:{',.0f' if score >= 10 else '.2g'}}"
    explanation = (
        f"{right}, but in {dtype} its {deviation.worst} is off by {_budgets(deviation)}{scores}."
        f"{_YARDSTICKS[against]}"
    )
    finding = f"the formula is right, but in {dtype} {_error(deviation)}, which is more than rounding needs"
    if dtype == "float32":
        remedy = "it computes in TF32 or half precision, so turn that off if you need float32"
    elif found.lost:  # the larger error
        _, finding, remedy = _lost_gradient(found.lost)
    else:
        remedy = "compute its scores and softmax in float32" + ", as masked_safe does" * (
            against == "softmax"
        )
    return Wording(explanation, finding, remedy)


def _lost_gradient(found: evidence.LostGradient) -> Wording:
    figures = found.reading.figures
    loses = f"in {_dtype(found)} its {figures['lost']} is off by {_percent(figures['lost_error'])}"
    explanation = (
        f"It rounds no worse than a fused kernel, but {loses}, with a bias of "
        f"{figures['gradient_bias']:.2f}. That happened in {found.count:,} of {found.readings:,} readings."
    )
    remedy = "compute that attention in float32"
    if better := figures["better"]:
        remedy = f"use {better}, which is off by {_percent(figures['better_error'])} on the same inputs"
    yardstick = _YARDSTICKS[found.place.judged_against]
    return Wording(explanation + yardstick, f"the formula is right, but {loses}", remedy)


def _dtype(found: evidence.Probed) -> str:
    dtype = found.reading.figures["dtype"]
    return _SHORT_DTYPES.get(dtype, dtype)


def _error(deviation: evidence.Deviation) -> str:
    return f"its {deviation.part} is off by {_percent(deviation.error)}"


def _budgets(deviation: evidence.Deviation) -> str:
    used = deviation.budget_used
    return f"{used:{',.0f' if used >= 10 else '.2f'}} times what rounding allows"


def _percent(share: float) -> str:
    if share >= 10:
        return f"{share:,.0f} times its size"
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


def _capitalised(clause: str) -> str:
    return clause[0].upper() + clause[1:]
