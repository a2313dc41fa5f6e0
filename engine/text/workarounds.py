"""Changes a conversation as little as its template requires, and makes sure that no message is left out."""

from itertools import groupby

from msgspec.structs import replace

from tpuchat.engine.text.jinja_template import ChatTemplate
from tpuchat.errors import BadInput, summarize
from tpuchat.protocol.records import Role, Turn

_START_MARK, _END_MARK = "70415", "70416"  # Digits come through a template that escapes text or changes its case.


def acceptable(template: ChatTemplate, turns: list[Turn], for_reply: bool = True) -> tuple[list[Turn], str, list[str]]:
    """Return turns that the template renders in full, their text, and notices of what had to change."""
    refusals = []
    for workarounds in ((), (_alternate,), (_fold_system,), (_fold_system, _alternate)):
        changed = turns
        for workaround in workarounds:
            changed = workaround(changed)
        try:
            text, left_out = template.render(changed, for_reply), _roles_left_out(template, changed, for_reply)
        except Exception as error:  # A template is a program, and can raise anything.
            refusals.append(f"refuses this conversation: {summarize(error, 200)}")
            continue
        if left_out <= {"assistant"}:
            notices = [_NOTICES[workaround] for workaround in workarounds]
            return changed, text, notices + (["The chat template leaves an earlier reply out."] if left_out else [])
        what = "a message of yours" if "user" in left_out else "the system prompt"
        refusals.append(f"leaves {what} out of the prompt, in whole or in part.")
    raise BadInput(f"{template.name} {refusals[0]}", "Try a new chat, another template with --chat-template, or --raw.")


def _roles_left_out(template: ChatTemplate, turns: list[Turn], for_reply: bool) -> set[Role]:
    """Render the turns with a number at each end of each, and return the roles of those that lose one.

    Looking for the words themselves would not do: a template may escape them, and short ones occur by chance.
    """
    marked, marks = [], {}
    for index, turn in enumerate(turns):
        if turn.content:
            # An answer gets none at its start, since templates are meant to cut reasoning away there.
            start, end = "" if turn.role == "assistant" else f"{_START_MARK}{index:07}", f"{_END_MARK}{index:07}"
            marks[start, end] = turn.role
            turn = replace(turn, content=f"{start}{turn.content}{end}")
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
