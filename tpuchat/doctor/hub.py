"""Checks that the Hub can be reached."""

import os
import shlex

from tpuchat.doctor.findings import Finding
from tpuchat.errors import summarize

_HUB_SECONDS = 5


def hub_access() -> Finding:
    import httpx2
    from huggingface_hub import constants, get_session

    endpoint = constants.ENDPOINT
    if constants.HF_HUB_OFFLINE:
        return Finding("warning", "hub", "HF_HUB_OFFLINE is set, so only cached models load.", "unset HF_HUB_OFFLINE")
    fix = "unset HF_ENDPOINT" if "HF_ENDPOINT" in os.environ else f"curl -vI {shlex.quote(endpoint)}"
    try:
        url = f"{endpoint}/api/models/HuggingFaceTB/SmolLM2-360M-Instruct"
        status = get_session().get(url, timeout=_HUB_SECONDS).status_code
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        message = f"Cannot reach {endpoint}, so only cached models load: {summarize(error, 120)}"
        return Finding("warning", "hub", message, fix)
    if status == 200:
        return Finding("ok", "hub", f"{endpoint} answers.")
    return Finding(
        "warning", "hub", f"{endpoint} answers with HTTP {status}.", "hf auth login" if status == 429 else fix
    )
