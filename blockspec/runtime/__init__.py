"""Running exports on onnxruntime."""
