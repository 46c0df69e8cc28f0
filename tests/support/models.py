"""A small Llama. It uses 195,072 matrix parameters, and costs 1,367,040 FLOPs a token at a length of 128."""

MODEL_T = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "intermediate_size": 256,
    "vocab_size": 1000,
}
