"""`tpuchat serve` as a process: its key, its address, and how it ends."""

import os
import signal
import socket
import stat

import openai
import psutil
import pytest

from tests.support.driving import PATIENCE, flags_for, refusal, tpuchat, tpuchat_json, wait_for
from tests.support.endpoints import serving
from tpuchat import paths
from tpuchat.serve import key
from tpuchat.serve.address import Address, Listener

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


def test_it_shares_the_running_engine_with_a_key_that_it_keeps_and_never_shows(warm, home):
    with serving(home, "--keep", "--max-new-tokens=3", key=None) as server:
        secret = paths.api_key_file().read_text().strip()
        client = server.client.with_options(api_key=secret)
        response = client.completions.create(model="llama", prompt="w77")
        assert (response.model, response.usage.completion_tokens) == (warm["model"], 3)
        command_line = " ".join(psutil.Process(server.process.pid).cmdline())
    assert server.process.returncode == 0
    log = server.log.read_text()
    assert "/v1/completions done" in log
    assert "w77" not in log
    assert secret not in server.banner + log + command_line + paths.log_file().read_text()
    assert stat.S_IMODE(paths.api_key_file().stat().st_mode) == 0o600
    assert key.load().secret == secret


@pytest.mark.slow
def test_it_outlives_a_crash_of_the_ranks_and_ends_with_the_engine(saved, home):
    request = {"model": "default", "prompt": "w9", "max_tokens": 16000}
    with serving(home, *flags_for({"device": "cpu", "compile": "never", "context": 16384}), saved("llama")) as server:
        stream = server.client.completions.create(**request, stream=True)
        os.kill(tpuchat_json("engine", "status")["pids"][0], signal.SIGKILL)
        with pytest.raises(openai.APIError, match="engine ended"):
            list(stream)
        wait_for(lambda: "Starting the engine again" in server.log.read_text())
        wait_for(lambda: tpuchat_json("engine", "status")["ready"])
        assert server.client.completions.create(**request | {"max_tokens": 2}).usage.completion_tokens == 2
        tpuchat("engine", "stop")
        assert server.process.wait(PATIENCE) == 1
    assert server.log.read_text().count("Starting the engine again") == 1
    assert server.log.read_text().endswith("Error: The engine was stopped by another command.\n")


def test_the_address_flags_of_other_servers_point_to_listen():
    assert "--listen 127.0.0.1:8080" in tpuchat("serve", "team/model", "--port=8080", status=2).stderr


def test_a_port_that_is_taken_is_refused_before_any_engine_starts():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = tpuchat("serve", "team/model", f"--listen={taken.getsockname()[1]}", status=1)
    assert "Another program is listening" in done.stderr
    assert not paths.lock_file().exists()


@pytest.mark.parametrize("secret", ["", " ", "kéy", "a\nb"])
def test_a_key_that_no_client_could_send_is_refused(monkeypatch, secret):
    monkeypatch.setenv(key.VARIABLE, secret)
    assert key.VARIABLE in refusal(key.load)


@pytest.mark.parametrize(
    ("text", "address"),
    [("8001", "127.0.0.1:8001"), (":80", "127.0.0.1:80"), ("[::1]:1", "[::1]:1"), ("my-vm:9", "my-vm:9")],
)
def test_an_address_is_on_loopback_unless_it_names_a_host(text, address):
    assert str(Address.parse(text)) == address


@pytest.mark.parametrize("text", ["", "0.0.0.0", "localhost:65536", "http://localhost:80", "::1:80"])
def test_anything_else_is_no_address(text):
    assert "HOST:PORT" in refusal(Address.parse, text)


@pytest.mark.parametrize(("host", "warns"), [("127.0.0.1", False), ("0.0.0.0", True)])
def test_only_an_address_that_others_can_reach_gets_a_warning(host, warns):
    listener = Listener(Address(host, 0))
    listener.socket.close()
    port = listener.address.port
    assert ("unencrypted" in listener.warning) == warns
    assert f"-L {port}:127.0.0.1:{port} " in listener.ssh_command
