"""Makes requests to Google Cloud Storage through gcsfs, and explains its errors in plain words."""

import importlib.util
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from tpuchat.catalog.remote import Unreachable
from tpuchat.catalog.threads import map_in_threads
from tpuchat.errors import BadInput, Failure, install_hint, summarize

SCHEME = "gs://"
TIMEOUT_SECONDS = 10  # For a listing, with its retries.
_BUCKET_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{1,221}")
_MOST_SUBFOLDERS = 200
_MOST_IN_A_SUBFOLDER = 1000
_LONGEST_NAME = 255
_RANGES_AT_ONCE = 4
_CHECK_ROUTE = "Check the network, and HTTPS_PROXY and STORAGE_EMULATOR_HOST if they are set."

Object = dict[str, Any]  # An object's metadata, as the storage API gives it.


def is_url(name: str) -> bool:
    return name.startswith(SCHEME)


def require_valid(url: str) -> None:
    bucket, *parts = url.removeprefix(SCHEME).split("/")
    if not (_BUCKET_NAME.fullmatch(bucket) and all(map(_is_file_name, parts))):
        raise BadInput(f"{url!r} is not a folder in a bucket.", "Give it as gs://BUCKET/PATH.")


def list_folder(url: str) -> dict[str, Object]:
    """Return the objects in a folder and in its direct subfolders, by their paths in it.

    An object's name can be any text. One that could not be a file inside a local folder is left out.
    """
    root = url.removeprefix(SCHEME)

    def entries(folder: str, limit: int | None = None) -> dict[str, Object]:
        found = _client().ls(folder, detail=True, max_results=limit, timeout=TIMEOUT_SECONDS)
        named = {entry["name"].removeprefix(f"{folder}/"): entry for entry in found if entry["name"] != folder}
        return {name: entry for name, entry in named.items() if _is_file_name(name)}

    def inside(subfolder: str) -> dict[str, Object]:
        try:
            found = entries(f"{root}/{subfolder}", _MOST_IN_A_SUBFOLDER)
        except FileNotFoundError:  # A trainer has just deleted an old checkpoint.
            return {}
        return {f"{subfolder}/{name}": entry for name, entry in found.items()}

    with translate_errors(url):
        listed = entries(root)
        subfolders = [name for name, entry in listed.items() if entry["type"] == "directory"]
        # There may be thousands of numbered ones, which serve only to name the checkpoints of a run.
        subfolders.sort(key=lambda name: name[-1].isdigit())
        for found in map_in_threads(inside, subfolders[:_MOST_SUBFOLDERS], at_once=16):
            listed |= found
        if not (objects := {path: entry for path, entry in listed.items() if entry["type"] == "file"}):
            raise FileNotFoundError(url)
        return objects


def read(url: str, entry: Object, start: int | None = None, end: int | None = None) -> bytes:
    """Download a range of the generation of an object that was listed, so that two uploads are never mixed."""
    with translate_errors(url):
        try:
            data: bytes = _client().cat_file(
                entry["name"],
                start=start,
                end=end,
                generation=entry.get("generation"),
                concurrency=1 if end is None else _RANGES_AT_ONCE,
            )
        except FileNotFoundError as error:
            cause = f"{SCHEME}{entry['name']} was replaced or deleted during the download."
            raise Failure(cause, "Try again once the upload has finished.") from error
        if start is not None and end is not None and len(data) != end - start:
            raise ValueError(f"it sent {len(data):,} bytes where {end - start:,} were asked for.")
        return data


@contextmanager
def translate_errors(url: str) -> Iterator[None]:
    """Turn any error of the requests in the block into a Failure with a cause and a fix."""
    if importlib.util.find_spec("gcsfs") is None:
        raise BadInput(f"Reading {url} needs the gcsfs package.", install_hint("gcs"))
    try:
        yield
    except Failure:
        raise
    except FileNotFoundError as error:
        raise BadInput(
            f"There is no folder {url}, or it is empty.", f"Check it with: gcloud storage ls {url}"
        ) from error
    except Exception as error:
        raise _explain(error, url) from error


def _explain(error: Exception, url: str) -> Failure:
    status = 403 if str(error).startswith("Forbidden") else getattr(error, "code", None)
    if status in (401, 403):
        fix = (
            "Give this VM's service account the role Storage Object Viewer on the bucket,"
            " or run `gcloud auth application-default login`."
        )
        return BadInput(f"You have no access to {url} (HTTP {status}).", fix)
    if "requester pays" in str(error):
        fix = "Set FSSPEC_GCS_REQUESTER_PAYS to the project that is to be billed."
        return BadInput(f"The bucket of {url} bills whoever reads it.", fix)
    detail = "it gave no usable answer in time." if isinstance(error, TimeoutError) else summarize(error, 160)
    return Unreachable(f"Cannot read {url}: {detail}", _CHECK_ROUTE)


def _is_file_name(name: str) -> bool:
    is_short = len(name.encode(errors="replace")) <= _LONGEST_NAME
    return is_short and name.isprintable() and "/" not in name and name not in ("", ".", "..")


def _client() -> Any:
    emulator = os.environ.get("STORAGE_EMULATOR_HOST", "")
    return _client_for("" if emulator == "default" else emulator)


@cache
def _client_for(emulator: str) -> Any:
    """Return a client with Google's default credentials, or with none for an emulator."""
    # gcsfs's usage statistics would ask the cloud metadata server, even for an anonymous client.
    os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs a traceback for each error that it raises.
    from gcsfs.core import GCSFileSystem

    options = {"token": "anon"} if emulator else {}
    session = {"trust_env": True, "middlewares": (_fail_fast_without_a_route,)}
    return GCSFileSystem(
        access="read_only", use_listings_cache=False, skip_instance_cache=True, session_kwargs=session, **options
    )


async def _fail_fast_without_a_route(request: Any, send: Any) -> Any:
    """Keep gcsfs from retrying a listing that cannot connect, which would delay the cached copy and hide the cause."""
    from aiohttp import ClientConnectorError

    try:
        return await send(request)
    except ClientConnectorError as error:
        if request.url.query.get("alt") == "media":
            raise
        raise Unreachable(f"Cannot connect to Cloud Storage at {error.host}:{error.port}.", _CHECK_ROUTE) from error
