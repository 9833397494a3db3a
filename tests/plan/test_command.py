"""The command's options and outputs, and the uploads that it withholds."""

import http.server
import json
import sys
import threading

import pytest

from plans import plan
from processes import torchkeel
from torchkeel.cli import main


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("train.py", 2, "--device"),
        ("--device t4", 2, "name a program"),
        ("--device a1000 train.py", 2, "did you mean"),
        ("--device t4 --steps 0 train.py", 2, "nor 'all'"),
        ("--device t4 --conf nonsense:1 train.py", 2, "nonsense"),
        ("--device t4 --json train.py train.py", 2, "is a program"),
        ("--device t4 --allow-writes= train.py", 2, "needs the name"),
        ("--device t4 --html no/where.html train.py", 1, "doesn't exist"),
        ("--device t4 missing.py", 1, "no such file"),
        ("--device t4 sh train.py", 1, "put -- before it"),
        ("--device t4 --world-size 0 train.py", 2, "above 0"),
        ("--device t4 --world-size 9999999 train.py", 2, "at most"),
        ("--device t4 --world-size 8 --rank 8 train.py", 2, "0 to 7"),
        ("--device t4 --world-size 8 --rank -1 train.py", 2, "count from 0"),
        ("--device t4 --rank 1 train.py", 2, "needs --world-size"),
        ("--device t4,a100-mig-1g-10gb --world-size 2 train.py", 2, "only one MIG slice"),
        ("--device t4 --cards 65 train.py", 2, "at most"),
        ("--device t4 --cards 2 --world-size 2 train.py", 2, "choose one"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(
    tmp_path, monkeypatch, capsys, arguments, status, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("open('ran', 'w')")
    try:
        assert main(["plan", *arguments.split()]) == status
    except SystemExit as exit:
        assert exit.code == status  # noqa: PT017
    assert message in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


def test_a_command_that_cannot_start_is_one_line():
    result = torchkeel("plan", "--device", "t4", "--", "no-such-command")
    assert result.returncode == 1
    lines = [line for line in result.stderr.splitlines() if "building the virtual GPU" not in line]
    assert lines == ["torchkeel: can't start no-such-command: No such file or directory"]


def test_the_program_has_its_arguments_input_and_traceback(tmp_path):
    source = "import sys; print(sys.argv[1:], input()); 1 / 0"
    result = plan(tmp_path, source, program=["program.py", "--steps", "x"], input="typed\n")
    assert (result.returncode, result.stdout) == (1, "['--steps', 'x'] typed\n")
    assert result.stderr.startswith("Traceback")
    assert "torchkeel/" not in result.stderr


def test_json_has_standard_output_to_itself():
    program = ["--", sys.executable, "-c", "print('hello')"]
    result = torchkeel("plan", "--device", "t4", "--steps", "all", "--json", "-", *program)
    answer = json.loads(result.stdout)
    assert (result.returncode, answer["schema_version"], answer["verdict"]) == (4, 1, "cannot_tell")
    assert answer["devices"][0]["peak_allocated_bytes"] == 0
    assert answer["devices"][0]["peak_reserved_bytes"] == 0
    assert result.stderr.startswith("hello\n")


@pytest.fixture
def hub():
    """A stand-in for the hub, on loopback, which notes each request."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.command)
            self.send_error(404)

        do_POST = do_PUT = do_DELETE = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_the_hub_is_read_but_never_changed(tmp_path, hub):
    result = plan(
        tmp_path,
        """
        import huggingface_hub as hub
        name = hub.create_repo("model", exist_ok=True).repo_id
        api = hub.HfApi()
        api.upload_folder(repo_id=name, folder_path=".", run_as_future=True).result().commit_url
        hub.upload_file(path_or_fileobj=b"x", path_in_repo="x", repo_id=name)
        api.delete_repo(name)
        try:
            api.model_info(name)
        except hub.errors.HfHubHTTPError:
            pass
        """,
        env={
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "no_proxy": "127.0.0.1",
        },
    )
    assert result.json["ended"]["exit_status"] == 0, result.stderr
    assert set(hub.requests) == {"GET"}
    calls = ["create_repo", "delete_repo", "upload_file", "upload_folder"]
    assert result.json["withheld"] == [f"huggingface_hub.{name}" for name in calls]
