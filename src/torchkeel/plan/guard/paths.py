import os


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def absolute(path: str | bytes | os.PathLike[str], folder: int = -1) -> str:
    name = os.fsdecode(path)
    if name.startswith("/"):
        return name
    return os.path.join(os.getcwd() if folder < 0 else os.readlink(f"/proc/self/fd/{folder}"), name)
