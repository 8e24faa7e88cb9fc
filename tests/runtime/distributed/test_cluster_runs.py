"""Whole runs on real worker processes."""

import os
import signal
import time
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client
from helpers import UTM, get_fit_results, make_multispectral_image, read_labels, start_local_cluster, write_image

import distseg
from distseg.runtime.distributed.executor import DistributedExecutor
from distseg.runtime.distributed.tls_isolation import isolate_tls_errors


@pytest.fixture(scope="module")
def image():
    """An image with too many values to be gathered into one task, so that its sweep needs rounds."""
    image = make_multispectral_image(600)
    assert image.size > DistributedExecutor.min_task_value_count
    return image


def wait_for_task_count(cluster, expected_count):
    deadline = time.monotonic() + 20
    while len(cluster.scheduler.tasks) > expected_count and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(cluster.scheduler.tasks) == expected_count


def count_partitions(client):
    """Return the number of task results on each worker, without the actors."""
    return client.run(lambda dask_worker: len(dask_worker.data))


def test_the_active_client_does_the_work_and_retains_nothing(cluster, image):
    expected = distseg.segment(image, k_max=5)
    with Client(cluster) as client:
        array = da.from_array(image, (200, 240, 2)).persist()
        earlier_task_count = cluster.scheduler.n_tasks
        result = distseg.segment(array, k_max=5)
        assert cluster.scheduler.n_tasks > earlier_task_count + 20
        assert get_fit_results(result.model) == get_fit_results(expected.model)
        np.testing.assert_array_equal(result.labels, expected.labels)
        wait_for_task_count(cluster, array.npartitions)
        assert set(client.who_has()) == set(dask.core.flatten(array.__dask_keys__()))


def test_passes_over_stacked_persisted_arrays_redefine_no_task(cluster, image, caplog):
    small_image = image[:64, :64]
    expected = distseg.fit(small_image, k=3)
    with Client(cluster):
        cube = da.stack([da.from_array(band, 32).persist() for band in np.moveaxis(small_image, -1, 0)], axis=-1)
        labels = expected.predict(cube).persist()  # The scheduler now retains the keys of the cube's tasks.
        assert get_fit_results(distseg.fit(cube, k=3, chunks=16)) == get_fit_results(expected)
        np.testing.assert_array_equal(expected.predict(cube), labels)
    assert "run_spec" not in caplog.text


