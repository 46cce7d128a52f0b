"""The names of an export's files, for the exporter that writes them and the runtime that reads them."""

MODEL_FILE, ENCODER_FILE, DECODE_FILE = "model.onnx", "encoder.onnx", "decode.onnx"
DATA_FILE, TENSORS_FILE = "model.onnx.data", "tensors.json"
