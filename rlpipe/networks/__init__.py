"""Encoders, recurrent cores and heads, as plain torch modules."""
