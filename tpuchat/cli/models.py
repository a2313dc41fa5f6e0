"""`tpuchat models` lists, searches for, downloads and deletes models."""

import os
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from tpuchat import text
from tpuchat.catalog import local
from tpuchat.catalog.download import fetch_weights
from tpuchat.catalog.locate import locate
from tpuchat.catalog.search import search_hub
from tpuchat.cli import arguments, flags, output
from tpuchat.config.settings import Settings, model_key
from tpuchat.engine.backends.autoload import load_backend_only_for
from tpuchat.errors import Failure
from tpuchat.protocol.description import LocalModel
from tpuchat.protocol.options import EngineOptions
from tpuchat.session.wording import describe_fit
from tpuchat.store.history import History


@click.group("models")
def command() -> None:
    """Manage the models on this host, and find others on the Hub."""


@command.command("list")
@output.json_flag
@flags.for_settings("device", "dtype", "context")
def list_models(as_json: bool, **options: Any) -> None:
    """List the downloaded models and those in folders, and how many chips each needs."""
    settings = flags.to_settings(options)
    models = local.find(_known_folders(settings))
    if models:
        with output.library_noise_logged():
            models = _with_fit(models, settings.engine)
    if as_json:
        output.print_json(models)
    elif models:
        output.print_table((model.model, text.size(model.bytes), describe_fit(model)) for model in models)
    else:
        output.note("No models yet. `tpuchat models search TEXT` finds some.")


@command.command()
@click.argument("words", metavar="TEXT", type=arguments.name)
@output.json_flag
def search(words: str, as_json: bool) -> None:
    """Search the Hub for models that write text, the most downloaded first."""
    found = search_hub(words)
    if as_json:
        output.print_json(found)
    elif found:
        output.print_table(
            (listing.id, text.count(listing.parameters) if listing.parameters else "", "gated" if listing.gated else "")
            for listing in found
        )
    else:
        output.note("No models match.")


@command.command()
@click.argument("model", type=arguments.name)
@click.option("--revision", type=arguments.name, help="A branch, tag or commit")
@output.json_flag
def download(model: str, revision: str | None, as_json: bool) -> None:
    """Download the files that are needed to load a model. A second run keeps the finished ones."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    last_percent = -1

    def show(done: int, total: int) -> None:
        nonlocal last_percent
        percent = 100 * done // max(total, 1)
        if percent != last_percent:
            last_percent = percent
            line = f"Downloading {text.size(done)} of {text.size(total)}, {percent}%"
            (output.progress if sys.stderr.isatty() else output.note)(line)

    source = locate(model_key(model), revision)
    fetch_weights(source, show)
    if source.cached_notice:
        output.note(source.cached_notice)
    output.progress("")
    if as_json:
        output.print_json({"model": source.name, "revision": source.commit, "path": str(source.folder)})
    else:
        output.report(str(source.folder))


@command.command()
@click.argument("model", type=arguments.name)
@click.option("--yes", is_flag=True, help="Do not ask first")
@output.json_flag
def delete(model: str, yes: bool, as_json: bool) -> None:
    """Delete a model from the Hub's cache, or the local copy of one in a bucket."""
    if not yes:
        click.confirm(text.visible(local.deletion_question(model_key(model))), abort=True, err=True)
    freed = local.delete(model_key(model))
    if as_json:
        output.print_json({"deleted": model, "freed_bytes": freed})
    else:
        output.report(f"Freed {text.size(freed)}.")


def _known_folders(settings: Settings) -> list[str]:
    """Return the model folders that the settings or the saved chats mention."""
    names = [settings.engine.model or "", *settings.by_model]
    with suppress(Failure), closing(History()) as history:
        names += history.models()
    return [name for name in names if Path(name).is_absolute()]


def _with_fit(models: list[LocalModel], wanted: EngineOptions) -> list[LocalModel]:
    """Run the planner for each model, and record whether it fits and on how many chips. Refused ones go last."""
    load_backend_only_for(wanted.device)
    from tpuchat.engine.backends import detect
    from tpuchat.engine.loading import load_plan

    general = EngineOptions(device=wanted.device, dtype=wanted.dtype, context=wanted.context, hosts=wanted.hosts)

    def plan_for(model: LocalModel) -> LocalModel:
        try:
            plan = load_plan.prepare(replace(general, model=model.path), detect.find_hardware(general)[1]).plan
        except Failure as failure:
            return replace(model, problem=failure.problem.cause.replace(model.path, "It"))
        if plan.obstacle:
            return replace(model, problem=plan.obstacle.cause.replace(model.path, "It"))
        return replace(model, fits=plan.fits, tp_size=plan.tp_size if plan.fits else None)

    return sorted(map(plan_for, models), key=lambda model: bool(model.problem))
