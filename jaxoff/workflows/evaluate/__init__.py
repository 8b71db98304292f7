"""`evaluate` and `compare`: `assessment` and `certify` compute, and `findings` makes a `report`."""
