import psutil
import pytest

from mock_host import V1_UNLIMITED, GiB, MockHost
from torchkeel.hardware.host_memory import huge_page_mode, total_memory


@pytest.fixture
def host(tmp_path):
    return MockHost(tmp_path)


def test_without_cgroups_the_total_is_the_hosts(host):
    assert total_memory(host.root) == (64 * GiB, None)


def test_without_proc_the_total_still_is_the_hosts(tmp_path):
    assert total_memory(tmp_path).bytes == psutil.virtual_memory().total


@pytest.mark.parametrize(("version", "unlimited"), [(1, V1_UNLIMITED), (2, "max")])
def test_the_tightest_ancestor_binds(host, version, unlimited):
    host.join(version, "/pods/pod/job")
    host.set_cgroup("pods/pod/job", unlimited)
    assert total_memory(host.root).bytes == 64 * GiB
    host.set_cgroup("pods/pod", 8 * GiB)
    host.set_cgroup("pods", 4 * GiB)
    host.set_cgroup("pods/neighbour", 1 * GiB)
    total = total_memory(host.root)
    assert total.bytes == 4 * GiB
    assert total.source.endswith("sys/fs/cgroup/pods")


@pytest.mark.parametrize(
    ("version", "path", "mounted"),
    [
        (2, "/", "/"),  # a cgroup namespace
        (2, "/../../elsewhere", "/"),  # moved out of the namespace's root
        (2, "/", "/../.."),  # mounted from outside the namespace
        (1, "/docker/abc", "/docker/abc"),  # only the container's own group is mounted
        (1, "/my job", r"/my\040job"),
    ],
)
def test_containers_find_their_limit_at_the_mount_point(host, version, path, mounted):
    host.join(version, path, mounted)
    host.set_cgroup(".", 2 * GiB)
    assert total_memory(host.root).bytes == 2 * GiB


def test_v1_reports_the_limit_of_hidden_ancestors(host):
    host.join(1, "/docker/abc", "/docker/abc")
    host.set_cgroup(".", V1_UNLIMITED)
    host.write("sys/fs/cgroup/memory.stat", f"hierarchical_memory_limit {3 * GiB}")
    assert total_memory(host.root).bytes == 3 * GiB


def test_unreadable_limits_are_ignored(host):
    host.join(2, "/job")
    host.set_cgroup("job", "nonsense")
    assert total_memory(host.root).bytes == 64 * GiB


def test_a_cgroups_name_may_hold_what_python_takes_for_a_line_break(host):
    host.join(2, "/a\x0cb")
    host.set_cgroup("a\x0cb", 2 * GiB)
    assert total_memory(host.root).bytes == 2 * GiB


def test_huge_page_mode(host):
    assert huge_page_mode(host.root) == "unavailable"
    host.write("sys/kernel/mm/transparent_hugepage/enabled", "always [madvise] never")
    assert huge_page_mode(host.root) == "madvise"
