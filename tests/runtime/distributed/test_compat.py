"""One test for each non-public part of `distributed` and `dask_jobqueue` that distseg uses."""

import asyncio
import pickle
import threading
from functools import partial

import pytest
from distributed import Client, LocalCluster

from distseg.runtime.distributed import compat
from distseg.runtime.distributed.deployment import create_job_cluster


@pytest.fixture(scope="module")
def client():
    """A client of two workers in this process, which the tests can inspect. They communicate over loopback."""
    settings = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0", "memory_limit": "100GB"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=3, processes=False, **settings) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def workers(client):
    return list(client.cluster.workers.values())


def compute_on(client, worker, function, *args, **options):
    future = client.submit(function, *args, workers=[worker.address], pure=False, **options)
    future.result()
    return future


def test_serialize_object_pickles_a_lambda():
    assert pickle.loads(compat.serialize_object(lambda: 7))() == 7


def test_submit_coroutine_runs_on_the_client_event_loop(client):
    async def get_loop():
        return asyncio.get_running_loop()

    assert compat.submit_coroutine(client, get_loop()).result() is client.sync(get_loop)


def test_cancellation_errors_include_that_of_a_cancelled_future(client):
    future = client.submit(int, workers=["no-such-worker"], pure=False)
    future.cancel()
    with pytest.raises(compat.CANCELLATION_ERRORS):
        future.result()


def test_call_remote_actor_returns_results_and_reports_a_missing_actor(client, workers):
    class Divider:
        async def divide(self, dividend, divisor):
            return dividend / divisor

    caller, owner = workers
    actor = compute_on(client, owner, Divider, actor=True)
    call = partial(client.sync, compat.call_remote_actor, caller, owner.address)
    assert call(actor.key, "divide", 6, 3) == 2
    with pytest.raises(ZeroDivisionError):
        call(actor.key, "divide", 6, 0)
    with pytest.raises(OSError, match="has no actor"):
        call("missing", "divide", 6, 3)


def test_get_thread_pool_returns_the_pool_that_runs_tasks(client, workers):
    pool, thread_count = compat.get_thread_pool(workers[0])
    task_thread_name = compute_on(client, workers[0], lambda: threading.current_thread().name).result()
    pool_thread_name = pool.submit(lambda: threading.current_thread().name).result()
    assert thread_count == 3
    assert pool_thread_name.rpartition("-")[0] == task_thread_name.rpartition("-")[0]


def test_get_task_result_loads_a_spilled_result(client, workers):
    owner, other = workers
    future = compute_on(client, owner, str, 12)
    assert not compat.is_result_spilled(owner, future.key)
    while owner.data.fast:
        owner.data.evict()
    assert compat.is_result_spilled(owner, future.key)
    assert compat.get_task_result(owner, future.key) == "12"
    with pytest.raises(KeyError):
        compat.get_task_result(other, future.key)


def test_move_task_results_leaves_one_copy_on_the_target(client, workers):
    source, target = workers
    future = compute_on(client, source, str, 34)
    client.run_on_scheduler(compat.move_task_results, {(source.address, target.address): [future.key]})
    assert list(client.who_has([future])[future.key]) == [target.address]
    assert future.key not in source.data
    assert compat.get_task_result(target, future.key) == "34"


def test_a_rejected_job_raises_and_its_cluster_still_closes(tmp_path, monkeypatch):
    queue_command = tmp_path / "qsub"
    queue_command.write_text("#!/bin/sh\necho no such queue >&2; exit 1\n")
    queue_command.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    settings = {"cores": 1, "memory": "1GB", "scheduler_options": {"host": "127.0.0.1"}}
    with create_job_cluster("pbs", settings, None) as cluster:
        cluster.scale(1)
        with pytest.raises(RuntimeError, match="no such queue"):
            compat.wait_for_job_submission(cluster)
        compat.mark_rejected_jobs_failed(cluster)
    assert cluster.status.name == "closed"
