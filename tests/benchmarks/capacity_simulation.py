"""Simulate the capacity controller against servers with each kind of limit, in virtual time.

    python -m tests.benchmarks.capacity_simulation [SEED_COUNT [PART_OF_SCENARIO_NAME...]]

Each scenario runs for a minute. A fleet is four workers on an overloaded machine: they and the
server are preempted and stall at random, and each knows of the others only through its lease.
"""

import heapq
import math
import random
import statistics
import sys
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from evals_core.limits import MAX_CONCURRENCY
from evals_workers.models.limits.backends import PermitGrant
from evals_workers.models.limits.controller import CapacityController
from evals_workers.models.limits.limiter import (
    LEASE_RENEWAL_INTERVAL_SECONDS,
    MAX_DECISION_DELAY_SECONDS,
)
from evals_workers.models.limits.signals import CallOutcome, Limits, OutcomeKind
from tests.support.server_limits import (
    ConcurrencyLimit,
    FixedWindow,
    RandomRejections,
    ServerLimit,
    SlidingWindow,
    SlotQueue,
    TokenBucket,
)

NETWORK_SECONDS, SECONDS_PER_START = 0.002, 0.0005
FLEET_WORKER_COUNT = 4
# A process on an overloaded machine alternates between running and waiting for a core.
MEAN_RUN_SECONDS, MEAN_WAIT_SECONDS = 0.025, 0.015
STALL_PROBABILITY, MEAN_STALL_SECONDS = 0.02, 0.1


@dataclass
class Process:
    """A process that handles no event while it waits for a core."""

    random: random.Random
    has_jitter: bool
    resumes_at: float = 0.0
    preempted_at: float = 0.0

    def get_resume_time(self, now):
        while self.has_jitter and self.preempted_at < now:
            is_stall = self.random.random() < STALL_PROBABILITY
            mean_seconds = MEAN_STALL_SECONDS if is_stall else MEAN_WAIT_SECONDS
            self.resumes_at = self.preempted_at + self.random.expovariate(1 / mean_seconds)
            self.preempted_at = self.resumes_at + self.random.expovariate(1 / MEAN_RUN_SECONDS)
        return self.resumes_at


@dataclass
class Worker(Process):
    """The state of a `CallLimiter`, and its lease as the other workers see it."""

    grant: PermitGrant = field(default_factory=lambda: PermitGrant(0, Limits(0)))
    in_flight_count: int = 0
    started_count: int = 0
    outcomes: list = field(default_factory=list)
    paused_until: float = 0.0
    undecided_until: float = 0.0
    is_pacing: bool = False
    leased_count: int = 0
    reported_in_flight_count: int = 0

    def has_free_permit(self, now):
        is_open = now >= self.paused_until and now >= self.undecided_until
        return is_open and self.in_flight_count < self.grant.permit_count


