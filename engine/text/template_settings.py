"""Applies a request's template settings: which template, with which arguments, and whether it is to think."""

from typing import Any, NamedTuple

from tpuchat.engine.text import thinking
from tpuchat.engine.text.jinja_template import ChatTemplate
from tpuchat.errors import BadInput, nearest
from tpuchat.protocol.messages import Generate
from tpuchat.protocol.options import Templating, Thinking


class Configured(NamedTuple):
    template: ChatTemplate | None  # None in completion mode.
    thinking: Thinking | None  # What the template's switch is set to. None if it is left alone.
    notices: list[str]


def configure(request: Generate, tokenizer: Any) -> Configured:
    """Return the template for this request, with a notice for each setting that it cannot honour."""
    settings = request.templating
    if request.raw or not (request.template_source or tokenizer.chat_template):
        why = "--raw is set" if request.raw else "this model has no chat template"
        notices = [f"Completion mode: {why}, so it continues the text as typed."]
        return Configured(None, None, notices + _ignored_in_completion_mode(settings))

    name = f"The chat template {settings.chat_template}" if request.template_source else "The model's chat template"
    template = ChatTemplate(tokenizer, request.template_source or own_template(tokenizer), name, settings.template_args)
    notices = [_no_such_variable(key, template) for key in settings.template_args if key not in template.variables]
    if settings.thinking is None:
        return Configured(template, None, notices)

    choice = thinking.choose(template, settings.thinking, [turn for turn in request.turns[:1] if turn.role == "system"])
    notices += [choice.notice] if choice.notice else []
    template.arguments = choice.arguments | template.arguments
    if outranking := [key for key, value in choice.arguments.items() if template.arguments[key] != value]:
        notices.append(f"The template argument {outranking[0]} outranks thinking {settings.thinking}.")
    return Configured(template, None if outranking else choice.applied, notices)


def own_template(tokenizer: Any) -> str:
    """Return the source of the tokenizer's template, or of its default one if it has several."""
    try:
        return str(tokenizer.get_chat_template())
    except ValueError as error:
        cause = f"The model has the chat templates {', '.join(tokenizer.chat_template)}, and none is the default."
        raise BadInput(cause, "Give one of them with --chat-template FILE.") from error


def _no_such_variable(name: str, template: ChatTemplate) -> str:
    hint = nearest(name, template.variables - {"messages", "add_generation_prompt"})
    return f"The chat template has no variable {name}, so that argument is ignored. {hint}".strip()


def _ignored_in_completion_mode(settings: Templating) -> list[str]:
    given = [name for name in settings.__struct_fields__ if getattr(settings, name)]
    return [f"Completion mode uses no template, so it ignores {' and '.join(given)}."] if given else []
