"""Ahead of time: ``export`` and ``load``. Loading imports neither Dynamo nor Inductor."""
