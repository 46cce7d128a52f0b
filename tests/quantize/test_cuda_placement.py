import pytest

import blockspec
from tests.deploy import test_cuda_placement as placement
from tests.quantize.support import create_source

pytestmark = placement.pytestmark


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_quantised_graphs_stay_on_the_gpu_and_their_decode_step_is_captured(dtype, tmp_path):
    sources = {name: create_source(name, n_layers=1) for name in ("gpt", "embedder")}
    sources["llama"] = create_source("llama", n_layers=1, vocab_size=8200)
    for name, source in sources.items():
        for quantization_type in ("int8", "int4"):
            blockspec.export(
                source,
                tmp_path / (name + quantization_type),
                target="cuda",
                dtype=dtype,
                quantize=quantization_type,
                verify=False,
            )
    placement.check_placement(sorted(tmp_path.iterdir()))
