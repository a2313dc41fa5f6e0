"""Changes a conversation as little as its template requires, and makes sure that no message is left out."""

from itertools import groupby

from msgspec.structs import replace

from tpuchat.engine.text.jinja_template import ChatTemplate
from tpuchat.errors import BadInput, summarize
from tpuchat.protocol.records import Turn

# Digits come through a template that escapes text or changes its case.
_START_MARK, _END_MARK, _CALL_MARK = "70415", "70416", "70417"
_MUST_BE_KEPT = {
    "user": "a message of yours",
    "system": "the system prompt",
    "call": "a tool call",
    "tool": "a tool's result",
}


def acceptable(template: ChatTemplate, turns: list[Turn], for_reply: bool = True) -> tuple[list[Turn], str, list[str]]:
    """Return turns that the template renders in full, their text, and notices of what had to change."""
    refusals, uses_tools = [], any(turn.tool_calls or turn.role == "tool" for turn in turns)
    for workarounds in ((), (_alternate,), (_fold_system,), (_fold_system, _alternate)):
        if uses_tools and _alternate in workarounds:  # Merging turns would separate the calls from their results.
            continue
        changed = turns
        for workaround in workarounds:
            changed = workaround(changed)
        try:
            text, left_out = template.render(changed, for_reply), _left_out(template, changed, for_reply)
        except Exception as error:  # A template is a program, and can raise anything.
            refusals.append(f"refuses this conversation: {summarize(error, 200)}")
            continue
        if left_out <= {"assistant"}:
            notices = [_NOTICES[workaround] for workaround in workarounds]
            return changed, text, notices + (["The chat template leaves an earlier reply out."] if left_out else [])
        what = next(words for kind, words in _MUST_BE_KEPT.items() if kind in left_out)
        refusals.append(f"leaves {what} out of the prompt, in whole or in part.")
    fix = "Try a new chat, another template with --chat-template, or --raw."
    if uses_tools:
        fix = "Use a model that was trained to call tools, or give a template for them with --chat-template FILE."
    raise BadInput(f"{template.name} {refusals[0]}", fix)


def _left_out(template: ChatTemplate, turns: list[Turn], for_reply: bool) -> set[str]:
    """Render the turns with a number at each end of each. Return the roles that lose one, and "call" if a call does.

    Looking for the words themselves would not do: a template may escape them, and short ones occur by chance.
    """
    marked = []
    marks: dict[tuple[str, str], str] = {}
    for index, turn in enumerate(turns):
        if turn.content:
            # An answer gets none at its start, since templates are meant to cut reasoning away there.
            start, end = "" if turn.role == "assistant" else f"{_START_MARK}{index:07}", f"{_END_MARK}{index:07}"
            marks[start, end] = turn.role
            turn = replace(turn, content=f"{start}{turn.content}{end}")
        if turn.tool_calls:
            names = [f"{_CALL_MARK}{index:07}{number:07}" for number in range(len(turn.tool_calls))]
            marks |= {("", name): "call" for name in names}
            calls = (replace(call, name=name) for call, name in zip(turn.tool_calls, names, strict=True))
            turn = replace(turn, tool_calls=tuple(calls))
        marked.append(turn)
    text = template.render(marked, for_reply)
    return {role for (start, end), role in marks.items() if start not in text or end not in text}


def _alternate(turns: list[Turn]) -> list[Turn]:
    """Make the roles alternate, starting with the user."""
    merged = [_merge(list(run)) for _, run in groupby(turns, key=lambda turn: turn.role)]
    first = 1 if merged[0].role == "system" else 0
    if merged[first:] and merged[first].role == "assistant":
        merged.insert(first, Turn("user", ""))
    return merged


def _merge(run: list[Turn]) -> Turn:
    reasoning = "\n\n".join(turn.reasoning for turn in run if turn.reasoning)
    return Turn(run[0].role, "\n\n".join(turn.content for turn in run), reasoning, cut_short=run[-1].cut_short)


def _fold_system(turns: list[Turn]) -> list[Turn]:
    """Move the system prompt into the first user message."""
    system = [turn.content for turn in turns if turn.role == "system"]
    rest = [turn for turn in turns if turn.role != "system"]
    if system and rest and rest[0].role == "user":
        system.append(rest.pop(0).content)
    return [Turn("user", "\n\n".join(system)), *rest] if system else rest


_NOTICES = {
    _alternate: "This model's template needs roles to alternate, so neighbouring messages of one role were joined.",
    _fold_system: "This model's template has no system role, so the system prompt leads the first message.",
}
