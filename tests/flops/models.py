"""Small real models, and torch's own count of what they cost."""

import json
import math

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from tests.flops.model_t import LENGTH, T


def build(config, auto=transformers.AutoModelForCausalLM, device="cpu", attention="eager"):
    """Attention and experts run as plain matrix products, which are all that torch's counter sees."""
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    options = {"experts_implementation": "batched_mm"} if "expert" in " ".join(config.to_dict()) else {}
    with torch.device(device):
        return auto.from_config(config, attn_implementation=attention, **options)


def model_t(auto=transformers.AutoModelForCausalLM, **changes):
    return build(T | changes, auto)


def tokens(length=LENGTH, samples=1):
    return torch.randint(3, 50, (samples, length), generator=torch.Generator().manual_seed(0))


def torch_count(model, *args, **kwargs):
    """Forward and backward on real tensors. The rotary table is no product with a weight, and is left out."""
    with FlopCounterMode(display=False) as counter:
        output = model(*args, **kwargs)
        outputs = output.values() if hasattr(output, "values") and not torch.is_tensor(output) else [output]
        sum(each.sum() for each in outputs if torch.is_tensor(each) and each.requires_grad).backward()
    by_module = counter.get_flop_counts()
    rotary = sum(sum(flops.values()) for name, flops in by_module.items() if name.endswith("rotary_emb"))
    return counter.get_total_flops() - rotary


def torch_per_token(model, length=LENGTH):
    batch = tokens(length)
    return torch_count(model, batch) / math.prod(batch.shape)
