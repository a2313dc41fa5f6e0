import pytest

from tpuchat.bench.timing import split_token_time
from tpuchat.protocol.records import Speed


@pytest.mark.parametrize(("host_s", "expected"), [(0.001, (1, 10)), (0.009, (9, None)), (None, (None, None))])
def test_the_devices_time_is_given_only_where_the_host_waited_for_it(host_s, expected):
    assert split_token_time([Speed(1000, 100, host_s_per_token=host_s)]) == expected
