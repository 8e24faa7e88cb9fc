from distseg.runtime.resources import (
    count_available_cores,
    get_available_memory,
    read_cgroup_core_limits,
    read_cgroup_memory_limits,
)


def write_files(directory, contents):
    for name, text in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text + "\n")


def test_read_cgroup_memory_limits_finds_the_limits_of_ancestors(tmp_path):
    version_2 = {"job/step/memory.max": "max", "job/memory.max": "4000", "job/memory.high": "3000"}
    write_files(tmp_path, version_2 | {"memory/slurm/job/memory.limit_in_bytes": "2000"})
    assert sorted(read_cgroup_memory_limits("0::/job/step\n", tmp_path)) == [3000, 4000]
    assert list(read_cgroup_memory_limits("3:cpu:/job\n4:memory:/slurm/job\n", tmp_path)) == [2000]


def test_read_cgroup_core_limits_rounds_quotas_up(tmp_path):
    version_2 = {"job/step/cpu.max": "max 100000", "job/cpu.max": "250000 100000"}
    quotas = {"cpu/job/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_quota_us": "50000"}
    periods = {"cpu/job/cpu.cfs_period_us": "100000", "cpu/cpu.cfs_period_us": "100000"}
    write_files(tmp_path, version_2 | quotas | periods)
    assert list(read_cgroup_core_limits("0::/job/step\n", tmp_path)) == [3]
    assert list(read_cgroup_core_limits("3:cpu,cpuacct:/job\n4:cpuset:/other\n", tmp_path)) == [1]


def test_a_slurm_allocation_limits_cores_and_memory(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "2000")
    assert count_available_cores() == 1
    assert get_available_memory() == int(0.8 * 2000 * 2**20)
    monkeypatch.delenv("SLURM_MEM_PER_NODE")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "1000")
    assert get_available_memory() == int(0.8 * 1000 * 2**20)
