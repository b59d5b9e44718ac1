"""The content of comparison.json. docs/comparing.md describes it."""

from dataclasses import asdict
from typing import Any

from vitmask.comparison.statistics import ERROR_RATE
from vitmask.comparison.tables import answer_and_summary
from vitmask.comparison.verdicts import Comparison, Verdict

FORMAT = 1
_EVIDENCE = ("explanation", "layer", "step", "seed", "budget_used", "judged_against")


def plain(comparison: Comparison) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "baseline": comparison.baseline,
        "margin": comparison.margin,
        "error_rate": ERROR_RATE,
        "look": comparison.look,
        "backends": {verdict.name: _entry(comparison, verdict) for verdict in comparison.verdicts},
        "left_out": [asdict(omission) | {"path": str(omission.path)} for omission in comparison.omissions],
        "notes": comparison.notes,
    }


def _entry(comparison: Comparison, verdict: Verdict) -> dict[str, Any]:
    answer, summary = answer_and_summary(comparison, verdict)
    tuning = verdict.runs[0].tuning
    return {
        "answer": answer,
        "summary": summary,
        "numerics": verdict.numerics.verdict,
        "outcome": verdict.outcome,
        "backend": verdict.backend,
        "group": verdict.group.title,
        "compared_with": verdict.group.baseline,
        "best_of": tuning and {tuning.key: tuning.value},
        "error": verdict.error,
        "decided_by": {key: getattr(verdict.numerics, key) for key in _EVIDENCE},
        "gradient_error": verdict.probed("gradient_error"),
        "gradient_bias": verdict.probed("gradient_bias"),
        "outcome_explanation": comparison.explain_outcome(verdict),
        "seeds": [run.seed for run, _ in verdict.pairs] or list(verdict.group.finished(verdict.backend)),
        "seeds_needed": verdict.top1 and verdict.top1.seeds_needed,
        "top1": verdict.final("val/top1"),
        "top1_difference": verdict.top1 and asdict(verdict.top1.difference),
        "val_loss": verdict.final("val/loss"),
        "val_loss_difference": verdict.val_loss and asdict(verdict.val_loss),
        "largest_loss_gap": verdict.largest_gap(),
        "parameters": verdict.parameters,
        "images_per_second": verdict.speed("images_per_second"),
        "peak_memory_mb": verdict.speed("peak_memory_mb"),
        "runs": [str(run.path) for run in verdict.runs],
    }
