"""Tells a download from any other use of a connection, by what the program is about to send.

A download is an HTTP GET or HEAD without a body. Even that can carry a result, as in
/log?loss=0.5, so one with a query must show that it reads a file.
"""

import re

HEAD_BYTES = 16 << 10  # servers refuse longer headers too

_READING = re.compile(rb"(?:GET|HEAD|CONNECT) ([^ ?]+)(\?[^ ]+)?\?? HTTP/1\.[01]\r\n")
_ENDS_IN_A_NUMBER = re.compile(rb"[/=]-?\d+\.\d+/?$")
# A range, or the marks of a signed request or URL for an object store.
_READS_A_FILE = re.compile(
    rb"(?i)\r\n(x-ms-)?range:|/s3/aws4_request|[?&]((x-amz-|x-goog-)?signature=|sig=|alt=media)"
)
_BODY_LENGTH = re.compile(rb"(?i)\r\ncontent-length: *(\d{1,18})")


class Requests:
    def __init__(self) -> None:
        self.known: set[bytes] = set()  # expressions for the requests of clients that we know
        self._body_left: dict[int, int] = {}  # of such a request, by connection

    def is_download(self, connection: int, start: bytes, size: int) -> bool:
        """`start` holds the first bytes of the `size` that are about to be sent."""
        left = self._body_left.pop(connection, 0)
        if size > left:
            head, end, _ = start.partition(b"\r\n\r\n")
            if not end:
                return False
            if any(re.match(pattern, head) for pattern in self.known):
                left = int(length[1]) if (length := _BODY_LENGTH.search(head)) else 0
            elif _only_reads(head + end):
                left = 0
            else:
                return False
            size -= len(head + end)
        if size < left:
            self._body_left[connection] = left - size
        return size <= left


def _only_reads(head: bytes) -> bool:
    """CONNECT asks a proxy for a tunnel, and what goes through that is judged in its turn."""
    if not (line := _READING.match(head)):
        return False
    may_carry_a_result = line[2] or _ENDS_IN_A_NUMBER.search(line[1])
    return not may_carry_a_result or bool(_READS_A_FILE.search(head))
