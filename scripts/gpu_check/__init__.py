"""`make gpu-check`: proves the kit's programs on this machine's GPU. It installs nothing."""


class CannotCheckError(Exception):
    """This machine, or the kit, lacks something that every stage needs."""
