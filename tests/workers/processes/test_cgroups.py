"""The limits of control groups, read from copies of the kernel's files."""

import pytest

from evals_workers.processes.cgroups import find_memory_cgroup, iter_cpu_quotas


@pytest.fixture
def write_hierarchy(tmp_path):
    """Write /proc/self and a mount of the hierarchy's `root`, and return the former."""

    def write_files(membership, filesystem, files, root="/"):
        mount_point = tmp_path / "mount"
        mounts = f"1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:2 {root} {mount_point} rw shared:9 - "
        (tmp_path / "mountinfo").write_text(f"{mounts}{filesystem}\n")
        (tmp_path / "cgroup").write_text(f"{membership}\n")
        for name, content in files.items():
            (mount_point / name).parent.mkdir(parents=True, exist_ok=True)
            (mount_point / name).write_text(f"{content}\n")
        return tmp_path

    return write_files


def test_container_limits_are_read_from_root_group(write_hierarchy):
    files = {"memory.max": 4096, "cpu.max": "150000 100000"}
    directory = write_hierarchy("0::/", "cgroup2 cgroup2 rw", files)
    assert find_memory_cgroup(directory).limit_bytes == 4096
    assert list(iter_cpu_quotas(directory)) == [1.5]


def test_lowest_limit_of_nested_groups_applies(write_hierarchy):
    files = {
        "system.slice/memory.max": 4096,
        "system.slice/memory.stat": "anon 100\nfile 3000\nshmem 20",
        "system.slice/cpu.max": "max 100000",
        "system.slice/worker.service/memory.max": 8192,
        "system.slice/worker.service/cpu.max": "200000 100000",
        "system.slice/worker.service/main/memory.max": "max",
        "system.slice/other.service/memory.max": 1,
    }
    directory = write_hierarchy("0::/system.slice/worker.service/main", "cgroup2 none rw", files)
    cgroup = find_memory_cgroup(directory)
    assert (cgroup.limit_bytes, cgroup.read_usage_bytes()) == (4096, 120)
    assert list(iter_cpu_quotas(directory)) == [2.0]


@pytest.mark.parametrize(("root", "job_directory"), [("/", "slurm/job_7/"), ("/slurm/job_7", "")])
def test_version_1_limits_are_read(write_hierarchy, root, job_directory):
    files = {
        "memory.limit_in_bytes": 4096,
        "memory.stat": "rss 1\ntotal_rss 100\ntotal_cache 3000\ntotal_shmem 20",
        "cpu.cfs_quota_us": 300000,
        "cpu.cfs_period_us": 100000,
        "step_0/cpu.cfs_quota_us": -1,
        "step_0/cpu.cfs_period_us": 100000,
    }
    files = {job_directory + name: content for name, content in files.items()}
    membership, filesystem = "4:cpu,memory:/slurm/job_7/step_0", "cgroup cgroup rw,cpu,memory"
    directory = write_hierarchy(membership, filesystem, files, root)
    cgroup = find_memory_cgroup(directory)
    assert (cgroup.limit_bytes, cgroup.read_usage_bytes()) == (4096, 120)
    assert list(iter_cpu_quotas(directory)) == [3.0]


def test_system_without_control_groups_has_no_limits(tmp_path):
    assert (find_memory_cgroup(tmp_path), list(iter_cpu_quotas(tmp_path))) == (None, [])
