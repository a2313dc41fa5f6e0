"""Applies a request's template settings: which template, with which arguments, and whether it is to think."""

import json
from typing import Any, NamedTuple

from tpuchat.engine.text import thinking, tool_calls
from tpuchat.engine.text.jinja_template import ChatTemplate
from tpuchat.errors import BadInput, nearest
from tpuchat.protocol.messages import Generate
from tpuchat.protocol.options import Templating, Thinking


class Configured(NamedTuple):
    template: ChatTemplate | None  # None in completion mode.
    thinking: Thinking | None  # What the template's switch is set to. None if it is left alone.
    notices: list[str]


def configure(request: Generate, tokenizer: Any) -> Configured:
    """Return the template for this request.

    A setting that the template cannot honour gets a notice, or with `strict_templating` raises BadInput.
    """
    settings = request.templating
    if request.raw or not (request.template_source or tokenizer.chat_template):
        why = "--raw is set" if request.raw else "this model has no chat template"
        notices = [f"Completion mode: {why}, so it continues the text as typed."]
        return Configured(None, None, notices + _ignored_in_completion_mode(settings))

    name = f"The chat template {settings.chat_template}" if request.template_source else "The model's chat template"
    source = request.template_source or own_template(tokenizer, request.tools_json)
    template = ChatTemplate(tokenizer, source, name, settings.template_args)
    notices = _check_arguments(template, request.strict_templating)
    applied, thinking_notices = _set_thinking(template, request)
    if request.tools_json:
        tool_calls.add_tools_to(template, request.tools_json)
    return Configured(template, applied, notices + thinking_notices)


def _check_arguments(template: ChatTemplate, strict: bool) -> list[str]:
    """Return a notice for each argument that the template has no variable for."""
    notices = []
    for name in template.arguments:
        if name not in template.variables:
            hint = nearest(name, template.variables - {"messages", "add_generation_prompt"})
            if strict:
                fix = hint or "Leave it out."
                raise BadInput(f"The chat template has no variable {name}.", fix, about="template_args")
            notices.append(f"The chat template has no variable {name}, so that argument is ignored. {hint}".strip())
    return notices


def _set_thinking(template: ChatTemplate, request: Generate) -> tuple[Thinking | None, list[str]]:
    """Set the template's switch. Return what it is set to, and notices if that is not what was asked for."""
    if (wanted := request.templating.thinking) is None:
        return None, []
    choice = thinking.choose(template, wanted, [turn for turn in request.turns[:1] if turn.role == "system"])
    # A template that has only a switch honours every level by turning it on.
    is_honoured = choice.applied == wanted or (choice.applied == "on" and wanted != "off")
    if request.strict_templating and not is_honoured:
        fix = "Leave it out, since this model always reasons." if choice.applied else "It has no switch for that."
        raise BadInput(f"The chat template cannot set thinking to {wanted}.", fix, about="thinking")
    notices = [choice.notice] if choice.notice else []
    template.arguments = choice.arguments | template.arguments
    if outranking := [key for key, value in choice.arguments.items() if template.arguments[key] != value]:
        conflict = f"The template argument {outranking[0]} outranks thinking {wanted}."
        if request.strict_templating:
            raise BadInput(conflict, "Give only one of them.", about="thinking")
        notices.append(conflict)
    return None if outranking else choice.applied, notices


def own_template(tokenizer: Any, tools: str | None = None) -> str:
    """Return the source of the tokenizer's template. Of several, that is the one for tools or else the default."""
    try:
        return str(tokenizer.get_chat_template(tools=json.loads(tools) if tools else None))
    except ValueError as error:
        cause = f"The model has the chat templates {', '.join(tokenizer.chat_template)}, and none is the default."
        raise BadInput(cause, "Give one of them with --chat-template FILE.") from error


def _ignored_in_completion_mode(settings: Templating) -> list[str]:
    given = [name for name in settings.__struct_fields__ if getattr(settings, name)]
    return [f"Completion mode uses no template, so it ignores {' and '.join(given)}."] if given else []
