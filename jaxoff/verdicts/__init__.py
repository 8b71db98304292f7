"""Sets a model's estimate beside those that assume less, and answers from the soundest."""

from jaxoff.verdicts.api import Answer, answer
from jaxoff.verdicts.verdict import BASES

__all__ = ["BASES", "Answer", "answer"]
