"""Quantise a peer's fp32 export with genai's builder settings, for models it lacks. Runs in genai's environment."""

import shutil
import sys
from pathlib import Path

import onnx
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer


def quantize_export(source_directory: Path, output_directory: Path, bits: int) -> None:
    shutil.copytree(source_directory, output_directory, ignore=shutil.ignore_patterns("*.onnx*"))
    for file in source_directory.glob("*.onnx"):
        if "merged" not in file.name:
            operators = ("MatMul", "Gather") if bits == 4 else ("MatMul",)  # it has no 8-bit Gather
            quantizer = MatMulNBitsQuantizer(
                onnx.load(file),
                bits,
                block_size=32,
                is_symmetric=True,
                accuracy_level=4,
                op_types_to_quantize=operators,
            )
            quantizer.process()
            onnx.save(quantizer.model.model, output_directory / file.name)


if __name__ == "__main__":
    quantize_export(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3].removeprefix("int")))
