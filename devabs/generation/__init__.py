"""Transformers' ``generate`` for a compiled model. This is imported only once such a model is met."""
