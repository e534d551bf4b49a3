"""A fine-tune's table of before and after, in words, for the terminal and the report."""

from uzaleat.modelfile.run import Asked, Comparison

TITLES: dict[Asked, str] = {"held_out": "Held-out", "trained": "Trained", "general": "General"}


def rows_of(comparison: Comparison | None) -> list[tuple[str, str, str]]:
    """Each has its name, and the two figures. There are none until the run has finished."""
    if not comparison:
        return []
    rows = []
    if comparison.loss_before is not None and comparison.loss_after is not None:
        rows.append(("Held-out loss", f"{comparison.loss_before:.3f}", f"{comparison.loss_after:.3f}"))
    for kind, after in comparison.after.items():
        before, name = comparison.before[kind], f"{TITLES[kind]} answers"
        rows.append((f"{name} right, of {len(after.right):,}", f"{sum(before.right):,}", f"{sum(after.right):,}"))
        if before.f1 is not None and after.f1 is not None and not all(after.right):
            rows.append((f"{name}, F1 of words", f"{before.f1:.2f}", f"{after.f1:.2f}"))
    if comparison.drift is not None:
        rows.append(("Drift on general prompts, in nats", "0.00", f"{comparison.drift:.2f}"))
    return rows
