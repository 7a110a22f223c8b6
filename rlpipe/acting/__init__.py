"""Env runners, the inference server and the evaluator, as plain objects that know nothing of Ray."""
