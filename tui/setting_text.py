"""The groups, rows and explanations of the Settings screen."""

from textual.content import Content

from tpuchat.config.fields import Field
from tpuchat.protocol.options import EngineOptions
from tpuchat.session.setting_sources import Source, Sourced
from tpuchat.text import one_line
from tpuchat.tui.paint import MUTED, columns, plain

# Every setting is here but tp_rules, which the Sharding screen edits.
GROUPS = {
    "Sampling": ("temperature", "top_k", "top_p", "min_p", "seed"),
    "Penalties": ("repetition_penalty", "presence_penalty", "frequency_penalty"),
    "Replies": ("max_new_tokens", "stop", "logprobs", "drafting", "beams", "watermark", "watermark_keys"),
    "Prompt and format": ("system", "thinking", "raw", "chat_template", "template_args", "json_schema"),
    "Model": ("model", "revision", "adapter", "tokenizer", "dtype", "quantize", "context", "trust_remote_code"),
    "Hardware": ("device", "tp", "compile", "fast_path", "kernels", "hosts", "port", "join_timeout"),
    "App": ("theme", "keep_warm_minutes"),
}
_RELOADS = "a change loads the model again"
_WHEN_EMPTY = {
    "seed": "random",
    "max_new_tokens": "no limit",
    "thinking": "up to the template",
    "chat_template": "the model's own",
    "tokenizer": "the model's own",
    "watermark_keys": "public keys",
    "context": "auto",
    "revision": "latest",
    **dict.fromkeys(("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "model"), "known once loaded"),
}
_SOURCE_STYLES = {
    Source.MODEL_SECTION: "$text-success",
    Source.TOP_LEVEL: "$text-success",
    Source.MODEL: "$text-secondary",
    Source.DEFAULT: MUTED,
}
_ORIGINS = {
    Source.INHERITED: "carried over from a chat, a running engine or an earlier config",
    Source.MODEL: "the model's generation config",
}
_NAME_WIDTH, _SOURCE_WIDTH, _VALUE_WIDTH = 22, 22, 26
_LEAST_WIDTH_FOR_DESCRIPTIONS = 104


def column_titles(width: int) -> Content:
    return columns(("  Setting", "Value", "Comes from", "What it does"), _widths(width)).stylize(MUTED)


def group_heading(group: str, width: int) -> Content:
    note = f"({_RELOADS}) " if group in ("Model", "Hardware") else ""
    heading = plain(f"{group} ", "bold $text-primary") + plain(note, MUTED)
    return (heading + plain("─" * max(width - heading.cell_length, 0), "$panel")).truncate(width)


def row(setting: Sourced, width: int) -> Content:
    widths, text = _widths(width), setting.shown(setting.value)
    if text.startswith("/") and setting.field.name != "system" and len(text) >= widths[1]:
        text = "…" + text[2 - widths[1] :]  # The end of a path says more than its start.
    value = plain(one_line(text, 200), "bold" if setting.is_given else "") if text else plain(_empty(setting), MUTED)
    if setting.outcome:
        value = plain(f"{text or _WHEN_EMPTY.get(setting.field.name, 'auto')}: ", MUTED) + plain(setting.outcome)
    name = plain("● " if setting.is_unsaved else "  ", "$text-warning") + plain(setting.field.name)
    source = plain(setting.source.value, _source_style(setting.source))
    return columns((name, value, source, plain(setting.field.description, MUTED)), widths)


def about(field: Field) -> str:
    """Say what a setting does, which values it takes, and when a change applies."""
    sentences = [f"{field.description}."]
    if not field.is_switch and field.expects != "text":
        sentences.append(f"Give {field.expects}.")
    if field.name == "adapter":
        sentences.append(f"On several chips, {_RELOADS}.")
    elif field.owner is EngineOptions:
        sentences.append(f"{_RELOADS.capitalize()}.")
    elif field.name == "keep_warm_minutes":
        sentences.append("It applies from the next start.")
    return " ".join(sentences)


def explanation(setting: Sourced) -> list[Content]:
    """Return paragraphs that say what a setting does, and which other values its own replaces."""

    def described(source: Source, style: str) -> Content:
        value = one_line(setting.shown(setting.layers[source]), 40) or _empty(setting)
        return plain(value, style) + plain(f" ({_ORIGINS.get(source, source.value)})", _source_style(source))

    line = plain("Now ") + described(setting.source, "bold")
    if replaced := [described(source, "") for source, value in setting.layers.items() if value != setting.value]:
        line += plain(", in place of ") + plain(" and ").join(replaced)
    if setting.is_unsaved:
        line += plain("  ● Not saved", "$text-warning")
    return [plain(about(setting.field)), line]


def _empty(setting: Sourced) -> str:
    return _WHEN_EMPTY.get(setting.field.name, "none")


def _source_style(source: Source) -> str:
    return _SOURCE_STYLES.get(source, "$text-warning")


def _widths(width: int) -> tuple[int, ...]:
    if width >= _LEAST_WIDTH_FOR_DESCRIPTIONS:
        return _NAME_WIDTH, _VALUE_WIDTH, _SOURCE_WIDTH, width - _NAME_WIDTH - _VALUE_WIDTH - _SOURCE_WIDTH + 1
    if width >= _NAME_WIDTH + _SOURCE_WIDTH + 10:
        return _NAME_WIDTH, width - _NAME_WIDTH - _SOURCE_WIDTH, _SOURCE_WIDTH
    return max(width * 3 // 5, 2), max(width * 2 // 5, 2)
