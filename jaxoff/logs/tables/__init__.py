"""Opens files and data frames in DuckDB, and takes checked NumPy columns out of them."""
