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
from torchkeel.launch.usage import measure_usage
from torchkeel.report.run_summary import summary_lines

Record = dict[str, Any]  # "usage", and "snapshot" if the process recorded one


def report(job: Job, scope: int | None) -> None:
    options = job.options
    own = [] if scope is None else [_own_record(scope, options)]
    try:
        with open_spool(options.get("spool")) as spool:
            # Under a shell script, a leader that has nothing to add stays silent.
            earlier = spool.records() if spool and job.is_leader else []
            is_news = own or any(record["leader"] == job.pid for record in earlier)
            if spool and not job.is_launched:
                for record in own:
                    spool.append(record | {"leader": job.leader})
            if job.is_launched or (job.is_leader and is_news):
                _publish(_in_order(own + earlier), options)
    except OSError as error:
        tell(f"the result of process {job.pid} is lost: {error.strerror}")


def _own_record(scope: int, options: dict[str, Any]) -> Record:
    record: Record = {"usage": measure_usage(scope)}
    wanted = options.get("record") or options.get("html")
    if wanted and not _is_data_loader_worker():
        from torchkeel.cpu.native import native
        from torchkeel.cpu.snapshots import take_snapshot
        from torchkeel.snapshot.writing import to_dict

        snapshot = take_snapshot()
        native.empty_caches()  # makes room for what follows, in a job that is short of it
        record["snapshot"] = to_dict(snapshot)
    return record


def _is_data_loader_worker() -> bool:
    return sys.modules["torch"].utils.data.get_worker_info() is not None


def _in_order(records: list[Record]) -> list[Record]:
    """Ranks in order, then the others from the largest down. A bare launcher is left out."""

    def place(record: Record) -> tuple[bool, int, int]:
        usage = record["usage"]
        return usage["rank"] is None, usage["rank"] or 0, -usage["peak_allocated_bytes"]

    busy = [record for record in records if record["usage"]["peak_allocated_bytes"]]
    return sorted(busy or records[:1], key=place)


def _publish(records: list[Record], options: dict[str, Any]) -> None:
    usages = [record["usage"] for record in records]
    recorded = [record for record in records if "snapshot" in record]
    written = []
    if options.get("json"):
        devices = usages or [measure_usage(None)]
        written += _write(options["json"], lambda path: write_json(path, {"devices": devices}))
    if recorded and options.get("record"):
        written += _write_snapshots(recorded, options["record"])
    if recorded and options.get("html"):
        written += _write(options["html"], lambda path: _write_html(recorded, path))
    if not recorded and (options.get("record") or options.get("html")):
        tell("nothing was recorded, since no process used the heap")
    if not options.get("quiet"):
        tell(*summary_lines(usages, [path for path in written if path != STDOUT]))


def _write_snapshots(records: list[Record], path: str) -> list[str]:
    """The first process gets the name that was asked for; the others, that name with a label."""
    from torchkeel.snapshot.writing import save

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
    from torchkeel.snapshot.parsing import from_dict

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
