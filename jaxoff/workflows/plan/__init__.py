"""`plan`: `sources` reads a pilot or a model, and the `driver` searches for a behavior."""
