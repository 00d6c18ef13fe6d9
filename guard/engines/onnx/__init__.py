"""The `onnx` engine: a graph written once for a model, and its runner on ONNX Runtime."""
