"""What the terminal shows during training: a note for the progress bar, and a line for each validation."""

from vitmask.runs.logs import Row


def step_note(latest: Row, images_per_second: float | None) -> str:
    return f"{_loss(latest)}{_speed(images_per_second)}"


def validation_line(latest: Row, steps: int, images_per_second: float | None) -> str:
    total = f"{steps:,}"
    averaged = f"  EMA top-1 {latest['val/ema_top1']:.2f}%" if "val/ema_top1" in latest else ""
    scores = f"val loss {latest['val/loss']:.4f}  top-1 {latest['val/top1']:.2f}%{averaged}"
    place = f"step {latest['step']:>{len(total)},}/{total}"
    return f"{place}  {_loss(latest)}{scores}  {_speed(images_per_second)}".rstrip()


def _loss(latest: Row) -> str:
    return f"loss {latest['train/loss']:.4f}  " if "train/loss" in latest else ""


def _speed(speed: float | None) -> str:
    return f"{speed:,.{0 if speed > 100 else 1}f} images/s" if speed else ""
