"""The ranks agree on a cancel, and notice when they drift apart, without waiting for the latest step's messages."""

import pytest

from tpuchat.engine.distributed.lockstep import Lockstep, RanksDiverged
from tpuchat.errors import Failure


class TwoRanks:
    """Rank 0 of a group. `other` makes the other rank's message from this one's."""

    size, steps = 2, 0

    def __init__(self, other=lambda message: message):
        self.other, self.sent, self.waited_for = other, 0, []

    def start_gather(self, message):
        self.sent += 1
        number = self.sent
        return lambda: self.waited_for.append(number) or [message, self.other(message)]


def test_a_cancel_takes_effect_two_steps_later_and_no_newer_message_is_waited_for():
    group = TwoRanks()
    with Lockstep(group, wants_cancel=lambda: group.steps == 2) as lockstep:
        answers = [lockstep.exchange([9] * step) for step in range(1, 5)]
        assert (answers, group.waited_for) == ([False, False, False, True], [1, 2])
    assert group.waited_for == [1, 2, 3, 4]


def test_during_prefill_a_cancel_takes_effect_at_once():
    assert Lockstep(TwoRanks(), wants_cancel=lambda: True).exchange([9], wait=True)


def test_a_different_token_is_noticed_even_if_it_is_the_last():
    group = TwoRanks(other=lambda message: [message[0], message[1] + (message[0] == 3), False])
    lockstep = Lockstep(group, wants_cancel=lambda: False)
    for step in range(1, 4):
        lockstep.exchange([9] * step)
    with pytest.raises(RanksDiverged, match="ranks 0 and 1 sampled different tokens at position 2"), lockstep:
        pass


def test_a_failure_refuses_the_reply_if_every_rank_met_it_and_otherwise_ends_the_group():
    with pytest.raises(Failure), Lockstep(TwoRanks(), wants_cancel=lambda: False):
        raise Failure("NaN")
    with pytest.raises(RanksDiverged), Lockstep(TwoRanks(other=lambda _: [5, 1, False]), wants_cancel=lambda: False):
        raise Failure("NaN")
