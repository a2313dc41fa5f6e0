"""Puts a diff into words, for `tpuchat diff` and the app."""

import json
from collections.abc import Iterator
from typing import Any

from tpuchat import text
from tpuchat.protocol.diff import Changes, Diff, TensorChange
from tpuchat.session.change_map import Cell, percent

Rows = list[tuple[str, str]]  # Pairs of label and text.
_LONGEST_VALUE = 120


def summary(diff: Diff) -> str:
    """Say in one line how much the weights changed."""
    changed = sum(change.is_changed for change in diff.tensors)
    broken = sum(not change.is_finite for change in diff.tensors)
    parts = [f"{changed:,} of {text.plural(len(diff.tensors), 'tensor')} changed"]
    if diff.relative_change:
        parts[0] += f", by {percent(diff.relative_change)} overall"
    counts = {"with NaNs or infinities": broken, "added": len(diff.added), "removed": len(diff.removed)}
    parts += [f"{count:,} {what}" for what, count in counts.items() if count]
    if recast := [change for change in diff.tensors if change.before_dtype != change.after_dtype]:
        kinds = {f"from {change.before_dtype} to {change.after_dtype}" for change in recast}
        parts.append(f"{len(recast):,} went {kinds.pop() if len(kinds) == 1 else 'to another dtype'}")
    return "; ".join(parts) + "."


def headline(cell: Cell) -> str:
    """Say in a few words what happened to a cell's tensors."""
    if not cell.changes:
        return "added" if cell.added else "removed"
    if len(cell.changes) == 1:
        return _headline(cell.changes[0])
    if broken := [change for change in cell.changes if not change.is_finite]:
        return f"{len(broken):,} of {len(cell.changes):,} tensors have NaNs or infinities"
    size = _headline(_most_changed(cell)) if cell.relative_change is None else percent(cell.relative_change)
    return f"{size} over {len(cell.changes):,} tensors"


def details(cell: Cell) -> list[str]:
    """Return the figures behind a cell. Of several tensors, they are those of the one that changed most."""
    lines = [
        f"Only {when}: {text.listing(names, most=2)}"
        for when, names in (("after", cell.added), ("before", cell.removed))
        if names
    ]
    if not cell.changes:
        return lines
    change = _most_changed(cell)
    if len(cell.changes) > 1:
        lines.append(f"Most changed: {change.name}, {_headline(change)}")
    shape = _arrow(text.shape(change.before_shape) or "scalar", text.shape(change.after_shape) or "scalar")
    stored = f"{shape} · {_arrow(change.before_dtype, change.after_dtype)}"
    if change.difference_norm is None:
        return [*lines, stored]
    lines.append(f"{stored} · {change.changed_values:,} of {text.plural(change.compared_values, 'value')} changed")
    norms = _arrow(f"{change.before_norm:.5g}", f"{change.after_norm:.5g}")
    lines.append(f"Norm {norms} · difference: norm {change.difference_norm:.4g}, max {change.max_difference:.3g}")
    if change.before_update or change.after_update:
        lines.append(
            f"Each adapter's update: {percent(change.before_update or 0)} → {percent(change.after_update or 0)}"
        )
    return lines


def settings(changes: Changes) -> Rows:
    return [(key, f"{_value(change.before)} → {_value(change.after)}") for key, change in changes.items()]


def config_sections(diff: Diff) -> Iterator[tuple[str, Rows]]:
    yield "Config", settings(diff.config)
    yield "Generation config", settings(diff.generation_config)
    if diff.adapter_config:
        yield "Adapter config", settings(diff.adapter_config)


def tokenizer(diff: Diff) -> Rows:
    rows = []
    for kind, tokens in diff.tokens.items():
        more = f" and {rest:,} more" if (rest := tokens.count - len(tokens.first)) else ""
        rows.append((f"{tokens.count:,} {kind}", " ".join(map(_value, tokens.first)) + more))
    return rows + settings(diff.tokenizer or {})


def if_empty(diff: Diff) -> str:
    """Return what to say of a tokenizer or a template for which no change is listed."""
    return "not compared" if diff.tokenizer is None else "unchanged"


def _headline(change: TensorChange) -> str:
    if not change.is_finite:
        return f"NaN or infinite values: {change.before_non_finite:,} before, {change.after_non_finite:,} after"
    if change.difference_norm is None:
        return f"{text.shape(change.before_shape)} → {text.shape(change.after_shape)}, so it cannot be compared"
    if change.relative_change is None:
        size = f"was all zeros, and now has a norm of {change.after_norm:.3g}"
    else:
        size = percent(change.relative_change) if change.relative_change else "unchanged"
    if change.before_shape != change.after_shape:
        return f"{size} in the rows that both have, of {change.before_shape[0]:,} → {change.after_shape[0]:,}"
    return size


def _most_changed(cell: Cell) -> TensorChange:
    return max(cell.changes, key=lambda one: (not one.is_finite, one.relative_change is None, one.relative_change or 0))


def _arrow(before: str, after: str) -> str:
    return before if before == after else f"{before} → {after}"


def _value(value: Any) -> str:
    if value is None:
        return "not set"
    written = json.dumps(value, ensure_ascii=False)
    return written if len(written) <= _LONGEST_VALUE else written[: _LONGEST_VALUE - 1] + "…"
