"""The estimate of available memory, on a mock of Linux's /proc and cgroup files."""

import pytest

from skens._utils import _memory
from skens._utils._memory import available_bytes, check_fits

GB = 10**9


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(_memory, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(_memory, "_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(_memory, "_left_under_rlimits", list)

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    write("proc/meminfo", "MemFree: 1 kB\nMemAvailable: 7000000 kB\nSwapFree: 812500 kB")
    return write


def test_the_error_gives_both_sizes_and_the_advice(write):
    check_fits(8 * GB, "cpu", "A thing", "Halve it.")
    with pytest.raises(MemoryError, match=r"A thing needs about 9.0 GB .* 8.0 GB .* Halve it\."):
        check_fits(9 * GB, None, "A thing", "Halve it.")


def test_a_limit_on_a_parent_group_counts_but_cached_files_do_not(write):
    write("proc/self/cgroup", "0::/job/step")
    for group, limit in (("job/step", "max"), ("job", 4 * GB)):
        write(f"cgroup/{group}/memory.max", limit)
        write(f"cgroup/{group}/memory.current", 3 * GB)
    write("cgroup/job/memory.stat", f"anon {GB}\nactive_file {GB}\ninactive_file {GB}")
    assert available_bytes() == 3 * GB


def test_a_container_sees_its_group_of_version_1_at_the_root(write):
    write("proc/self/cgroup", "5:cpu:/\n4:memory:/docker/abc")
    write("cgroup/memory/memory.limit_in_bytes", 2 * GB)
    write("cgroup/memory/memory.usage_in_bytes", GB)
    assert available_bytes("cpu") == GB


def test_no_error_if_the_available_memory_is_unknown():
    assert available_bytes("meta") is None
    check_fits(10**18, "meta", "A thing", "Halve it.")
