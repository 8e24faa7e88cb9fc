"""Measure the terms of the cost model in docs/clusters.md, as CPU time, so that a machine with few cores suffices."""

import argparse
import operator
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import dask.config
import numpy as np
from distributed import Client, LocalCluster, Worker

import distseg
from distseg.runtime.distributed.actor import ActorRequest
from distseg.runtime.distributed.connection import ClusterConnection
from distseg.runtime.distributed.executor import DistributedExecutor
from distseg.runtime.distributed.rounds import RoundRunner
from distseg.runtime.distributed.tls_isolation import isolate_tls_errors
from distseg.runtime.executor import create_task_inputs

ROUND_COUNT = 300
SUMS_SHAPE = (25, 7)  # These are the sums and counts of K = 25 in six bands.
# Dask's periodic monitors cost CPU time per second and not per round, so they would make the result depend on the
# machine's load.
QUIET_CONFIG = {
    "distributed.admin.system-monitor.interval": "1h",
    "distributed.admin.tick.interval": "1h",
    "distributed.admin.tick.limit": "2h",
    "distributed.scheduler.work-stealing-interval": "1h",
    "distributed.worker.memory.monitor-interval": "1h",
    "distributed.worker.profile.enabled": False,
}


class CpuSeconds(NamedTuple):
    client: float  # This process also runs the scheduler and the nannies.
    workers: list[float]


@contextmanager
def open_client(worker_count: int, thread_count: int, uses_tls: bool) -> Iterator[Client]:
    isolate_tls_errors()
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "security": uses_tls or None}
    with (
        dask.config.set(QUIET_CONFIG),
        LocalCluster(
            n_workers=worker_count, threads_per_worker=thread_count, memory_limit="8GB", **settings
        ) as cluster,
        Client(cluster, direct_to_workers=True) as client,
    ):
        yield client


def stop_heartbeats(dask_worker: Worker) -> None:
    dask_worker.periodic_callbacks["heartbeat"].stop()


def measure_cpu_seconds(client: Client, function: Callable[[], object]) -> CpuSeconds:
    worker_starts = client.run(time.process_time)
    client_start = time.process_time()
    function()
    client_seconds = time.process_time() - client_start
    worker_ends = client.run(time.process_time)
    return CpuSeconds(client_seconds, [worker_ends[address] - start for address, start in worker_starts.items()])


def measure_empty_rounds(client: Client, partition_count: int) -> CpuSeconds:
    """Time rounds that send and merge arrays of an iteration's size, but do no work on points."""
    with closing(DistributedExecutor(ClusterConnection(client, 60))) as executor:
        handles, _ = executor.persist_results(partial(divmod, 1), create_task_inputs([1] * partition_count))
        executor.rebalance_partitions(handles)
        function = partial(operator.mul, np.ones(SUMS_SHAPE, np.int64))

        def run_rounds(round_count: int) -> None:
            for _ in range(round_count):
                executor.reduce_results(function, handles, operator.add)

        run_rounds(5)  # The first round starts the actors and opens the connections.
        return measure_cpu_seconds(client, partial(run_rounds, ROUND_COUNT))


def time_call(function: Callable[[Any], Any], argument: Any) -> tuple[Any, float]:
    start = time.thread_time()
    return function(argument), time.thread_time() - start


def report_sweep(client: Client, image: str) -> None:
    """Fit `image`, and print its rounds and the CPU time of the work that one worker does alone."""
    round_count = 0
    gathered_seconds = []
    run_round = RoundRunner.run_round

    def record_round(runner: RoundRunner, request: ActorRequest, futures: Sequence[Any]) -> list[Any]:
        nonlocal round_count
        if request.finalize is None:
            round_count += 1
            return run_round(runner, request, futures)
        timed_request = request._replace(finalize=partial(time_call, request.finalize))
        [(result, seconds)] = run_round(runner, timed_request, futures)
        gathered_seconds.append(seconds)
        return [result]

    distseg.fit(image, sample=1_000_000, k_max=4)  # The workers load or compile the kernels.
    with mock.patch.object(RoundRunner, "run_round", record_round):
        cpu_seconds = measure_cpu_seconds(client, partial(distseg.fit, image))
    print(f"Sweep: {cpu_seconds.client:.1f} CPU s on the client, {sum(cpu_seconds.workers):.1f} on the workers")
    print(f"  {round_count:,} rounds on all workers")
    print(f"  {len(gathered_seconds):,} gathers, after which one worker computes for {sum(gathered_seconds):.1f} CPU s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="*", default=[1, 2, 4, 8], help="the cluster sizes to measure")
    parser.add_argument("--threads", type=int, default=1, help="for each worker")
    parser.add_argument("--partitions", type=int, default=1, help="for each worker")
    parser.add_argument("--tls", action="store_true")
    parser.add_argument("--no-heartbeats", action="store_true", help="leave out this cost per second too")
    parser.add_argument("--image", help="also count the rounds of this image's sweep, on two workers")
    arguments = parser.parse_args()
    for worker_count in arguments.workers:
        with open_client(worker_count, arguments.threads, arguments.tls) as client:
            if arguments.no_heartbeats:
                client.run(stop_heartbeats)
            seconds = measure_empty_rounds(client, worker_count * arguments.partitions)
        client_ms, max_ms, min_ms = (
            1000 * value / ROUND_COUNT for value in (seconds.client, max(seconds.workers), min(seconds.workers))
        )
        print(f"{worker_count} workers, CPU ms per round: client {client_ms:.2f}, workers {min_ms:.2f} to {max_ms:.2f}")
    if arguments.image:
        with open_client(2, arguments.threads, arguments.tls) as client:
            report_sweep(client, arguments.image)


if __name__ == "__main__":
    main()
