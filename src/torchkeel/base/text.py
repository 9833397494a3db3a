"""Keeps users' text inert on its way to a terminal."""


def printable(text: str) -> str:
    """Escape line breaks, terminal controls and undecodable bytes, leaving other text as it is."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
