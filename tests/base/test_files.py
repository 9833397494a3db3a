import json
import os

import pytest

from torchkeel.base.errors import InputError
from torchkeel.base.files import check_writable, open_whole, write_json


def test_a_failed_write_keeps_the_old_file_and_leaves_no_draft(tmp_path):
    target = tmp_path / "result"
    target.write_text("old")

    def write_half():
        with open_whole(target) as file:
            file.write(b"half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert target.read_text() == "old"
    assert list(tmp_path.iterdir()) == [target]


def test_links_and_permissions_survive(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(mode=0o600)
    link.symlink_to(target)
    write_json(link, {"devices": []})
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o600
    assert json.loads(target.read_text()) == {"schema_version": 1, "devices": []}


def test_a_pipe_is_written_not_replaced(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    with open_whole(pipe) as file:
        file.write(b"data")
    assert os.read(reader, 10) == b"data"
    assert pipe.is_fifo()
    os.close(reader)


def test_a_dash_is_standard_output(capfd):
    write_json("-", {"devices": []})
    assert json.loads(capfd.readouterr().out)["devices"] == []


def test_unwritable_paths_are_named(tmp_path):
    with pytest.raises(InputError, match="doesn't exist"):
        check_writable(str(tmp_path / "missing" / "out.json"))
    with pytest.raises(InputError, match="not of a folder"):
        check_writable(str(tmp_path))
    with pytest.raises(InputError, match="No such file"):
        write_json(tmp_path / "missing" / "out.json", {})
