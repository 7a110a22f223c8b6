"""Bridges to other tools: RLlib, ONNX, Minari and tables of logs."""
