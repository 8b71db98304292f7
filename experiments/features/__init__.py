"""Measures the estimates from features on simulated logs."""
