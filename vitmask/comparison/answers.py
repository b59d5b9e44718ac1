"""Bug, precision or luck? One word and one sentence for each backend."""

import re

from vitmask.comparison.outcomes import at_chance, learned_nothing, other_difference
from vitmask.comparison.statistics import MAX_SEEDS
from vitmask.comparison.verdicts import Verdict

_FROM_NUMERICS = {
    "non-finite": "non-finite",
    "unknown": "unknown",
    "different": "bug",
    "precision": "precision",
}


def answer_of(verdict: Verdict) -> str:
    if answer := _FROM_NUMERICS.get(verdict.numerics.verdict):
        return answer
    return "baseline" if verdict.is_baseline else "luck" if verdict.numerics.is_softmax else "variant"


def summary_of(verdict: Verdict, baseline: Verdict | None) -> str:
    """What was found, how much it moved top-1, and what to do next."""
    answer, found, effect = answer_of(verdict), verdict.numerics, _effect(verdict)
    if answer == "non-finite":
        return _sentence(found.finding, found.remedy)
    if (error := verdict.error) is not None:
        probed = "" if answer == "unknown" else f"{found.finding}, but "
        return _sentence(f"{probed}it crashed ({_as_clause(error)})", "mend that, and run it again")
    if answer in ("unknown", "bug", "precision"):
        return _sentence(f"{found.finding}, and {effect}", found.remedy)
    if _learned_nothing(verdict):
        kind = {"variant": "meant to differ and sound", "luck": "the same computation"}.get(answer, "sound")
        remedy = "train longer, or check the labels and the learning rate"
        if verdict.runs[0].is_watched and (verdict.final("val/top1") or 0) <= 1:
            remedy = "if val/top1 was logged as a fraction, log it in percent"
        return _sentence(
            f"it is {kind}, but nothing was learned, as {_score(verdict)}, which is chance", remedy
        )
    if answer == "baseline":
        return _sentence(f"it is sound, and {effect}", "the others are compared with it")
    if answer == "variant":
        return _sentence(f"it is meant to differ and is sound, and {effect}", _next_for_variant(verdict))
    return _luck(verdict, baseline, effect)


def _luck(verdict: Verdict, baseline: Verdict | None, effect: str) -> str:
    if baseline is None or verdict.top1 is None:
        remedy = "to see a gap, finish both it and the baseline on one seed"
        return _sentence(f"it is softmax attention within rounding, and {effect}", remedy)
    if not baseline.numerics.is_softmax:
        other = {"bug": "has a bug", "precision": "loses precision", "baseline": "is a variant"}
        why = other.get(answer_of(baseline), "is not known to be")
        finding = f"it is softmax attention within rounding, and {effect}, which {why}"
        return _sentence(finding, "there is nothing to fix in this one")
    if verdict.runs[0].tuning != baseline.runs[0].tuning:
        return _sentence(f"it is the same computation, and {effect}", "the gap is luck or that setting")
    if besides := other_difference(verdict.pairs):
        finding = f"its attention is the same computation, and {effect}, but {besides}"
        return _sentence(finding, "compare the two loops, and run diff_models on the models")
    remedy = "that is amplified rounding, so there is nothing to fix"
    if verdict.runs[0].is_watched:
        remedy = "if the two loops are the same, that is amplified rounding"
    elif verdict.runs[0].has_attention_dropout:
        remedy = "that is rounding, or another draw of dropout, so there is nothing to fix"
    if verdict.top1.difference.mean == 0:
        remedy = "there is nothing to fix"
    elif verdict.outcome in ("better", "worse"):
        remedy = "so steady a gap is rare by luck, so run `vitmask check` and add seeds"
    return _sentence(f"it is the same computation, and {effect}", remedy)


def _next_for_variant(verdict: Verdict) -> str:
    if verdict.top1 is None:
        return "train the baseline on the same seeds"
    if verdict.outcome == "inconclusive":
        needed = verdict.top1.seeds_needed
        if len(verdict.pairs) == 1:
            return "one seed cannot tell that from luck, so train three"
        if needed is None or needed == MAX_SEEDS:
            return "that may be luck, and it would take a steadier recipe to tell"
        how = f"about {needed} seeds" if verdict.runs[0].is_watched else f"sweep.max_seeds={needed}"
        return f"that may be luck, and {how} should settle it"
    return {
        "better": "that is more than luck, so try it at full scale",
        "worse": "that is more than luck, so retune it or drop it",
        "equivalent": "that is no real difference, so choose by speed",
    }[verdict.outcome]


def _effect(verdict: Verdict) -> str:
    tuning = verdict.runs[0].tuning
    at = f"at {tuning.key}={tuning.value} " if tuning and tuning.value is not None else ""
    if verdict.top1 is None:
        return at + _score(verdict)
    gap, baseline = verdict.top1.difference, verdict.group.baseline
    if abs(gap.mean) < 0.005:
        return f"{at}it scores the same as {baseline}"
    return f"{at}it scores {abs(gap.mean):.2f} points {'above' if gap.mean > 0 else 'below'} {baseline}"


def _score(verdict: Verdict) -> str:
    top1 = verdict.final("val/top1")
    return "it has no final top-1" if top1 is None else f"it scores {top1:.2f}%"


def _learned_nothing(verdict: Verdict) -> bool:
    finished = [run for run in verdict.runs if run.finished]
    return learned_nothing(verdict.pairs) if verdict.pairs else bool(finished) and at_chance(finished)


def _as_clause(error: str) -> str:
    return re.sub(r"\.\s+", "; ", error.strip().partition("\n")[0].rstrip(". "))


def _sentence(finding: str, remedy: str) -> str:
    return f"{finding[0].upper()}{finding[1:]}: {remedy}."
