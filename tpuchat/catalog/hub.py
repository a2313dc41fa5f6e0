"""Explains what goes wrong on the way to the Hugging Face Hub, in plain words."""

import errno
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tpuchat.catalog.cached_repo import CachedRepo
from tpuchat.catalog.remote import Unreachable
from tpuchat.errors import BadInput, Failure, pip, summarize

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10
LOG_IN = "run `hf auth login` or set HF_TOKEN"
_PROXY_VARIABLES = ("ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY")
_CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR")


def cache_of(repo: str) -> CachedRepo:
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE).expanduser().resolve() / f"models--{repo.replace('/', '--')}"
    return CachedRepo(folder, "HF_HUB_CACHE" if "HF_HUB_CACHE" in os.environ else "HF_HOME")


def proxy_variables() -> list[str]:
    """Return the names of the proxy variables that are set. Their values may hold passwords, and are never shown."""
    return [name for name, value in sorted(os.environ.items()) if value and name.upper() in _PROXY_VARIABLES]


class NoClient(Unreachable):
    """The environment has a setting with which no HTTP client can be made. `command` is the shortest cure."""

    def __init__(self, cause: str, fix: str, command: str) -> None:
        super().__init__(cause, fix)
        self.command = command


def require_client() -> None:
    """Raise NoClient if the proxy or certificate variables keep huggingface_hub from making any request."""
    from huggingface_hub import get_session

    try:
        get_session()
    except ImportError as error:
        names = [name for name in proxy_variables() if os.environ[name].lower().startswith("socks")]
        cause = f"{' and '.join(names) or 'The system'} names a SOCKS proxy, which needs the socksio package."
        install = pip("install", "socksio")
        raise NoClient(cause, f"Unset it, or install the package with: {install}", install) from error
    except OSError as error:
        names = [name for name in _CERTIFICATE_VARIABLES if name in os.environ] or list(_CERTIFICATE_VARIABLES)
        cause = f"The certificates in {' or '.join(names)} cannot be read: {summarize(error, 120)}"
        raise NoClient(cause, "Correct the path, or unset it.", f"unset {' '.join(names)}") from error
    except Exception:
        names = proxy_variables() + [name for name in os.environ if name.upper() == "NO_PROXY"]
        cause = f"The proxy setting in {' or '.join(names) or 'the system'} is not valid."
        fix = "Give a URL that starts with http://, https:// or socks5://, or unset it."
        raise NoClient(cause, fix, f"unset {' '.join(names or _PROXY_VARIABLES)}") from None


@contextmanager
def translate_errors(model: str) -> Iterator[None]:
    """Turn any error of the requests and cache writes in the block into a Failure with a cause and a fix."""
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        raise Unreachable("HF_HUB_OFFLINE is set, so the Hub was not asked.", "Unset it to download.")
    require_client()
    try:
        yield
    except Failure:
        raise
    except Exception as error:
        raise _explain(error, model) from error


def _explain(error: Exception, model: str) -> Failure:
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx

    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__  # The library wraps the failed request in this.
    check_route = f"Check {', '.join(['the network', *proxy_variables()])}, and HF_ENDPOINT if it is set."
    if isinstance(error, errors.GatedRepoError):
        fix = f"Accept its terms at https://huggingface.co/{model}, then {LOG_IN}."
        return BadInput(f"{model} is gated, and you have no access to it yet.", fix)
    if isinstance(error, errors.RevisionNotFoundError):
        return BadInput(f"{model} has no such revision.", "Check --revision against its branches and tags.")
    if isinstance(error, errors.HfHubHTTPError):
        return _explain_status(error.response.status_code, model)
    if isinstance(error, httpx.HTTPError | httpx.InvalidURL):
        return Unreachable(f"Cannot reach the Hub: {summarize(error, 160)}", check_route)
    if isinstance(error, OSError) and error.errno in errno.errorcode:
        return cache_of(model).write_failure(error)
    # A proxy or a mirror can answer with anything, and the library then fails in as many ways.
    log.info("The Hub's answer about %s cannot be used", model, exc_info=error)
    is_not_json = isinstance(error, json.JSONDecodeError)
    detail = "it is not JSON, and may be a proxy's web page." if is_not_json else summarize(error, 160)
    return Unreachable(f"The Hub's answer cannot be used: {detail}", check_route)


def _explain_status(status: int, model: str) -> Failure:
    if status == 429:
        return Unreachable("The Hub is limiting your requests.", f"Wait a few minutes, or {LOG_IN}.")
    if status in (401, 403, 404):
        fix = f"Check the spelling, or the path if you meant a folder. If the model is private, {LOG_IN}."
        return BadInput(f"The Hub has no model {model} that you can read (HTTP {status}).", fix)
    return Unreachable(f"The Hub answered with HTTP {status}.", "Try again in a while.")
