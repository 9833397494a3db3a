"""A folder that stands in for / and holds the kernel files that describe memory."""

GiB = 2**30
V1_UNLIMITED = 9223372036854771712


class MockHost:
    def __init__(self, root, total=64 * GiB, available=60 * GiB):
        self.root, self.total = root, total
        self.set_available(available)

    def write(self, path, text):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{text}\n")

    def set_available(self, available, swap=0):
        self.write(
            "proc/meminfo",
            f"MemTotal: {self.total >> 10} kB\nMemFree: 0 kB\n"
            f"MemAvailable: {available >> 10} kB\nSwapFree: {swap >> 10} kB",
        )

    def join(self, version, path, mounted="/"):
        """Put the process in cgroup `path`, with cgroup `mounted` at /sys/fs/cgroup."""
        membership, filesystem = {
            1: (f"5:cpu:/elsewhere\n4:memory:{path}", "cgroup cgroup rw,memory"),
            2: (f"0::{path}", "cgroup2 cgroup2 rw"),
        }[version]
        self.version = version
        self.write("proc/self/cgroup", membership)
        self.write(
            "proc/self/mountinfo",
            "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
            f"30 20 0:26 {mounted} /sys/fs/cgroup rw shared:4 - {filesystem}",
        )

    def set_cgroup(self, folder, limit, used=0, file_cache=0):
        files = {
            1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
            2: ("memory.max", "memory.current", ""),
        }
        limit_file, usage_file, prefix = files[self.version]
        half = file_cache // 2
        self.write(f"sys/fs/cgroup/{folder}/{limit_file}", limit)
        self.write(f"sys/fs/cgroup/{folder}/{usage_file}", used)
        self.write(
            f"sys/fs/cgroup/{folder}/memory.stat",
            f"anon 1\n{prefix}inactive_file {half}\n{prefix}active_file {half}",
        )
