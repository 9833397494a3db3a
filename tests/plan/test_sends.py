"""Once something is invented, only downloads leave a plan. Every server here is on loopback."""

import contextlib
import shutil
import socket
import ssl
import subprocess
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from plans import line_of, plan
from torchkeel.plan.guard.requests import Requests

PROGRAM = """
import asyncio, ctypes, http.client, os, socket, ssl, subprocess, sys
from torchkeel.base.guard import note_invention
port = int(sys.argv[1])
"""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.server.received.append(f"{self.command} {self.path} {body}".strip())
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def web_server(context=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received = []
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def planned(folder, source, port=0):
    source = PROGRAM + textwrap.dedent(source)
    return plan(folder, source, program=["program.py", str(port)], env={"no_proxy": "*"})


def assert_ended_at(result, folder, text, peer):
    ended = result.json["ended"]
    assert (ended["by"], ended["path"]) == ("upload", peer), result.stderr
    assert ended["site"]["line"] == line_of(folder, text)
    assert f"before the program could send something to {peer}" in result.text


@pytest.mark.parametrize(
    "statement",
    [
        "early.sendall(b'result')",
        "early.sendmsg([b'GET /file HTTP/1.1\\r\\n\\r\\n', b'result'])",
        "os.writev(early.fileno(), [b'result'])",
        "early.sendfile(open('program.py', 'rb'))",
        "ctypes.PyDLL(None).write(early.fileno(), b'result', 6)",  # which keeps the GIL
        "older_child.communicate(b'result\\n')",
    ],
)
def test_nothing_more_is_sent_on_a_connection_that_was_open(tmp_path, statement):
    source = f"""
        early = socket.create_connection(("127.0.0.1", port))
        older_child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=early)
        early.sendall(b"before")
        note_invention()
        {statement}
        """
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        result = planned(tmp_path, source, port)
        with server.accept()[0] as connection:
            assert connection.makefile("rb").read() == b"before"
    assert_ended_at(result, tmp_path, statement, f"127.0.0.1:{port}")


@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX])
@pytest.mark.parametrize("statement", ["sendto(b'1', peer)", "connect(peer), own.send(b'1')"])
def test_no_datagram_is_sent(tmp_path, monkeypatch, family, statement):
    monkeypatch.chdir(tmp_path)
    with socket.socket(family, socket.SOCK_DGRAM) as server:
        server.bind("socket" if family == socket.AF_UNIX else ("127.0.0.1", 0))
        source = f"""
            own, peer = socket.socket({family:d}, socket.SOCK_DGRAM), {server.getsockname()!r}
            note_invention()
            own.{statement}
            """
        assert planned(tmp_path, source).json["ended"]["by"] == "upload"
        with pytest.raises(BlockingIOError):
            server.recv(1, socket.MSG_DONTWAIT)


def test_the_plans_own_processes_still_talk(tmp_path):
    source = """
        import multiprocessing
        note_invention()
        for family, address in (
            (socket.AF_INET, ("127.0.0.1", 0)), (socket.AF_INET, ("", 0)),
            (socket.AF_UNIX, "socket"), (socket.AF_UNIX, f"\\0test-{os.getpid()}"),
        ):
            server = socket.socket(family)
            server.bind(address), server.listen()
            if not os.fork():
                client = socket.socket(family)
                client.connect(server.getsockname()), client.send(b"result"), os._exit(0)
            os.wait()
            connection = server.accept()[0]
            assert connection.recv(6) == b"result"
            assert family == socket.AF_UNIX or connection.send(b"too late")
        with multiprocessing.get_context("fork").Manager() as manager:
            assert manager.list([1])[0] == 1
        socket.getaddrinfo("localhost", 80, flags=socket.AI_ADDRCONFIG)
        """
    result = planned(tmp_path, source)
    assert (result.json["ended"]["by"], result.json["ended"]["exit_status"]) == ("exit", 0)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_a_later_program_may_download_but_not_post(tmp_path):
    source = """
        subprocess.run([sys.executable, "-c", "import torch; torch.ones(1 << 20, device='cuda').sum().item()"])
        subprocess.run(["curl", "-q", f"http://127.0.0.1:{port}/data"])
        subprocess.run(["curl", "-q", "-d", "0.5", f"http://127.0.0.1:{port}/score"])
        """  # noqa: E501
    with web_server() as server:
        result = planned(tmp_path, source, server.server_port)
    assert server.received == ["GET /data"]
    assert_ended_at(result, tmp_path, "/score", f"127.0.0.1:{server.server_port}")
    assert result.json["devices"][0]["peak_allocated_bytes"] >= 4 << 20


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@pytest.mark.parametrize(
    "statement",
    [
        "ask('POST', '/score', b'0.5')",
        "ask('GET', '/log?loss=0.5')",
        "asyncio.run(ask_later(b'POST /score'))",
        "subprocess.run(['openssl', 's_client', '-connect', f'127.0.0.1:{port}'], input=b'0.5')",
    ],
)
def test_under_tls_downloads_go_on_and_nothing_else(tmp_path, statement):
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    more = "-addext subjectAltName=IP:127.0.0.1 -keyout key -out certificate"
    subprocess.run(f"{make} {more}".split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    source = f"""
        context = ssl.create_default_context(cafile="certificate")
        early = http.client.HTTPSConnection("127.0.0.1", port, context=context)
        def ask(*request):
            early.request(*request), early.getresponse().read()
        async def ask_later(request):
            reader, writer = await asyncio.open_connection("127.0.0.1", port, ssl=context)
            writer.write(request + b" HTTP/1.1\\r\\n\\r\\n"), await reader.readline()
        ask("POST", "/before", b"1")
        note_invention()
        ask("GET", "/first"), early.close(), ask("GET", "/second")
        asyncio.run(ask_later(b"GET /third"))
        {statement}
        """
    with web_server(context) as server:
        result = planned(tmp_path, source, server.server_port)
    assert server.received == ["POST /before 1", "GET /first", "GET /second", "GET /third"]
    assert result.json["ended"]["by"] == "upload", result.stderr


@pytest.mark.parametrize(
    ("line", "headers", "is_download"),
    [
        ("HEAD /v1.0/model-1.5.bin", "", True),
        ("CONNECT example.org:443", "", True),
        ("GET /shard.tar?X-Amz-Signature=1f", "", True),
        ("GET /shard.tar?version=2", "Range: bytes=0-9\r\n", True),
        ("GET /notify?text=done", "", False),
        ("GET /score/0.5", "", False),
        ("PUT /model.bin", "", False),
        ("DELETE /runs/1", "", False),
    ],
)
def test_a_download_is_a_request_that_only_reads(line, headers, is_download):
    data = f"{line} HTTP/1.1\r\nHost: example.org\r\n{headers}\r\n".encode()
    assert Requests().is_download(1, data, len(data)) == is_download


def test_a_known_request_may_have_its_body_and_no_more():
    requests, head = Requests(), b"POST /list HTTP/1.1\r\nContent-Length: 5\r\n\r\n"
    requests.known.add(b"POST /list ")
    answers = [requests.is_download(1, data, len(data)) for data in (head, b"abc", b"de", b"f")]
    assert answers == [True, True, True, False]
