"""torch's optimizers, as part of a graph."""
