"""Reads the line-aligned files of the public corpora."""


def read_lines(path):
    """Return the lines of `path`. Unlike `str.splitlines`, this splits only at line feeds."""
    return path.read_bytes().decode().removesuffix("\n").split("\n")
