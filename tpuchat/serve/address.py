"""Where the endpoint listens, and how to reach it from here and from another machine."""

import errno
import getpass
import ipaddress
import re
import socket
from typing import NamedTuple, Self

from tpuchat.errors import BadInput, Failure
from tpuchat.text import one_line

DEFAULT = "127.0.0.1:8000"
_LOOPBACK = "127.0.0.1"
_HOST_AND_PORT = re.compile(r"(?:(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[\w.-]*)):)?(?P<port>[0-9]{1,5})", re.ASCII)


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read HOST:PORT. A port alone is on loopback, and port 0 is any that is free."""
        match = _HOST_AND_PORT.fullmatch(text.strip())
        if not match or int(match["port"]) > 65535:
            fix = f"Give HOST:PORT or a port, as in {DEFAULT}, [::1]:8000 or 8001."
            raise BadInput(f"{one_line(ascii(text), 60)} is not an address to listen on.", fix)
        return cls(match["ipv6"] or match["host"] or _LOOPBACK, int(match["port"]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Listener:
    """A socket that is bound before the model loads, so that a port which is taken is reported at once."""

    def __init__(self, wanted: Address) -> None:
        try:
            family = socket.AF_INET6 if ":" in wanted.host else socket.AF_INET
            self.socket = socket.create_server(wanted, family=family)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                fix = f"Stop it, or listen on another port, such as {wanted.port + 1}."
                raise Failure(f"Another program is listening on {wanted}.", fix) from error
            cause = f"Cannot listen on {wanted}: {(error.strerror or str(error)).partition(' (while')[0]}."
            raise BadInput(cause, f"Give an address of this host and a port above 1023, such as {DEFAULT}.") from error
        # Connections inherit this. Without it, each streamed token could wait 40 ms for an acknowledgement.
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._bound = Address(*self.socket.getsockname()[:2])
        self._ip = ipaddress.ip_address(self._bound.host)

    @property
    def address(self) -> Address:
        """What a client on this host connects to."""
        if not self._ip.is_unspecified:
            return self._bound
        return self._bound._replace(host=_LOOPBACK if self._ip.version == 4 else "::1")

    @property
    def base_url(self) -> str:
        return f"http://{self.address}/v1"

    @property
    def ssh_command(self) -> str:
        """The command that makes the endpoint appear at the same port of the user's own machine."""
        return f"ssh -N -L {self.address.port}:{self.address} {_user_name()}@{socket.gethostname()}"

    @property
    def warning(self) -> str:
        """A warning that other machines can reach this address, or an empty string on loopback."""
        if self._ip.is_loopback:
            return ""
        return (
            f"Warning: other machines can reach {self._bound}, and the key and every prompt travel there unencrypted. "
            "The ssh command needs no open port."
        )


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may run as a user who has no name.
        return "USER"
