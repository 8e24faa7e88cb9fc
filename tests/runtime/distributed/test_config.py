import inspect
from pathlib import Path

import dask_jobqueue
import distributed
import pytest
from helpers import make_multispectral_image

import distseg
from distseg.runtime.distributed.config import KEYS_BY_CLUSTER_TYPE, read_cluster_file


def get_parameter_names(*classes):
    return {name for dask_class in classes for name in inspect.signature(dask_class).parameters}


def test_every_allowed_key_is_a_parameter_of_its_dask_class():
    job_classes = dask_jobqueue.JobQueueCluster, dask_jobqueue.core.Job
    parameter_names = {
        "local": get_parameter_names(distributed.LocalCluster, distributed.Worker),
        "slurm": get_parameter_names(*job_classes, dask_jobqueue.SLURMCluster.job_cls),
        "pbs": get_parameter_names(*job_classes, dask_jobqueue.PBSCluster.job_cls),
        "ssh": get_parameter_names(distributed.SSHCluster, distributed.SpecCluster) | {"shared_temp_directory"},
        "scheduler": get_parameter_names(distributed.Client),
    }
    for cluster_type, keys in KEYS_BY_CLUSTER_TYPE.items():
        assert set(keys.split()) <= parameter_names[cluster_type]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_read_cluster_file_accepts_windows_text_hyphens_and_unquoted_times(encoding):
    text = "type: SLURM\r\nn-workers: 2\r\nwalltime: 1:30:00\r\naccount: 0123\r\nqueue:\r\n"
    Path("a.yaml").write_text(text, encoding)
    file = read_cluster_file("a.yaml")
    assert file.type == "slurm"
    assert file.settings == {"n_workers": 2, "walltime": "1:30:00", "account": "0123"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("type: local\nn_wrokers: 2", r"'n_wrokers' \(the nearest is 'n_workers'\)"),
        ("type: ssh\nworker_options: {nthread: 2}", r"'nthread' \(the nearest is 'nthreads'\)"),
        ("type: slrum", "the nearest is 'slurm'"),
        ("n_workers: 2", "no `type`"),
        ("", "contains no keys"),
        ("type: local\n\tn_workers: 2", "not valid YAML.*line 2"),
        ("type: local\nn_workers: 1\nn-workers: 2", "n_workers is given twice"),
        ("type: local\nn_workers: two", "did not start"),
        ("type: slurm\ncores: 2\nsecurity: false", "how much cores and memory"),
        ("type: local\nprotocol: tcp", "would accept every user of this machine"),
        ("type: local\nsecurity: [a]", "instead of a mapping"),
        ("type: scheduler", "needs an address"),
        ("type: local\nworker_timeout: soon", "worker_timeout='soon'"),
        ("type: local\npreload: [os]", "code for Dask to import"),
        ("type: ssh\nworker_class: os.system", "code for Dask to import"),
        ("type: slurm\nscheduler_options: {preload: os}", "code for Dask to import"),
        ("type: slurm\nworker_extra_args: [--preload, os]", "code for Dask to import"),
        ("type: !!python/name:os.system", "not valid YAML"),
    ],
)
def test_an_invalid_cluster_file_raises_an_input_error(text, message):
    Path("a.yaml").write_text(text)
    with pytest.raises(distseg.InputError, match=message):
        distseg.fit(make_multispectral_image(), cluster="a.yaml")
