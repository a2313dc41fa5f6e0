"""Checks that the Hub can be reached."""

import os
import shlex

from tpuchat.catalog import hub
from tpuchat.doctor.findings import Finding
from tpuchat.errors import summarize

_HUB_SECONDS = 5


def hub_access() -> Finding:
    from huggingface_hub import constants, get_session

    endpoint = constants.ENDPOINT
    if constants.HF_HUB_OFFLINE:
        return Finding("warning", "hub", "HF_HUB_OFFLINE is set, so only cached models load.", "unset HF_HUB_OFFLINE")
    suspects = [*hub.proxy_variables(), *(["HF_ENDPOINT"] if "HF_ENDPOINT" in os.environ else [])]
    fix = f"unset {' '.join(suspects)}" if suspects else f"curl -vI {shlex.quote(endpoint)}"
    try:
        hub.require_client()
        url = f"{endpoint}/api/models/HuggingFaceTB/SmolLM2-360M-Instruct"
        answer = get_session().get(url, timeout=_HUB_SECONDS)
    except hub.NoClient as error:
        return Finding("warning", "hub", f"Only cached models load. {error.problem.cause}", error.command)
    except Exception as error:  # A SOCKS proxy's errors, for one, are not the HTTP client's own.
        message = f"Cannot reach {endpoint}, so only cached models load: {summarize(error, 120)}"
        return Finding("warning", "hub", message, fix)
    status = answer.status_code
    if status == 200 and not answer.content.lstrip().startswith(b"{"):
        return Finding("warning", "hub", f"{endpoint} answers with a web page, so only cached models load.", fix)
    if status == 200:
        return Finding("ok", "hub", f"{endpoint} answers.")
    return Finding(
        "warning", "hub", f"{endpoint} answers with HTTP {status}.", "hf auth login" if status == 429 else fix
    )
