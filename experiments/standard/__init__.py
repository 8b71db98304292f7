"""The standard experiments of off-policy evaluation and safe policy improvement."""
