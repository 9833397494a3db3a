"""The arithmetic of a load, on an engine whose times can be worked out by hand."""

import pytest

from torchkeel.serving.load import Step, run_load
from torchkeel.serving.workload import Arrival, Workload, parse_workload


class Engine:
    """Each step takes the card 0.1 s, and gives a token to the first `seats` requests."""

    max_length, preemptions = 1000, 0

    def __init__(self, seats, steps_in_flight=1, host_seconds=0):
        self.seats, self.steps_in_flight, self.host_seconds = seats, steps_in_flight, host_seconds
        self.left = {}

    def submit(self, number, request):
        self.left[number] = request.output_tokens

    def schedule(self):
        tokens = []
        for number in list(self.left)[: self.seats]:
            self.left[number] -= 1
            tokens.append((number, not self.left[number]))
            if not self.left[number]:
                del self.left[number]
        return Step(self.host_seconds, 0.1, lambda: tokens) if tokens else None


def trace(*requests):
    return Workload("", tuple(Arrival(*each) for each in requests))


def test_a_request_waits_for_the_one_before_and_a_long_one_is_rejected():
    load = run_load(trace((0, 5, 3), (0.05, 5, 2), (1, 999, 2), (9.9, 5, 1)), Engine(seats=1))
    # The tokens come at 0.1, 0.2 and 0.3; at 0.4 and 0.5; and at 10.
    assert load.first_token_seconds == pytest.approx(((0.1 + 0.35 + 0.1) / 3, 0.1, 0.35))
    assert load.between_tokens_seconds == pytest.approx((0.1, 0.1, 0.1))
    assert load.output_tokens_per_second == pytest.approx(6 / 10)
    assert (load.requests, load.rejected, load.most_at_once, load.is_overloaded) == (3, 1, 1, False)
    assert run_load(parse_workload("900:101@1"), Engine(seats=1)) is None


@pytest.mark.parametrize(("in_flight", "gap"), [(1, 0.13), (2, 0.1)])
def test_the_host_works_beside_the_card_only_if_it_schedules_ahead(in_flight, gap):
    load = run_load(trace((0, 5, 9)), Engine(1, in_flight, host_seconds=0.03))
    assert load.first_token_seconds.median == pytest.approx(0.13)
    assert load.between_tokens_seconds == pytest.approx((gap, gap, gap))


@pytest.mark.parametrize("seats", [1, 8, 400])
@pytest.mark.parametrize("share", [0.1, 0.7, 0.9, 1.15, 3, 1000])
def test_the_queue_grows_just_when_more_arrive_than_can_be_served(seats, share):
    capacity = seats / 2  # 20 tokens take 2 s
    load = run_load(parse_workload(f"5:20@{share * capacity}"), Engine(seats))
    assert load.is_overloaded == (share > 1)
    assert load.served_per_second == pytest.approx(min(share, 1) * capacity, rel=0.03)
    assert load.output_tokens_per_second == pytest.approx(20 * load.served_per_second)


def test_a_scheduler_that_is_stuck_does_not_hang_the_plan():
    engine = Engine(seats=1)
    engine.schedule = lambda: Step(0, 0, list)
    with pytest.raises(RuntimeError, match="runs none"):
        run_load(trace((0, 5, 9)), engine)
