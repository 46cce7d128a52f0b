"""A common interface to each runtime, served from a worker process. Also runs in the peers' environments."""

import json
import os
import pickle
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

Ids = list[int]
Batch = tuple[np.ndarray, np.ndarray]  # ids and mask


def shift_right(ids: Ids) -> np.ndarray:
    """Return the teacher-forcing decoder input for T5: `ids` shifted right after start token 0."""
    return np.array([[0, *ids[:-1]]])


class Engine:
    def stream(self, prompt: Ids, max_new_tokens: int, draft: bool) -> Iterator[int]:
        """Yield at most `max_new_tokens` greedy tokens, up to and including a stop token."""
        raise NotImplementedError

    def generate(self, prompts: list[Ids], max_new_tokens: int, draft: bool) -> dict[str, Any]:
        tokens, prefill_seconds, decode_seconds = [], 0.0, 0.0
        for prompt in prompts:
            start = time.perf_counter()
            stream = self.stream(prompt, max_new_tokens, draft)
            first_token = next(stream)
            first_token_time = time.perf_counter()
            tokens.append([first_token, *stream])
            prefill_seconds += first_token_time - start
            decode_seconds += time.perf_counter() - first_token_time
        return {
            "tokens": tokens,
            "first_token_seconds": prefill_seconds / len(prompts),
            "decode_seconds": decode_seconds,
        }


class BlockspecEngine(Engine):
    def __init__(self, directory: Path, threads: int) -> None:
        import blockspec

        self.session = blockspec.Session(directory, device="cpu", threads=threads)

    def stream(self, prompt: Ids, max_new_tokens: int, draft: bool) -> Iterator[int]:
        return self.session.stream(prompt, max_new_tokens, draft=draft)

    def compute_logits(self, ids: Ids) -> np.ndarray:
        decoder_inputs = {"decoder_input_ids": shift_right(ids)} if self.session.interface.encoder else {}
        return np.asarray(self.session.run([ids], **decoder_inputs)[0])

    def embed_batches(self, batches: list[Batch]) -> np.ndarray:
        return np.concatenate([self.session.run(ids, mask) for ids, mask in batches])

    def embed(self, texts: list[str]) -> np.ndarray:
        return self.session.embed(texts, truncate=True)


class GenaiEngine(Engine):
    def __init__(self, directory: Path, threads: int) -> None:
        import onnxruntime_genai as genai  # type: ignore[import-not-found]

        config = genai.Config(str(directory))
        decoder = {"session_options": {"intra_op_num_threads": threads}}  # the default is half the cores
        config.overlay(json.dumps({"model": {"type": "decoder", "decoder": decoder}}))  # it rejects mobius's types
        self.genai, self.model = genai, genai.Model(config)

    def create_generator(self, length: int) -> Any:
        settings = self.genai.GeneratorParams(self.model)
        settings.set_search_options(do_sample=False, max_length=length)
        return self.genai.Generator(self.model, settings)

    def stream(self, prompt: Ids, max_new_tokens: int, draft: bool) -> Iterator[int]:
        generator = self.create_generator(len(prompt) + max_new_tokens)
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    def compute_logits(self, ids: Ids) -> np.ndarray:
        """Feed one token at a time, since a pruned head returns only the last position."""
        generator, rows = self.create_generator(len(ids) + 1), []
        for token in ids:
            generator.append_tokens([token])
            rows.append(np.array(generator.get_logits()).reshape(-1))
        return np.stack(rows)


