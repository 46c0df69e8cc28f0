"""A Llama small enough to price by hand: 195,072 matrix parameters."""

T = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "intermediate_size": 256,
    "vocab_size": 1000,
}
LENGTH = 128
COST = 6 * 195_072 + 6 * 2 * 4 * (16 + 16) * LENGTH
