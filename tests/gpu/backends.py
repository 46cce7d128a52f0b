"""The backends of the GPU benchmark. Each returns an output to compare, and its tasks by name."""

from functools import partial

import numpy as np


def build_llama_config(width, ffn_width, layer_count, heads, kv_heads, vocab_size):
    sizes = {
        "hidden_size": width,
        "intermediate_size": ffn_width,
        "num_hidden_layers": layer_count,
        "vocab_size": vocab_size,
    }
    heads = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"model_type": "llama", "tie_word_embeddings": True, "max_position_embeddings": 2048, **sizes, **heads}


def build_bert_config(width, layer_count, heads):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layer_count}
    return {"model_type": "bert", "num_attention_heads": heads, **sizes}


SHAPES = {
    "135M decoder": build_llama_config(576, 1536, 30, 9, 3, 49152),
    "1B decoder": build_llama_config(2048, 8192, 16, 32, 8, 128256),
    "110M encoder": build_bert_config(768, 12, 12),
    "1B encoder": build_bert_config(2048, 20, 32),
}
SMALL_SHAPES = {"tiny decoder": build_llama_config(64, 96, 2, 4, 2, 300), "tiny encoder": build_bert_config(64, 2, 4)}


def create_workload(settings, small):
    rng = np.random.default_rng(0)
    if settings["model_type"] == "llama":
        return {"prompt": rng.integers(3, 300, (1, 16 if small else 512)), "new_tokens": 8 if small else 65}
    batch, length = (3, 16) if small else (32, 256)
    lengths = np.append(rng.integers(length // 16, length // 2 + 1, batch - 1), length)  # about 30% non-padding
    ragged = (np.arange(length) < lengths[:, None]).astype(np.int64)
    masks = {"encode, mixed lengths": ragged, "encode, no padding": np.ones_like(ragged)}
    return {"ids": rng.integers(3, 300, (batch, length)), "masks": masks}


def create_random_model(settings, device):
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(**settings, bos_token_id=None, eos_token_id=None)
    torch.manual_seed(0)
    model_class = transformers.AutoModelForCausalLM if settings["model_type"] == "llama" else transformers.AutoModel
    with torch.device(device):
        model = model_class.from_config(config, dtype=torch.float16 if device == "cuda" else torch.float32)
    return model.eval().requires_grad_(False)


def build_decoder_tasks(generate, workload):
    return {"prefill": partial(generate, 1), "decode": partial(generate, workload["new_tokens"])}


def build_encoder_tasks(encode, workload):
    tasks = {name: partial(encode, mask) for name, mask in workload["masks"].items()}
    return tasks["encode, mixed lengths"](), tasks


def prepare_blockspec(settings, workload, device, temp_directory):
    import blockspec

    create_random_model(settings, device).save_pretrained(temp_directory / "source")
    changes = [] if "prompt" in workload else ["head={type: pooled, pool: mean, dense: false}"]
    options = {"target": "cuda", "verify": False, "changes": changes, "init_missing": True}  # drops BERT's pooler
    blockspec.export(temp_directory / "source", temp_directory / "out", **options)
    session = blockspec.Session(temp_directory / "out", device)
    if "prompt" not in workload:
        return build_encoder_tasks(lambda mask: session.run(workload["ids"], mask), workload)
    tasks = build_decoder_tasks(lambda count: session.generate(workload["prompt"], count, draft=False), workload)
    return session.run(workload["prompt"])[0, -1], tasks


def wrap_mean_pooling(model):
    import torch

    class Pooled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, ids, mask):
            hidden = self.model(input_ids=ids, attention_mask=mask).last_hidden_state
            return (hidden.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    return Pooled().eval()


def prepare_torch(settings, workload, device, temp_directory, compiled):
    """If `compiled`, a decoder uses a static cache and a plain loop around a step that runs as a CUDA graph."""
    import torch
    import transformers

    torch.set_grad_enabled(False)
    model, to_device = create_random_model(settings, device), partial(torch.as_tensor, device=device)
    compile_module = partial(torch.compile, **{"mode": "reduce-overhead"} if device == "cuda" else {"backend": "eager"})
    if "prompt" not in workload:
        pooled = compile_module(wrap_mean_pooling(model)) if compiled else wrap_mean_pooling(model)
        return build_encoder_tasks(
            lambda mask: pooled(to_device(workload["ids"]), to_device(mask)).cpu().numpy(), workload
        )

    length = workload["prompt"].shape[1]
    cache = transformers.StaticCache(model.config, max_cache_len=length + workload["new_tokens"])

    def choose_token(ids, positions):
        logits = model(ids, position_ids=positions, past_key_values=cache, logits_to_keep=1).logits
        return logits.argmax(-1)

    step = compile_module(choose_token)

    def generate(count):
        prompt = to_device(workload["prompt"])
        if not compiled:
            return model.generate(prompt, max_new_tokens=count, do_sample=False).tolist()
        cache.reset()
        token = choose_token(prompt, torch.arange(length, device=device)[None])
        tokens = [token.item()]
        for position in range(length, length + count - 1):
            token = step(token.clone(), torch.full((1, 1), position, device=device))
            tokens.append(token.item())
        return tokens

    return model(to_device(workload["prompt"])).logits[0, -1].float().cpu().numpy(), build_decoder_tasks(
        generate, workload
    )


def wrap_flat_cache(model):
    import torch
    import transformers

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, ids, mask, past):
            cache = transformers.DynamicCache()
            for layer in range(len(past) // 2):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            logits = self.model(ids, attention_mask=mask, past_key_values=cache, logits_to_keep=1).logits
            return logits.float(), *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    return Step().eval()


def prepare_torch_onnx(settings, workload, device, temp_directory):
    """Use torch.onnx's default exporter, with I/O binding so that the cache stays on the device."""
    import torch

    from blockspec.runtime.providers import CPU, CUDA, ort

    model, dynamic, path = (
        create_random_model(settings, device),
        torch.export.Dim.DYNAMIC,
        temp_directory / "model.onnx",
    )
    ones = partial(torch.ones, dtype=torch.int64, device=device)
    if "prompt" in workload:
        shape = (1, model.config.num_key_value_heads, 5, model.config.head_dim)
        past = [torch.zeros(shape, dtype=model.dtype, device=device) for _ in range(2 * model.config.num_hidden_layers)]
        module, example = wrap_flat_cache(model), (ones(1, 3), ones(1, 8), past)
        axes = ({1: dynamic}, {1: dynamic}, [{2: dynamic}] * len(past))
    else:
        module, example, axes = wrap_mean_pooling(model), (ones(2, 8), ones(2, 8)), ({0: dynamic, 1: dynamic},) * 2
    torch.onnx.export(module, example, path, dynamic_shapes=axes, verbose=False)
    options = ort.SessionOptions()
    options.log_severity_level = 3
    session = ort.InferenceSession(path, options, [CUDA if device == "cuda" else CPU])
    inputs, outputs = [value.name for value in session.get_inputs()], [value.name for value in session.get_outputs()]
    if "prompt" not in workload:
        return build_encoder_tasks(
            lambda mask: session.run(None, dict(zip(inputs, (workload["ids"], mask), strict=True)))[0], workload
        )

    empty = [ort.OrtValue.ortvalue_from_numpy(tensor[:, :, :0].cpu().numpy(), device) for tensor in past]

    def generate(count):
        ids, cache, total_length = workload["prompt"], empty, 0
        for _ in range(count):
            binding, total_length = session.io_binding(), total_length + ids.shape[1]
            binding.bind_cpu_input(inputs[0], ids)
            binding.bind_cpu_input(inputs[1], np.ones((1, total_length), np.int64))
            for name, value in zip(inputs[2:], cache, strict=True):
                binding.bind_ortvalue_input(name, value)
            for name in outputs:
                binding.bind_output(name, "cpu" if name == outputs[0] else device)
            session.run_with_iobinding(binding)
            logits, *cache = binding.get_outputs()
            ids = logits.numpy().argmax(-1)
        return logits.numpy()[0, -1].copy()

    return generate(1), build_decoder_tasks(generate, workload)


BACKENDS = {
    "blockspec": prepare_blockspec,
    "transformers eager": partial(prepare_torch, compiled=False),
    "torch.compile": partial(prepare_torch, compiled=True),
    "torch.onnx": prepare_torch_onnx,
}
