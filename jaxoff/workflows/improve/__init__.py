"""`improve`: `splitting` halves the log, and `advice` fits to one half and tests on the other."""
