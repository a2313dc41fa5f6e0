"""`tpuchat inspect` describes a model without loading its weights."""

from typing import Any

import click
from msgspec.structs import asdict

from tpuchat.cli import flags, output
from tpuchat.engine.backends.autoload import load_backend_only_for
from tpuchat.protocol.description import Description
from tpuchat.session.wording import adapter_tensors, describe_adapter, describe_model
from tpuchat.text import shape


@click.command("inspect")
@click.argument("model")
@output.json_flag
@flags.for_settings("revision", "trust_remote_code", "adapter", "tp", "tp_rules")
def command(as_json: bool, **options: Any) -> None:
    """Show architecture, tensors and tokenizer. Needs no weights."""
    engine_options = flags.to_settings(options).engine
    load_backend_only_for("cpu")
    with output.library_noise_logged():
        from tpuchat.engine.inspect.summary import describe

        description, tensors = describe(engine_options)
    for notice in description.notices:
        output.note(notice)
    if as_json:
        output.print_json(asdict(description) | {"tensors": tensors})
    else:
        _print(description)


def _print(description: Description) -> None:
    if adapter := description.adapter:
        output.print_table(describe_adapter(adapter, description.parameters))
        output.report()
        output.print_table([("TENSOR", "SHAPE", "DTYPE", "COUNT"), *adapter_tensors(adapter)])
        output.report()
    output.print_table(describe_model(description))
    output.report()
    total = description.stored_elements
    rows = [
        (
            "  " * module.depth + module.label + (f" ×{module.repeats}" if "*" in module.label else ""),
            shape(module.shape or []),
            module.dtype,
            f"{module.elements / total:.1%}",
            module.style,
            shape(module.shard_shape or []) if module.style else "",
        )
        for module in description.modules
    ]
    output.print_table([("MODULE", "SHAPE", "DTYPE", "SHARE", "TP STYLE", f"SHARD OF {description.tp_size}"), *rows])
