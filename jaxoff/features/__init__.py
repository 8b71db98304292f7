"""The model-based estimate on a basis of features, of which a table is the one-hot case."""

from jaxoff.features.api import Estimate, Steps, estimate

__all__ = ["Estimate", "Steps", "estimate"]
