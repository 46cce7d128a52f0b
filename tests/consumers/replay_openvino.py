"""Runs in OpenVINO's environment. See `assert_runtime_matches_module`."""

import json
import sys

import numpy as np
import openvino as ov

job = json.load(sys.stdin)


def load_model(file):
    return ov.compile_model(f"{job['directory']}/{file}", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def parse_feeds(feeds):
    return {name: np.reshape(feed["data"], feed["shape"]) for name, feed in feeds.items()}


model, encoder_feeds, results = load_model("model.onnx"), {}, []
if job["encoder"]:
    feeds = parse_feeds(job["encoder"])
    outputs = load_model("encoder.onnx")(feeds)
    encoder_feeds = {
        port.any_name: outputs[port.any_name] for port in model.inputs if port.any_name.startswith("cross.")
    }
    encoder_feeds["encoder_attention_mask"] = feeds["attention_mask"]
batch = job["calls"][0]["attention_mask"]["shape"][0]
cache = {
    port.any_name: np.zeros(
        [batch, port.partial_shape[1].get_length(), 0, port.partial_shape[3].get_length()], np.float32
    )
    for port in model.inputs
    if port.any_name.startswith("past_key_values.")
}
for call in job["calls"]:
    outputs = model(parse_feeds(call) | encoder_feeds | cache)
    cache = {name: outputs[name.replace("past_key_values", "present")] for name in cache}
    results.append({"shape": outputs[0].shape, "data": outputs[0].ravel().tolist()})
json.dump(results, sys.stdout)
