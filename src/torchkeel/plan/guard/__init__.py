"""Keeps a planned program from changing files, and from sending invented values away.

A `seccomp` filter stops the program at each of the `syscalls` that takes a path or sends, and the
`tracer` hands it to the `guard`. For files, the `emulator` answers: the `view` says where a path
leads, the `overlay` changes that view, and the bytes go to the `store`. `sends` judges the rest,
with `sockets` and `requests`. Only `publishing` touches the real files, for downloads and for what
`keeping` lets stay.
"""
