"""Inductor's wrapper statements in C++, and the library through which they reach torch."""
