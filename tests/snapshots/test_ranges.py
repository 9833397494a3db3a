from typing import NamedTuple

from hypothesis import given
from hypothesis import strategies as st

from torchkeel.snapshots.ranges import Ranges


class Run(NamedTuple):
    address: int
    size: int
    is_expandable: bool = True


def addresses(runs):
    return sorted(a for run in runs for a in range(run.address, run.address + run.size))


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 30), st.integers(0, 9))))
def test_expandable_ranges_act_like_a_set_of_addresses(changes):
    ranges, expected = Ranges(), set()
    for adds, *place in changes:
        run = Run(*place)
        pieces = ranges.put(run) if adds else ranges.cut_out(run.address, run.size)
        touched = set(addresses([run]))
        assert addresses(pieces) == sorted(expected & touched)
        expected = expected | touched if adds else expected - touched
        assert addresses(ranges.in_order()) == sorted(expected)


def test_a_fixed_segment_goes_whole():
    ranges = Ranges()
    ranges.put(Run(10, 10, is_expandable=False))
    assert ranges.cut_out(12, 2) == [Run(12, 2, False)]
    assert ranges.in_order() == []
