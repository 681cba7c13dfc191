"""Loads wrappers and runs them, directly or by capture and replay."""
