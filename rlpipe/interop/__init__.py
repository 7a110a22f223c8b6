"""Bridges to other tools: RLlib and ONNX."""
