"""The endpoint's API key. TPU VMs are shared, so even loopback needs one. It is never printed or logged."""

import hmac
import os
import secrets
import shlex
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tpuchat import paths
from tpuchat.errors import BadInput, Failure
from tpuchat.files import read_text

VARIABLE = "TPUCHAT_API_KEY"


@dataclass(frozen=True)
class ApiKey:
    secret: str = field(repr=False)
    file: Path | None  # None if it comes from the environment.

    @property
    def shell_word(self) -> str:
        """What a shell on this host expands to the key."""
        return f"$(cat {shlex.quote(str(self.file))})" if self.file else f"${VARIABLE}"

    def matches(self, authorization: str) -> bool:
        """Whether this Authorization header has the key. The comparison takes the same time for any wrong one."""
        scheme, _, given = authorization.partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), self.secret.encode())


def load() -> ApiKey:
    """Return the key in the environment, or else the one in the key file, which is made on first use."""
    file = None if VARIABLE in os.environ else _ensure_key_file()
    secret = (read_text(file) if file else os.environ[VARIABLE]).strip()
    if not (secret and secret.isascii() and secret.isprintable()):
        cause = f"The key in {file or VARIABLE} is empty, or has characters that an HTTP header cannot carry."
        raise BadInput(cause, f"Give printable ASCII, or {'delete' if file else 'unset'} it to have a key made.")
    return ApiKey(secret, file)


def _ensure_key_file() -> Path:
    file = paths.api_key_file()
    if not file.exists():
        try:
            # Only its owner can read a temporary file. Linking it never replaces a key that another server just made.
            with tempfile.NamedTemporaryFile("w", dir=file.parent) as new, suppress(FileExistsError):
                print(f"tpuchat-{secrets.token_urlsafe(32)}", file=new, flush=True)
                os.link(new.name, file)
        except OSError as error:
            raise Failure(f"Cannot write {file}: {error.strerror}.", f"Give a key in {VARIABLE}.") from error
    return file
