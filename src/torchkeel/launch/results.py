"""At a process's end: leaves its result in the spool, and if it leads, reports the whole job's."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torchkeel.base.errors import TorchkeelError
from torchkeel.base.files import STDOUT, write_json
from torchkeel.base.text import tell
from torchkeel.launch.job import Job
from torchkeel.launch.spool import open_spool
from torchkeel.launch.usage import measure_usage, virtual_gpu_usages
from torchkeel.report.run_summary import summary_lines

Record = dict[str, Any]  # of a process: "usage", "virtual_gpus", and perhaps "snapshot"


def report(job: Job, scope: int | None) -> None:
    options = job.options
    own = [] if scope is None else [_own_record(job, scope)]
    try:
        with open_spool(options.get("spool")) as spool:
            # Under a shell script, a leader that has nothing to add stays silent.
            earlier = spool.records() if spool and job.is_leader else []
            is_news = own or any(record["leader"] == job.pid for record in earlier)
            if spool and not job.is_launched:
                for record in own:
                    spool.append(record | {"leader": job.leader})
            if job.is_launched or (job.is_leader and is_news):
                _publish(_in_order(own + earlier), job)
    except OSError as error:
        tell(f"the result of process {job.pid} is lost: {error.strerror}")


def _own_record(job: Job, scope: int) -> Record:
    gpus = virtual_gpu_usages() if job.virtual_gpu else []
    record: Record = {"usage": measure_usage(scope), "virtual_gpus": gpus}
    if job.records and not _is_data_loader_worker():
        record["snapshot"] = _virtual_gpu_snapshot() if gpus else _heap_snapshot()
    return record


def _heap_snapshot() -> dict[str, Any]:
    from torchkeel.cpu.native import native
    from torchkeel.cpu.snapshots import take_snapshot
    from torchkeel.snapshots.writing import to_dict

    snapshot = take_snapshot()
    native.empty_caches()  # makes room for what follows, in a job that is short of it
    return to_dict(snapshot)


def _virtual_gpu_snapshot() -> dict[str, Any]:
    from torchkeel import virtual

    gpu = virtual.active()
    return gpu.snapshot() if gpu else {}


def _is_data_loader_worker() -> bool:
    return sys.modules["torch"].utils.data.get_worker_info() is not None


def _in_order(records: list[Record]) -> list[Record]:
    """Ranks in order, then the others from the largest down. A bare launcher is left out."""

    def place(record: Record) -> tuple[bool, int, int]:
        usage = record["usage"]
        return usage["rank"] is None, usage["rank"] or 0, -usage["peak_allocated_bytes"]

    busy = [r for r in records if r["usage"]["peak_allocated_bytes"] or r["virtual_gpus"]]
    return sorted(busy or records[:1], key=place)


def _publish(records: list[Record], job: Job) -> None:
    options = job.options
    usages = [record["usage"] for record in records]
    gpus = [gpu for record in records for gpu in record["virtual_gpus"]]
    recorded = [record for record in records if "snapshot" in record]
    written = []
    if options.get("json"):
        devices = gpus + usages or [measure_usage(None)]
        written += _write(options["json"], lambda path: write_json(path, {"devices": devices}))
    if recorded and options.get("record"):
        written += _write_snapshots(recorded, options["record"])
    if recorded and options.get("html"):
        written += _write(options["html"], lambda path: _write_html(recorded, path))
    if not recorded and job.records:
        tell("nothing was recorded, since no process used the heap")
    if not options.get("quiet"):
        tell(*summary_lines(usages, gpus, [path for path in written if path != STDOUT]))


def _write_snapshots(records: list[Record], path: str) -> list[str]:
    """The first process gets the name that was asked for; the others, that name with a label."""
    from torchkeel.snapshots.writing import save

    stem, suffix = os.path.splitext(path)
    names: dict[str, Record] = {path: records[0]}
    for record in records[1:] if path != STDOUT else ():
        usage = record["usage"]
        name = f"{stem}.rank{usage['rank']}{suffix}"
        if usage["rank"] in (None, records[0]["usage"]["rank"]) or name in names:
            name = f"{stem}.pid{usage['pid']}{suffix}"
        names[name] = record
    return [
        written
        for name, record in names.items()
        for written in _write(name, partial(save, record["snapshot"]))
    ]


def _write_html(records: list[Record], path: str) -> None:
    from torchkeel.report.html import write_html
    from torchkeel.snapshots.parsing import from_dict

    snapshots = [from_dict(record["snapshot"]) for record in records]
    for snapshot, record in zip(snapshots, records, strict=True):
        snapshot.source = record["usage"]["program"]
    write_html(snapshots, path)


def _write(path: str, write: Callable[[str], None]) -> list[str]:
    """One output that fails costs neither the others nor the program's exit status."""
    try:
        write(path)
    except TorchkeelError as error:
        tell(str(error))
        return []
    except BrokenPipeError:
        return []
    return [path]
