"""Solves one Bellman system. `resolvent` chooses among the back ends in the other modules."""
