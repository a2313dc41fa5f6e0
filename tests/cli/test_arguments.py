"""Arguments that cannot be stored or sent are bad input."""

import os

import pytest

from tests.store.test_history import saved_chat
from tests.support.driving import tpuchat
from tpuchat.store.history import History

LATIN_1 = os.fsdecode(b"caf\xe9")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["history", "rename", "ID", LATIN_1], "not UTF-8"),
        (["history", "search", LATIN_1], "not UTF-8"),
        (["history", "list", "--limit", "9" * 21], "is too large"),
        (["history", "search", "a", "--limit", 2**63], "is too large"),
        (["models", "search", LATIN_1], "not UTF-8"),
        (["models", "search", "a/" * 40_000], "too long"),
        (["models", "download", "/" + "a" * 256], "too long"),
        (["models", "download", "a/b", "--revision", LATIN_1], "not UTF-8"),
        (["models", "delete", LATIN_1, "--yes"], "not UTF-8"),
        (["doctor", "--env-file", LATIN_1, "--json"], "not UTF-8"),
    ],
)
def test_a_bad_argument_is_named_with_status_2(hub, arguments, message):
    chat_id = saved_chat(History(), "a").chat.id
    assert message in tpuchat(*(chat_id if one == "ID" else one for one in arguments), status=2).stderr
