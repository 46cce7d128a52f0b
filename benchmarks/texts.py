"""Benchmark inputs. Long texts come from Python or the operating system, so nothing is downloaded."""

import random
import sys
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer

# The GPL where the system has it, and otherwise Python's own licence.
LICENCES = [
    Path("/usr/share/common-licenses/GPL-3"),
    Path(sysconfig.get_path("stdlib"), "LICENSE.txt"),
    Path(sys.base_prefix, "LICENSE.txt"),
]
LICENCE = next(filter(Path.exists, LICENCES))
OPEN_ENDED = [
    "Why is the sky blue, and why are sunsets red?",
    "Write a short story about a cook who loses her sense of taste.",
    "Give me advice on preparing for a long walk in the mountains.",
    "Explain how a hash table works.",
]
EDITING = [
    """Rename the variable `n` to `count` in this function, and reply with the whole function.

def summarize(values):
    n = len(values)
    if n == 0:
        raise ValueError("there is nothing to summarize")
    mean = sum(values) / n
    spread = sum((value - mean) ** 2 for value in values) / n
    return {"mean": mean, "variance": spread, "smallest": min(values), "largest": max(values)}""",
    """Correct the spelling in this text, and reply with the corrected text.

The libary opens at nine every morning exept Sunday. Visitors may borrow up to six books at a time, and must return \
them within three weeks. Late books cost ten cents a day. The reading room on the second floor is reserved for quiet \
study, and food is not alowed anywhere in the building.""",
    """Change the port to 9090 in this JSON, and reply with the whole JSON.

{"service": "inventory", "port": 8080, "workers": 4, "database": {"name": "stock", "user": "reader", "pool_size": 10}, \
"logging": {"level": "info", "format": "json"}, "features": ["search", "export", "alerts"]}""",
    """Rewrite this notice, replacing Monday with Thursday and changing nothing else.

The water supply to the north wing will be turned off on Monday between eight and noon, while the old pipes under the \
kitchen are replaced. Please fill any bottles that you need before Monday morning. The south wing is not affected, and \
its washrooms will stay open to everybody.""",
]


class InputBuilder:
    def __init__(self, checkpoint: Path) -> None:
        self.tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()

    def tokenize_prompts(self, texts: list[str], template: str) -> list[list[int]]:
        return [self.tokenizer.encode(template.format(text)).ids for text in texts]

    def tokenize_licence(self, chunk_count: int, length: int = 512) -> list[list[int]]:
        ids = self.tokenizer.encode(LICENCE.read_text("utf-8")).ids
        return np.reshape(ids[: chunk_count * length], (chunk_count, length)).tolist()  # type: ignore[no-any-return]

    def build_batches(self, order: str, count: int, batch_size: int = 32) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return (ids, mask) batches. `order` is `arriving`, `sorted` (by length) or `unpadded` (128-token rows)."""
        self.tokenizer.enable_truncation(128 if order == "unpadded" else 256)
        texts = sample_paragraphs(count * batch_size, min_length=900 if order == "unpadded" else 1)
        rows = [encoding.ids for encoding in self.tokenizer.encode_batch(texts)]
        rows = sorted(rows, key=len) if order == "sorted" else rows
        batches = []
        for start in range(0, len(rows), batch_size):
            lengths = np.array([len(row) for row in rows[start : start + batch_size]])
            mask = np.arange(lengths.max()) < lengths[:, None]
            ids = np.zeros(mask.shape, np.int64)
            ids[mask] = np.concatenate(rows[start : start + batch_size])
            batches.append((ids, mask.astype(np.int64)))
        return batches


def sample_paragraphs(count: int, min_length: int = 1) -> list[str]:
    """Return a fixed sample of `count` paragraphs of Python's reference manual, merged to `min_length` characters."""
    merged = [""]
    for paragraph in "\n\n".join(text for _, text in sorted(topics.items())).split("\n\n"):
        if len(merged[-1]) >= min_length:
            merged.append("")
        merged[-1] = " ".join([*merged[-1].split(), *paragraph.split()])
    return random.Random(0).sample(merged[:-1], count)
