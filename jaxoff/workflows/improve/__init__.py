"""`improve`: the `driver` halves the log, fits a policy to one half and tests it on the other."""
