"""The built-in backends: ordinary plugins, found through entry points."""
