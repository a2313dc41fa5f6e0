"""Searches the Hub for models that can write text."""

import time

from msgspec import Struct

from tpuchat.catalog import hub
from tpuchat.catalog.remote import Unreachable
from tpuchat.catalog.threads import map_in_threads
from tpuchat.errors import BadInput, Failure

# A chat model that can also take images or audio has one of the last two tags instead of the first.
_TASKS = ("text-generation", "image-text-to-text", "any-to-any")


class Listing(Struct, frozen=True):
    """One result of a search on the Hub."""

    id: str
    downloads: int | None
    parameters: int | None
    gated: bool


def search_hub(text: str, limit: int = 40) -> list[Listing]:
    """Return the models whose id matches `text`, most downloaded first."""
    from huggingface_hub import HfApi

    def for_task(task: str) -> list[Listing]:
        models = HfApi().list_models(
            search=text, pipeline_tag=task, sort="downloads", limit=limit, expand=["downloads", "gated", "safetensors"]
        )
        return [
            Listing(info.id, info.downloads, info.safetensors.total if info.safetensors else None, bool(info.gated))
            for info in models
        ]

    def give_up_when_late() -> None:
        if time.monotonic() > deadline:
            raise Unreachable("The Hub did not finish the search in time.", "Try again in a while.")

    try:
        with hub.translate_errors(text):
            _require_answer()
            deadline = time.monotonic() + hub.TIMEOUT_SECONDS
            by_task = map_in_threads(for_task, _TASKS, while_waiting=give_up_when_late)
    except BadInput as error:
        fix = "Type a model's whole id instead, and check HF_TOKEN if it is set."
        raise Failure("This Hub endpoint offers no search, or refuses it to you.", fix) from error
    found = {listing.id: listing for listings in by_task for listing in listings}
    return sorted(found.values(), key=lambda listing: -(listing.downloads or 0))[:limit]


def _require_answer() -> None:
    """Ask once without retrying, since `list_models` retries for half a minute on a dead network or a rate limit."""
    from huggingface_hub import constants, get_session, hf_raise_for_status
    from huggingface_hub.utils import build_hf_headers

    url = f"{constants.ENDPOINT}/api/models?limit=1"
    hf_raise_for_status(get_session().get(url, headers=build_hf_headers(), timeout=hub.TIMEOUT_SECONDS))
