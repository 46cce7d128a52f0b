"""Exceptions for invalid input and for failed parity checks."""


class BlockspecError(Exception):
    """Bad input. The message names the cause, and the command line exits with 2."""


class ParityError(BlockspecError):
    """A graph's outputs differ from the reference model's. The command line exits with 1."""
