"""Holds a compiled graph to eager, on its first call and at its first backward."""
