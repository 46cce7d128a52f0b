// Runs in the package named on the command line. See `assert_runtime_matches_module`.
import { readFileSync } from "node:fs";

const ort = await import(process.argv[1]);
const job = JSON.parse(readFileSync(0, "utf8"));
const externalData = [{ path: "model.onnx.data", data: readFileSync(`${job.directory}/model.onnx.data`) }];
const loadSession = (file) => ort.InferenceSession.create(readFileSync(`${job.directory}/${file}`), { externalData });
const createTensors = (feeds) =>
  Object.fromEntries(
    Object.entries(feeds).map(([name, { data, shape }]) => [
      name,
      new ort.Tensor(name === "hidden_states" ? "float32" : "int64", data, shape),
    ]),
  );

const session = await loadSession("model.onnx");
const encoderFeeds = {};
if (job.encoder) {
  const feeds = createTensors(job.encoder);
  const outputs = await (await loadSession("encoder.onnx")).run(feeds);
  for (const name in outputs) if (name.startsWith("cross.")) encoderFeeds[name] = outputs[name];
  encoderFeeds.encoder_attention_mask = feeds.attention_mask;
}
const batch = job.calls[0].attention_mask.shape[0];
const cache = {};
for (const { name, type, shape } of session.inputMetadata) {
  if (name.startsWith("past_key_values.")) cache[name] = new ort.Tensor(type, [], [batch, shape[1], 0, shape[3]]);
}
const results = [];
for (const call of job.calls) {
  const outputs = await session.run({ ...createTensors(call), ...encoderFeeds, ...cache });
  for (const name in cache) cache[name] = outputs[name.replace("past_key_values", "present")];
  const firstOutput = outputs[session.outputNames[0]];
  results.push({ shape: firstOutput.dims, data: Array.from(firstOutput.data) });
}
console.log(JSON.stringify(results));
