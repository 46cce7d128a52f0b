"""CUDA exports, each checked on the device by its parity cases and then by generation."""

import tempfile
import traceback
from pathlib import Path

import blockspec
from blockspec.spec.builtin import BUILTIN_SPEC_DIRECTORY
from tests.random_specs import create_random_spec
from tests.support import create_overflowing_source, create_random_source

PRECISIONS = ("fp32", "fp16", "bf16")
RANDOM_SPEC_COUNT = 60
PROMPTS = [[5, 6, 7, 5, 6, 7, 5], [9], [3, 1, 4, 1]]


def list_trials():
    from tests.hub.tiny import FAMILIES

    models = [("wiring", path.stem) for path in sorted(BUILTIN_SPEC_DIRECTORY.glob("*.yaml"))] + [
        ("family", family) for family in FAMILIES
    ]
    trials = [(*model, dtype) for model in models for dtype in PRECISIONS]
    trials += [("random", seed, dtype) for seed in range(RANDOM_SPEC_COUNT) for dtype in PRECISIONS[:2]]
    return [*trials, ("overflowing", "", "fp16"), ("wiring", "pre-norm", "int8"), ("wiring", "pre-norm", "int4")]


def create_model(kind, name, temp_directory):
    if kind == "family":
        from tests.hub.tiny import write_tiny_model

        write_tiny_model(name, temp_directory / "source")
        return temp_directory / "source"
    if kind == "overflowing":
        return create_overflowing_source()
    return create_random_source(create_random_spec(name), seed=name) if kind == "random" else create_random_source(name)


def run_trial(trial, device):
    """Return (trial, maximum relative error, failure message or None)."""
    kind, name, precision = trial
    try:
        with tempfile.TemporaryDirectory() as temp_directory:
            output_directory, model = Path(temp_directory) / "out", create_model(kind, name, Path(temp_directory))
            options = {"quantize": precision} if precision.startswith("int") else {"dtype": precision}
            inputs = ["pair_mask"] if kind == "random" and name % 7 == 0 else []
            report = blockspec.export(model, output_directory, target="cuda", inputs=inputs, **options)
            assert report.provider.lower().startswith(device), f"checked on {report.provider}"
            if device == "cuda" or precision != "bf16":
                check_generation(blockspec.Session(output_directory, device), exact=precision == "fp32")
            return trial, report.max_error, None
    except blockspec.BlockspecError as error:
        return trial, None, str(error)
    except Exception:
        return trial, None, traceback.format_exc()


def check_generation(session, exact):
    """Check that a CUDA graph works on a second call and another batch size; if `exact`, that rows are independent."""
    if not session.interface.generates:
        return
    batched = session.generate(PROMPTS, 12, stop_tokens=())
    assert batched == session.generate(PROMPTS, 12, stop_tokens=()), "a reused cache changed the tokens"
    unbatched = [session.generate(prompt, 12, stop_tokens=()) for prompt in PROMPTS]
    assert unbatched == batched or not exact, "batched and single-row generation differ"
    assert session.generate(PROMPTS[0], 12, stop_tokens=(), top_k=1) == unbatched[0] or not exact, (
        "top_k=1 differs from greedy decoding"
    )
