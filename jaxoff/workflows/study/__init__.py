"""`study`: the `driver` runs the `kernels` in chunks, and `file` keeps their results."""
