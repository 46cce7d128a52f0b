"""Runs in onnxruntime-genai's environment, and prints each row's generated tokens and their logits."""

import json
import sys

import numpy as np
import onnxruntime_genai as og

job = json.load(sys.stdin)
model, results = og.Model(job["directory"]), []
for batch in job["batches"]:
    rows = og.Tokenizer(model).encode_batch(batch).as_numpy() if isinstance(batch[0], str) else np.array(batch)
    settings = og.GeneratorParams(model)
    settings.set_search_options(batch_size=len(rows), max_length=rows.shape[1] + job["count"])
    generator = og.Generator(model, settings)
    generator.append_tokens(rows)
    logits, tokens = [], []
    while not generator.is_done():
        logits.append(np.array(generator.get_logits()).reshape(len(rows), -1))
        generator.generate_next_token()
        tokens.append(np.array(generator.get_next_tokens()))
    results += [
        {"tokens": row_tokens.tolist(), "logits": row_logits.tolist()}
        for row_tokens, row_logits in zip(np.stack(tokens, 1), np.stack(logits, 1), strict=True)
    ]
json.dump(results, sys.stdout)
