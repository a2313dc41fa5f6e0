"""Logs are appended to, and stay small."""

from tests.support.driving import tpuchat
from tpuchat import logs, paths


def test_a_traceback_stays_in_the_log_when_other_commands_run(saved):
    problem = logs.client_problem(ArithmeticError("its disk is on fire"))
    assert str(paths.client_log_file()) in problem.fix
    tpuchat("plan", saved("llama"), "--device=cpu")
    assert "its disk is on fire" in paths.client_log_file().read_text()


def test_a_large_log_is_moved_aside_and_only_the_last_one_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "MAX_BYTES", 1)
    for letter in b"abcde":
        logs.append(tmp_path / "engine.log", bytes([letter]))
    assert {path.name: path.read_text() for path in tmp_path.glob("engine*")} == {
        "engine.log": "e",
        "engine.log.1": "cd",
    }