def test_a_sweep_uses_a_late_worker_and_survives_the_loss_of_a_leaf_and_of_the_root(image):
    write_image("scene.tif", image, **UTM)
    expected = distseg.segment("scene.tif", "expected.tif", k_max=7)
    partition_counts = {}
    killed_pids = {}
    isolate_tls_errors()  # The scheduler starts in this process, before any session.
    # A nanny restarts a killed worker, which then joins like any late one. TLS is what distseg's clusters use.
    with start_local_cluster(1, security=True) as cluster, Client(cluster) as client:

        def change_workers(status):
            if status.k and status.k not in partition_counts:
                partition_counts[status.k] = sorted(count_partitions(client).values())
                if status.k == 2:
                    cluster.scale(2)
                if status.k in (2, 4):
                    client.wait_for_workers(2)
            if status.k in (3, 5) and status.k not in killed_pids:
                _, killed_pids[status.k] = sorted(client.run(os.getpid).items())[0 if status.k == 5 else -1]
                os.kill(killed_pids[status.k], signal.SIGKILL)

        result = distseg.segment("scene.tif", "labels.tif", k_max=7, progress=change_workers)
    [partition_count] = partition_counts[2]
    assert partition_counts[3] == partition_counts[5] == [partition_count // 2, (partition_count + 1) // 2]
    assert partition_count >= 2
    assert len(set(killed_pids.values())) == 2
    assert get_fit_results(result.model) == get_fit_results(expected.model)
    np.testing.assert_array_equal(read_labels("labels.tif"), read_labels("expected.tif"))


def test_an_input_error_on_a_worker_remains_an_input_error(cluster):
    with pytest.raises(distseg.InputError, match="renumber"):
        distseg.write(np.full((9, 9), -1), "labels.tif", scheduler=cluster.scheduler_address)
    assert not os.listdir()


def test_the_scheduler_gains_no_task_during_a_sweep(cluster, image):
    task_counts = {}

    def record_task_count(status):
        task_counts[status.k] = cluster.scheduler.n_tasks

    write_image("scene.tif", image, **UTM)
    distseg.fit("scene.tif", k_max=6, outliers="keep", scheduler=cluster.scheduler_address, progress=record_task_count)
    assert task_counts[2] == task_counts[6]


def test_an_interrupt_cancels_the_tasks(cluster, image):
    def delay_block(block):
        time.sleep(0.05)
        return block

    def interrupt_run(status):
        if status.done:
            raise KeyboardInterrupt

    with Client(cluster):
        array = da.from_array(image, (60, 60, 6)).map_blocks(delay_block)
        with pytest.raises(KeyboardInterrupt) as interrupt:
            distseg.fit(array, progress=interrupt_run)
        wait_for_task_count(cluster, 0)
        assert interrupt.traceback  # The traceback still refers to the futures.


def test_predict_without_the_units_check_submits_no_task_for_a_dask_array(cluster, image):
    model = distseg.fit(make_multispectral_image(), k=3)
    with Client(cluster):
        earlier_task_count = cluster.scheduler.n_tasks
        assert dask.is_dask_collection(model.predict(da.from_array(image, 300), ignore_units=True))
        assert cluster.scheduler.n_tasks == earlier_task_count


def test_a_cluster_without_workers_times_out_before_and_during_a_sweep():
    write_image("scene.tif", make_multispectral_image(), **UTM)
    with start_local_cluster(0, processes=False, protocol="tcp") as cluster:
        options = {"scheduler": cluster.scheduler_address, "worker_timeout": 0.5}
        with pytest.raises(distseg.RunError, match=r"no worker for 0\.5 s"):
            distseg.fit("scene.tif", **options)
        cluster.scale(1)
        cluster.wait_for_workers(1)

        def close_worker(status):
            if status.k == 3 and cluster.worker_spec:
                cluster.sync(cluster.workers[0].close)
                cluster.worker_spec.clear()

        with pytest.raises(distseg.RunError, match=r"no worker for 0\.5 s"):
            distseg.fit("scene.tif", progress=close_worker, **options)


class TestSingleWorker:
    @pytest.fixture(scope="class")
    @staticmethod
    def client():
        with start_local_cluster(1) as cluster, Client(cluster, set_as_default=False) as client:
            client.run(os.chdir, "/")
            yield client

    def test_a_delayed_fit_does_not_deadlock(self, client):
        image = make_multispectral_image(200)
        path = os.path.abspath(write_image("scene.tif", image, **UTM))
        fits = [dask.delayed(distseg.fit)(source, k=4) for source in (path, da.from_array(image, 80))]
        expected = [get_fit_results(distseg.fit(path, k=4))] * 2
        for scheduler in ("threads", "synchronous"):
            assert list(map(get_fit_results, dask.compute(*fits, scheduler=scheduler, num_workers=1))) == expected
        assert list(map(get_fit_results, client.gather(client.compute(fits)))) == expected

    def test_a_path_that_the_worker_does_not_share_is_rejected(self, client):
        write_image("scene.tif", make_multispectral_image(), **UTM)
        unshared = Path("/proc/self/cwd")  # It is a different directory for each process, as a node's local disk is.
        shared = Path.cwd()
        for source, output, options, message in [
            (unshared / "scene.tif", shared / "a.tif", {}, "cannot see the input /proc/self/cwd/scene.tif"),
            (shared / "scene.tif", unshared / "a.tif", {}, "cannot write to the directory of /proc/self/cwd/a"),
            (shared / "scene.tif", shared / "a.tif", {"work_dir": unshared}, "cannot write to the work directory"),
        ]:
            with client.as_current(), pytest.raises(distseg.InputError, match=message):
                distseg.segment(source, output, progress=pytest.fail, **options)
        assert os.listdir() == ["scene.tif"]

    def test_another_version_on_the_worker_is_rejected(self, client):
        def set_version(version):
            __import__("distseg").__version__ = version

        client.run(set_version, "0.0.1")
        try:
            with client.as_current(), pytest.raises(distseg.InputError, match=r"has distseg 0\.0\.1, and this is"):
                distseg.fit(make_multispectral_image())
        finally:
            client.run(set_version, distseg.__version__)
