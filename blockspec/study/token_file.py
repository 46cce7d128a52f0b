"""Files of token ids: `.npy`, whose header gives the dtype, and raw `.bin`, which has no header."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockspec.errors import BlockspecError

TOKEN_FILE_SUFFIXES = (".npy", ".bin")
SAMPLE_TOKENS = 1 << 20
DTYPE_HINT = "set token_dtype to the dtype that it was written with, as in --with token_dtype=int32"

TokenIds = NDArray[np.integer[Any]]


@dataclass(frozen=True)
class TokenFile:
    """Memory-mapped when opened, so that it is sent to another process as a path."""

    path: Path
    dtype: str | None  # None for the .npy format

    def open(self) -> TokenIds:
        try:
            if self.dtype is None:
                return np.lib.format.open_memmap(self.path, "r")  # type: ignore[no-any-return,no-untyped-call,unused-ignore]
            return np.memmap(self.path, self.dtype, "r")
        except (OSError, ValueError) as error:
            dtype = f" of {self.dtype}" if self.dtype else ""
            raise BlockspecError(f"{self.path} cannot be read as a token file{dtype}: {error}") from None


def open_token_file(path: Path, token_dtype: str | None, vocab_size: int) -> TokenFile:
    """Choose the dtype of `path`, and raise BlockspecError if its content contradicts a dtype chosen by default."""
    with path.open("rb") as file:
        has_header = file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
    if has_header or path.suffix.lower() == ".npy":
        if token_dtype is not None:
            raise BlockspecError(f"token_dtype has no effect: {path} is in the .npy format, which names its dtype")
        return TokenFile(path.resolve(), None)
    token_file = TokenFile(path.resolve(), token_dtype or ("uint16" if vocab_size <= 1 << 16 else "uint32"))
    if evidence := _find_dtype_mismatch(token_file.open()):
        message = f"{path} does not look like {token_file.dtype}: {evidence}; {DTYPE_HINT}"
        if token_dtype is None:
            raise BlockspecError(message)
        logging.getLogger("blockspec").warning(message)
    return token_file


def _find_dtype_mismatch(ids: TokenIds) -> str | None:
    """Return evidence that `ids` were written with another item size, or None."""
    sample = ids[:SAMPLE_TOKENS]
    min_nonzero_count, max_nonzero_count = sorted(np.count_nonzero(sample[parity::2]) for parity in (0, 1))
    # Alternating zeros are the high half of a wider integer, in either byte order.
    if 100 * min_nonzero_count < max_nonzero_count and len(sample) > 1:
        return "every other id is 0"
    content = sample.tobytes()
    if ids.itemsize > 1 and content.isascii() and 0 not in content:
        return "every byte is an ASCII character, as in text or uint8 ids"
    return None
