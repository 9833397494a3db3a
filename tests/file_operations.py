"""A program that makes seeded, random changes to files, and prints all that it observes.

    python file_operations.py FIRST_SEED COUNT

It works in one folder for each seed, from Python, through the C library and in a shell. That folder
lies in the project, the home or a cache, by turns.
"""

import ctypes
import json
import os
import random
import shutil
import stat
import subprocess
import sys

from torchkeel.base import guard

WEIGHTS = b"\0invented\0"
NAMES = ["a", "b", "c", "old", "new", "link", "old/a", "old/b", "old/sub", "old/sub/a", "new/a"]
NAMES += ["new/sub", "new/sub/a", "link/a", "old/../b", "new/../a", "./old//a", "alias"]
PLACES = ["project", "home", "home/.cache/huggingface/hub", "volume", "project/__pycache__"]
STEPS = 40

libc = ctypes.CDLL(None, use_errno=True)
libc.fopen.restype = ctypes.c_void_p


def write(path, mode, data):
    with open(path, mode) as file:
        file.write(data)


def native(name, *arguments):
    if getattr(libc, name)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), name)


def native_write(path, mode, data):
    if not (file := libc.fopen(path.encode(), mode)):
        raise OSError(ctypes.get_errno(), "fopen")
    libc.fwrite(data, 1, len(data), ctypes.c_void_p(file))
    libc.fclose(ctypes.c_void_p(file))


def shell(script, *arguments):
    command = ["sh", "-c", script, "sh", *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    return done.returncode == 0, done.stdout.hex()


def in_folder(folder, act):
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        return act(descriptor)
    finally:
        os.close(descriptor)


def chmod_file(path):
    if os.path.isfile(path):
        os.chmod(path, 0o640)


OPERATIONS = {
    "overwrite": lambda p, q, data: write(p, "wb", data),
    "append": lambda p, q, data: write(p, "ab", data),
    "edit": lambda p, q, data: write(p, "r+b", data),
    "create": lambda p, q, data: write(p, "xb", data),
    "truncate": lambda p, q, data: os.truncate(p, len(data) % 3),
    "remove": lambda p, q, data: os.remove(p),
    "rmdir": lambda p, q, data: os.rmdir(p),
    "rmtree": lambda p, q, data: shutil.rmtree(p),
    "makedirs": lambda p, q, data: os.makedirs(p),
    "rename": lambda p, q, data: os.replace(p, q),
    "link": lambda p, q, data: os.link(p, q),
    "symlink": lambda p, q, data: os.symlink(q.replace("..", "."), p),
    "copy": lambda p, q, data: shutil.copy2(p, q),
    "chmod": lambda p, q, data: chmod_file(p),
    "utime": lambda p, q, data: os.utime(p, (1, 1)),
    "list": lambda p, q, data: sorted(os.listdir(p)),
    "unlinkat": lambda p, q, data: in_folder(p, lambda fd: os.remove("a", dir_fd=fd)),
    "renameat": lambda p, q, data: in_folder(p, lambda fd: os.rename(q, "b", dst_dir_fd=fd)),
    "fopen w": lambda p, q, data: native_write(p, b"w", data),
    "fopen a": lambda p, q, data: native_write(p, b"a", data),
    "c rename": lambda p, q, data: native("rename", p.encode(), q.encode()),
    "c remove": lambda p, q, data: native("remove", p.encode()),
    "c mkdir": lambda p, q, data: native("mkdir", p.encode(), 0o755),
    "sh >>": lambda p, q, data: shell('cat "$1" > c.tmp && cat c.tmp >> "$2"', p, q),
    "sh mv": lambda p, q, data: shell('mv "$1" "$2"', p, q),
    "sh rm": lambda p, q, data: shell('rm -r "$1"', p),
    "sh cd": lambda p, q, data: shell('cd "$1" && echo line >> a && ls', p),
    "sh pwd": lambda p, q, data: shell('top=$(pwd -P); cd "$1" && pwd -P | cut -c${#top}-', p),
    "sh sed": lambda p, q, data: shell('sed -i s/e/E/ "$1"', p),
}


def observe(folder="."):
    seen = {}
    for entry in os.scandir(folder):
        if entry.is_symlink():
            seen[entry.path] = ["link", os.readlink(entry.path)]
        elif entry.is_dir():
            seen |= {entry.path: ["folder"], **observe(entry.path)}
        else:
            with open(entry.path, "rb") as file:
                seen[entry.path] = [stat.filemode(entry.stat().st_mode), file.read().hex()]
    return seen


def run(seed):
    choose, steps = random.Random(seed), []
    for step in range(STEPS):
        name, paths = choose.choice(list(OPERATIONS)), choose.choices(NAMES, k=2)
        data = WEIGHTS if choose.random() < 0.2 else b"step %d\n" % step
        try:
            result = OPERATIONS[name](*paths, data)
        except OSError as error:
            result = f"errno {error.errno}"
        steps.append([name, *paths, result, observe()])
    return steps


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    root = os.path.dirname(os.getcwd())
    guard.note_invention()
    for seed in range(first, first + count):
        os.chdir(f"{root}/{PLACES[seed % len(PLACES)]}/{seed}")
        print(json.dumps(run(seed)))
