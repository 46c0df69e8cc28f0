"""A Llama small enough to price by hand: 195,072 matrix parameters."""

from tests.support.models import MODEL_T

T = MODEL_T
LENGTH = 128
COST = 6 * 195_072 + 6 * 2 * 4 * (16 + 16) * LENGTH
