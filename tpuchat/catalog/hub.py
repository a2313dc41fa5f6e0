"""Makes requests to the Hugging Face Hub, and explains its errors in plain words."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlencode

from msgspec import Struct

from tpuchat.errors import BadInput, Failure, summarize

TIMEOUT_SECONDS = 10


class Unreachable(Failure):
    """The Hub gave no usable answer, so the caller may fall back to the local cache."""


class Listing(Struct, frozen=True):
    """One result of a search on the Hub."""

    id: str
    downloads: int | None
    parameters: int | None
    gated: bool


@contextmanager
def translate_errors(model: str) -> Iterator[None]:
    """Turn Hub, network and disk errors in the block into a Failure with a cause and a fix."""
    import httpx2
    from huggingface_hub import errors

    log_in = "run `hf auth login` or set HF_TOKEN"
    try:
        yield
    except errors.GatedRepoError as error:
        fix = f"Accept its terms at https://huggingface.co/{model}, then {log_in}."
        raise BadInput(f"{model} is gated, and you have no access to it yet.", fix) from error
    except errors.RevisionNotFoundError as error:
        raise BadInput(f"{model} has no such revision.", "Check --revision against its branches and tags.") from error
    except errors.HFValidationError as error:
        fix = "Give a Hub id such as Qwen/Qwen3-0.6B, or the path of a model's folder."
        raise BadInput(f"{model!r} is neither a folder nor a Hub id.", fix) from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status == 429:
            raise Unreachable("The Hub is limiting your requests.", f"Wait a few minutes, or {log_in}.") from error
        if status in (401, 403, 404):
            fix = f"Check the spelling. If it is private, {log_in}."
            raise BadInput(f"The Hub has no model {model} that you can read (HTTP {status}).", fix) from error
        raise Unreachable(f"The Hub answered with HTTP {status}.", "Try again in a while.") from error
    except errors.OfflineModeIsEnabled as error:
        raise Unreachable("HF_HUB_OFFLINE is set, so the Hub was not asked.", "Unset it to download.") from error
    except (httpx2.HTTPError, errors.LocalEntryNotFoundError) as error:
        cause = f"Cannot reach the Hub: {summarize(error, 160)}"
        raise Unreachable(cause, "Check the network, and HF_ENDPOINT if it is set.") from error
    except OSError as error:
        fix = "Free some space, or set HF_HOME to a larger disk." if error.errno == errno.ENOSPC else "Try again."
        raise Failure(f"Cannot download {model}: {summarize(error)}", fix) from error


def search(text: str, limit: int = 40) -> list[Listing]:
    """Search the Hub for text-generation models, most downloaded first.

    This avoids `HfApi.list_models`, which silently retries for half a minute on a dead network or a rate limit.
    """
    from huggingface_hub import ModelInfo, constants, get_session
    from huggingface_hub.utils._headers import build_hf_headers
    from huggingface_hub.utils._http import hf_raise_for_status

    query = {"search": text, "pipeline_tag": "text-generation", "sort": "downloads", "limit": limit}
    url = f"{constants.ENDPOINT}/api/models?{urlencode(query)}&expand=downloads&expand=gated&expand=safetensors"
    found: list[ModelInfo] = []
    try:
        with translate_errors(text):
            while url and len(found) < limit:
                response = get_session().get(url, headers=build_hf_headers(), timeout=TIMEOUT_SECONDS)
                hf_raise_for_status(response)
                found += [ModelInfo(**entry) for entry in response.json()]  # type: ignore[no-untyped-call]
                url = response.links.get("next", {}).get("url", "")
    except (BadInput, ValueError, TypeError, KeyError) as error:
        raise Failure("This Hub endpoint offers no search.", "Type a model's whole id instead.") from error
    return [
        Listing(info.id, info.downloads, info.safetensors.total if info.safetensors else None, bool(info.gated))
        for info in found[:limit]
    ]


def read_range(model: str, commit: str | None, name: str, start: int, length: int) -> bytes:
    """Download part of a file. If a mirror ignores the Range header, stop reading as soon as that part has arrived."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils._headers import build_hf_headers
    from huggingface_hub.utils._http import hf_raise_for_status

    headers = build_hf_headers() | {"Range": f"bytes={start}-{start + max(length, 1) - 1}"}
    url = hf_hub_url(model, name, revision=commit)
    with (
        translate_errors(model),
        get_session().stream("GET", url, headers=headers, timeout=6 * TIMEOUT_SECONDS) as response,
    ):
        hf_raise_for_status(response)
        skip = 0 if response.status_code == 206 else start
        data = bytearray()
        for chunk in response.iter_bytes():
            data += chunk
            if len(data) >= skip + length:
                break
        return bytes(data[skip : skip + length])
