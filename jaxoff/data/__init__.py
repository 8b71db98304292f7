"""The containers for models and data, and the checks on what goes into them."""
