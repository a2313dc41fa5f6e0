"""Prints the result of `tpuchat compare`, for people and as JSON."""

import os
import shutil
from collections import defaultdict
from itertools import zip_longest

from rich.console import Console
from rich.text import Text

from tpuchat.cli import output
from tpuchat.protocol.records import Problem, Reply
from tpuchat.session.compare_prompts import LoadedSide, Pair, PromptComparison
from tpuchat.session.one_off import Outcome
from tpuchat.text import one_line, visible

_MARK = "▶"
_GAP = " │ "
_NARROWEST, _WIDEST = 30, 160


def print_differences(comparison: PromptComparison) -> None:
    """Print both outcomes of each prompt that did not get the same reply twice, and then the counts."""
    width = min(max(shutil.get_terminal_size().columns, _NARROWEST), _WIDEST)
    listed = [pair for pair in comparison.pairs if pair.differs or pair.problem]
    labels = [side.label for side in comparison.loaded_sides]
    if listed:
        _print_columns(labels, width)
    for pair in listed:
        output.report(f"── {pair.prompt.place}: {pair.verdict} ".ljust(width, "─"))
        output.report(f"> {one_line(pair.prompt.text, width - 2)}")
        _print_columns(_marked(pair), width)
        output.report()
    output.paragraph(" against ".join(labels))
    output.paragraph(f"{comparison.summary}.")
    if comparison.counts["different"]:
        output.paragraph(f"{_MARK} marks the first token that differs.")


def notices_of_replies(comparison: PromptComparison) -> list[str]:
    """Return each notice that came with the replies once, with the prompts that it is about."""
    places = defaultdict(list)
    for pair in comparison.pairs:
        for notice in pair.notices:
            places[notice].append(pair.prompt.place)
    return [f"{one_line(', '.join(where), 40).capitalize()}: {notice}" for notice, where in places.items()]


def as_json(comparison: PromptComparison) -> dict[str, object]:
    ours, theirs = map(_side_as_json, comparison.loaded_sides)
    prompts = [
        {
            "where": pair.prompt.where,
            "messages": pair.prompt.turns,
            "differs": None if pair.problem else pair.differs,
            "first_difference": pair.first_difference,
            "reply": _outcome_as_json(pair.outcomes[0]),
            "against": _outcome_as_json(pair.outcomes[1]),
        }
        for pair in comparison.pairs
    ]
    return {**ours, "against": theirs, **comparison.counts, "prompts": prompts}


def _side_as_json(side: LoadedSide) -> dict[str, object]:
    names = ("model", "revision", "adapter", "tokenizer", "device", "dtype", "quantize", "tp_size")
    setup = {name: getattr(side.setup, name) for name in names}
    return {"label": side.label, **setup, "sampled": side.is_sampled, "sampling": side.sampling}


def _outcome_as_json(outcome: Outcome) -> dict[str, object]:
    names = ("text", "reasoning", "token_ids", "finish_reason", "notices")
    if isinstance(outcome, Problem):
        return dict.fromkeys((*names, "seed")) | {"error": str(outcome)}
    return {name: getattr(outcome, name) for name in names} | {"seed": outcome.sampling.seed, "error": None}


def _marked(pair: Pair) -> list[str]:
    """Return the text of both outcomes, with a mark before the first token that differs."""
    texts, index = list(map(_text_of, pair.outcomes)), pair.first_difference
    if index is None:
        return texts
    replies = [outcome for outcome in pair.outcomes if isinstance(outcome, Reply)]
    tokens = [[token.text for token in reply.logprobs] for reply in replies]
    if all(side and reply.text in "".join(side) for reply, side in zip(replies, tokens, strict=True)):
        return ["".join([*side[:index], _MARK, *side[index:]]) for side in tokens]
    # The tokens do not spell the text, as when a character takes several, so mark the first character that differs.
    shared = len(os.path.commonprefix(texts))  # noqa: RUF071
    return [text[:shared] + _MARK + text[shared:] for text in texts]


def _text_of(outcome: Outcome) -> str:
    if isinstance(outcome, Problem):
        return f"Error: {outcome}"
    return "\n\n".join(filter(None, (outcome.reasoning, outcome.text)))


def _print_columns(texts: list[str], width: int) -> None:
    cells, console = (width - len(_GAP)) // 2, Console()
    columns = (Text(visible(text)).wrap(console, cells, tab_size=4) for text in texts)
    for left, right in zip_longest(*columns, fillvalue=Text()):
        output.report((left.plain + " " * (cells - left.cell_len) + _GAP + right.plain).rstrip())
