"""Compares the rows of a search by the time and the money that the job takes on each."""

from typing import NamedTuple

from torchkeel.plan.result import Plan
from torchkeel.plan.search.result import Row, Search

STEPS = 1000  # stand for a job whose length is unknown


class Effort(NamedTuple):
    row: Row
    seconds: float
    cost: float | None
    is_scaled: bool  # to the work of the first row


def efforts(search: Search) -> list[Effort]:
    """For each row that fits.

    A job of so many epochs is the same work in every row. One of so many steps does more with a
    larger batch or more ranks, so it is scaled to the first row's.
    """
    if any(row.plan.lone_server for row in search.rows):
        return _of_servers(search)
    timed = [(row, row.plan.timing) for row in search.rows if row.plan.fits and row.plan.timing]
    if not timed:
        return []
    first, found, are_jobs = timed[0][0].plan, [], have_jobs(search)
    for row, timing in timed:
        job, share = row.plan.job, 1.0
        is_by_epochs = are_jobs and job and first.job and job.steps != first.job.steps
        if not is_by_epochs and _work(row.plan) and _work(first):
            share = _work(first) / _work(row.plan)
        repeats = 1 if timing.step_seconds is None else STEPS
        seconds = share * (job.seconds if job and are_jobs else repeats * timing.seconds)
        found.append(Effort(row, seconds, row.plan.cost_of(seconds), abs(share - 1) > 0.01))
    return found


def _of_servers(search: Search) -> list[Effort]:
    """For those that keep up: a request's time, and the cost of a million tokens."""
    found = []
    for row in search.rows:
        load = row.plan.server.load if row.plan.fits and row.plan.server else None
        if load and not load.is_overloaded:
            gap = load.between_tokens_seconds.mean if load.between_tokens_seconds else 0
            gaps = load.output_tokens_per_second / load.served_per_second - 1
            seconds = load.first_token_seconds.mean + gaps * gap
            found.append(Effort(row, seconds, row.plan.cost_of(load.seconds_per_million), False))
    return found


def have_jobs(search: Search) -> bool:
    return all(row.plan.job for row in search.rows if row.plan.fits and row.plan.timing)


def fastest(efforts: list[Effort]) -> Effort | None:
    return min(efforts, key=lambda each: each.seconds, default=None)


def cheapest(efforts: list[Effort]) -> Effort | None:
    priced = [(each.cost, index) for index, each in enumerate(efforts) if each.cost is not None]
    return efforts[min(priced)[1]] if priced else None


def _work(plan: Plan) -> int:
    """The arithmetic of the forward pass, which checkpointing and the optimizer don't change."""
    flops = sum(device.timing.forward_flops for device in plan.devices if device.timing)
    return flops * (plan.world_size or 1)