class OptimumEngine(Engine):
    """Runs optimum's graphs in a minimal decoding loop, without the overhead of transformers' `generate`."""

    def __init__(self, directory: Path, threads: int) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        files = [file for file in directory.glob("*.onnx") if "merged" not in file.name]
        if len(files) > 1:  # an idle session's spin-waiting threads would compete with the running one
            options.add_session_config_entry("session.force_spinning_stop", "1")
        self.graphs = {file.stem: onnxruntime.InferenceSession(file, options) for file in files}
        self.config = json.loads((directory / "config.json").read_bytes())

    def run_graph(self, name: str, feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        graph = self.graphs[name]
        results = graph.run(None, {graph_input.name: feeds[graph_input.name] for graph_input in graph.get_inputs()})
        names = [graph_output.name.replace("present", "past_key_values") for graph_output in graph.get_outputs()]
        return dict(zip(names, results, strict=True))

    def stream(self, prompt: Ids, max_new_tokens: int, draft: bool) -> Iterator[int]:
        ids, past_length = np.array([prompt]), 0
        if "encoder_model" in self.graphs:
            mask, names = np.ones_like(ids), ("decoder_model", "decoder_with_past_model")
            (states,) = self.run_graph("encoder_model", {"input_ids": ids, "attention_mask": mask}).values()
            feeds = {"encoder_hidden_states": states, "encoder_attention_mask": mask}
            ids = np.array([[self.config["decoder_start_token_id"]]])
        else:
            names = ("model", "model")
            caches = [graph_input for graph_input in self.graphs["model"].get_inputs() if "past" in graph_input.name]
            feeds = {cache.name: np.zeros((1, cache.shape[1], 0, cache.shape[3]), np.float32) for cache in caches}
        for step in range(max_new_tokens):
            positions = np.arange(past_length, past_length := past_length + ids.shape[1])[None]
            feeds |= {
                "input_ids": ids,
                "position_ids": positions,
                "attention_mask": np.ones((1, past_length), np.int64),
            }
            feeds |= self.run_graph(names[step > 0], feeds)
            ids = feeds["logits"][:, -1:].argmax(-1)
            yield ids.item()
            if ids.item() == self.config["eos_token_id"]:
                return

    def compute_logits(self, ids: Ids) -> np.ndarray:
        """Supports only encoder-decoder models."""
        mask = np.ones((1, len(ids)), np.int64)
        (states,) = self.run_graph("encoder_model", {"input_ids": np.array([ids]), "attention_mask": mask}).values()
        feeds = {"input_ids": shift_right(ids), "encoder_hidden_states": states, "encoder_attention_mask": mask}
        return np.asarray(self.run_graph("decoder_model", feeds)["logits"][0])

    def embed_batches(self, batches: list[Batch]) -> np.ndarray:
        sums = []
        for ids, mask in batches:
            feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
            sums.append((mask[:, None].astype(np.float32) @ self.run_graph("model", feeds)["last_hidden_state"])[:, 0])
        return np.concatenate(sums)  # no need to normalise: compared by cosine similarity


class SentenceTransformersEngine(Engine):
    def __init__(self, directory: Path, threads: int) -> None:
        from sentence_transformers import SentenceTransformer  # type: ignore[import-not-found]

        self.model = SentenceTransformer(str(directory), device="cpu")

    def embed(self, texts: list[str]) -> np.ndarray:
        return np.asarray(self.model.encode(texts, batch_size=32))


class TransformersEngine(Engine):
    """The fp32 reference for quantised models."""

    def __init__(self, directory: Path, threads: int) -> None:
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

        self.has_encoder = AutoConfig.from_pretrained(directory).is_encoder_decoder
        model_class = AutoModelForSeq2SeqLM if self.has_encoder else AutoModelForCausalLM
        self.model = model_class.from_pretrained(directory, dtype=torch.float32).requires_grad_(False)

    def compute_logits(self, ids: Ids) -> np.ndarray:
        import torch

        decoder_inputs = {"decoder_input_ids": torch.tensor(shift_right(ids))} if self.has_encoder else {}
        return np.asarray(self.model(torch.tensor([ids]), **decoder_inputs).logits[0])


def serve(class_name: str, directory: str, threads: str) -> None:
    """Reply to each pickled (method, arguments) on stdin with a pickled (result, seconds) on stdout."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # redirect library output to stderr, so that it cannot corrupt the replies
    engine = globals()[class_name](Path(directory), int(threads))
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        method, arguments = pickle.load(requests)
        start = time.perf_counter()
        result = getattr(engine, method)(*arguments)
        pickle.dump((result, time.perf_counter() - start), replies)
        replies.flush()


if __name__ == "__main__":
    serve(*sys.argv[1:])
