"""Pairs the names of two sets of weights, which may differ in their prefixes."""

import re
from collections import Counter
from collections.abc import Collection

# transformers has moved the text model between these in multimodal models, and a bare model's keys lack them.
_CONTAINERS = re.compile(r"^((model|language_model)\.)+")


def pair(names: Collection[str], others: Collection[str]) -> dict[str, str]:
    """Return the name among `others` for each of `names` that has one."""
    pairs = {name: name for name in names if name in others}
    own_stems = {_CONTAINERS.sub("", name): name for name in names if name not in pairs}
    other_stems = {_CONTAINERS.sub("", name): name for name in others if name not in pairs}
    # The right prefix is the one that pairs most of a side's names. Another, such as a vision tower's, may pair a few.
    least = min(len(names), len(others)) / 2
    own_stems = _without_extra_prefix(own_stems, other_stems, least)
    other_stems = _without_extra_prefix(other_stems, own_stems, least)
    return pairs | {name: other_stems[stem] for stem, name in own_stems.items() if stem in other_stems}


def _without_extra_prefix(by_stem: dict[str, str], others: Collection[str], least: float) -> dict[str, str]:
    """Drop a prefix such as `transformer.` from the stems, if that makes more than `least` of them match."""
    votes = Counter(
        stem[: dot.end()]
        for stem in by_stem
        if stem not in others
        for dot in re.finditer(r"\.", stem)
        if stem[dot.end() :] in others
    )
    prefix = next((prefix for prefix, count in votes.most_common(1) if count > least), "")
    return {stem.removeprefix(prefix): name for stem, name in by_stem.items()}