@dataclass
class Simulation:
    """Callers with unlimited demand. Service times are log-normal with a mean of `latency`."""

    server: ServerLimit
    latency: float = 1.0
    sigma: float = 0.0
    is_fleet: bool = False
    seed: int = 0
    timeout: float = math.inf
    is_fleet_overloaded: bool = True
    rejected_count: int = 0
    start_times: list = field(default_factory=list)
    slowdowns: list = field(default_factory=list)

    def run(self, duration=60.0):
        self.now, self.duration, self.random = 0.0, duration, random.Random(self.seed)
        self.events, self.event_ids = [], count()
        self.controller = CapacityController(MAX_CONCURRENCY, is_fixed=False, now=0.0)
        self.limits, self.next_start_time = Limits(0), 0.0
        self.started_count, self.outcomes = 0, []
        has_jitter = self.is_fleet and self.is_fleet_overloaded
        self.server_process = Process(self.random, has_jitter)
        worker_count = FLEET_WORKER_COUNT if self.is_fleet else 1
        self.workers = [Worker(self.random, has_jitter) for _ in range(worker_count)]
        for worker in self.workers:
            self.renew_periodically(worker)
        while self.events[0][0] < duration:
            self.now, _, process, handle_event, arguments = heapq.heappop(self.events)
            if (delay := process.get_resume_time(self.now) - self.now) > 1e-9:
                self.schedule(delay, process, handle_event, *arguments)
            else:
                handle_event(*arguments)
        return self

    @property
    def utilization(self):
        """The accepted calls, as a fraction of those that the server could have accepted."""
        capacity = min(
            self.server.get_calls_per_second(self.latency), MAX_CONCURRENCY / self.latency
        )
        return len(self.start_times) / (capacity * self.duration)

    @property
    def rejected_fraction(self):
        return self.rejected_count / (self.rejected_count + len(self.start_times))

    def schedule(self, delay, process, handle_event, *arguments):
        event = self.now + delay, next(self.event_ids), process, handle_event, arguments
        heapq.heappush(self.events, event)

    def renew_periodically(self, worker):
        self.renew_lease(worker)
        self.schedule(LEASE_RENEWAL_INTERVAL_SECONDS, worker, self.renew_periodically, worker)

    def renew_lease(self, worker):
        """Do what `RedisLimitBackend` does. The first worker is the leader."""
        self.started_count += worker.started_count
        self.outcomes += worker.outcomes
        worker.started_count, worker.outcomes = 0, []
        peers = [peer for peer in self.workers if peer is not worker]
        peer_count = sum(peer.reported_in_flight_count for peer in peers)
        if worker is self.workers[0]:
            counts = worker.in_flight_count + peer_count, self.started_count
            self.limits = self.controller.update_limits(self.now, *counts, self.outcomes)
            self.started_count, self.outcomes = 0, []
        rank = next(index for index, peer in enumerate(self.workers) if peer is worker)
        fair_share = (self.limits.concurrency + rank) // len(self.workers)
        unleased_count = self.limits.concurrency - sum(peer.leased_count for peer in peers)
        permit_count = max(0, min(fair_share, unleased_count))
        held_count = max(worker.grant.permit_count, worker.in_flight_count)
        worker.leased_count = max(held_count, permit_count)
        starting_count = math.ceil((worker.leased_count - held_count) / 2)
        worker.reported_in_flight_count = worker.in_flight_count + starting_count
        if self.limits.epoch != worker.grant.limits.epoch:
            worker.undecided_until = 0
        worker.grant = PermitGrant(permit_count, self.limits, 0, peer_count)
        worker.paused_until = self.controller.paused_until
        self.reserve_start(worker)

    def reserve_start(self, worker):
        if worker.is_pacing or not worker.has_free_permit(self.now):
            return
        worker.is_pacing, delay = True, SECONDS_PER_START
        if rate := worker.grant.limits.calls_per_second:
            start_time = max(self.next_start_time, self.now)
            self.next_start_time, delay = start_time + 1 / rate, start_time - self.now
        self.schedule(delay, worker, self.start_call, worker)

    def start_call(self, worker):
        worker.is_pacing = False
        if worker.has_free_permit(self.now):
            worker.in_flight_count += 1
            worker.started_count += 1
            concurrency = worker.in_flight_count + worker.grant.peer_in_flight_count
            call = worker, self.now, worker.grant.limits.epoch, concurrency
            self.schedule(NETWORK_SECONDS, self.server_process, self.admit_call, call)
            self.reserve_start(worker)

    def admit_call(self, call):
        service_time = self.latency * self.random.lognormvariate(-(self.sigma**2) / 2, self.sigma)
        latency, kind = self.server.admit_call(self.now, service_time), OutcomeKind.REPLY
        if latency is None:
            self.rejected_count += 1
            latency, kind = 0, OutcomeKind.REJECTION
        elif latency > self.timeout:
            latency, kind = self.timeout, OutcomeKind.TIMEOUT
        else:
            self.start_times.append(self.now)
            self.slowdowns.append(latency / service_time)
        self.schedule(latency + NETWORK_SECONDS, call[0], self.end_call, kind, *call)

    def end_call(self, kind, worker, started_at, epoch, concurrency):
        is_rejected = kind == OutcomeKind.REJECTION
        seconds = 0 if is_rejected else self.now - started_at
        worker.in_flight_count -= 1
        worker.outcomes.append(CallOutcome(kind, epoch, concurrency, seconds))
        if is_rejected and epoch == worker.grant.limits.epoch:
            worker.undecided_until = self.now + MAX_DECISION_DELAY_SECONDS
            self.renew_lease(worker)
        self.reserve_start(worker)


SERVERS = {
    "no limit": ServerLimit,
    "4 at once": partial(ConcurrencyLimit, 4),
    "50 at once": partial(ConcurrencyLimit, 50),
    "150 at once": partial(ConcurrencyLimit, 150),
    "600/min, burst 1": partial(TokenBucket, 600, 1),
    "600/min, burst 10": partial(TokenBucket, 600, 10),
    "600/min, burst 600": partial(TokenBucket, 600, 600),
    "1200/min, burst 20": partial(TokenBucket, 1200, 20),
    "3000/min, burst 50": partial(TokenBucket, 3000, 50),
    "1200/min, fixed 1 s": partial(FixedWindow, 1200, 1),
    "1200/min, fixed 10 s": partial(FixedWindow, 1200, 10),
    "1200/min, sliding 1 s": partial(SlidingWindow, 1200, 1),
    "1200/min, sliding 5 s": partial(SlidingWindow, 1200, 5),
    "3000/min, sliding 5 s": partial(SlidingWindow, 3000, 5),
    "1200/min, sliding 60 s": partial(SlidingWindow, 1200, 60),
    "1 slot": partial(SlotQueue, 1),
    "4 slots": partial(SlotQueue, 4),
    "64 slots": partial(SlotQueue, 64),
    "10% rejected at random": partial(RandomRejections, 0.1),
}


def print_scenario(name, seed_count):
    cells = []
    for latency, sigma in (0.2, 0), (1, 0), (1, 0.6):
        if name in ("no limit", "10% rejected at random"):
            latency *= 4
        for is_fleet in False, True:
            runs = [
                Simulation(SERVERS[name](), latency, sigma, is_fleet, seed).run()
                for seed in range(seed_count if sigma or is_fleet else 1)
            ]
            used = min(run.utilization for run in runs)
            rejected = max(run.rejected_fraction for run in runs)
            slowdown = max(statistics.median(run.slowdowns) for run in runs)
            cells.append(f"{used:5.0%} {rejected:5.1%} {slowdown:3.1f}")
    print(f"{name:24}", *cells, sep=" |")


if __name__ == "__main__":
    print("Worst seed: capacity used, calls rejected, median latency over service time.")
    print("Columns: short, 1 s and variable latency, each for one process and for a fleet.")
    for server_name in SERVERS:
        if sys.argv[2:] and not any(part in server_name for part in sys.argv[2:]):
            continue
        print_scenario(server_name, int(sys.argv[1]) if sys.argv[1:] else 5)
