"""Writes plans as Python source. Every device-specific line comes from a codegen hook."""
