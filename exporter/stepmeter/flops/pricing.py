"""What the whole model costs, from whatever the user passed as `model`."""

import functools
import os
from collections.abc import Mapping

from stepmeter.flops.configs import describe, read_config
from stepmeter.flops.cost import training_cost
from stepmeter.flops.errors import UnknownModelError
from stepmeter.records import ATTENTION_CONVENTIONS, Price


def price_model(model: object, attention: str = "full", example_batch: object = None) -> Price:
    if attention not in ATTENTION_CONVENTIONS:
        raise ValueError(f"attention must be one of {', '.join(ATTENTION_CONVENTIONS)}, not {attention!r}")
    if isinstance(model, str | os.PathLike):
        model = read_config(model)
    elif hasattr(model, "named_parameters"):
        model = getattr(getattr(model, "module", model), "config", None)
        if model is None:
            raise UnknownModelError("this module has no config; pass flops_per_token=")
    elif not isinstance(model, Mapping) and not hasattr(model, "__dict__"):
        raise TypeError(f"model must be a torch module, a config or a path, not {type(model).__name__}")
    architecture = describe(model)
    cost = training_cost(architecture)
    return Price(
        architecture.source,
        functools.partial(cost.per_token, convention=attention),
        attention=cost.convention(attention),
        parameters=architecture.parameters,
        non_embedding_parameters=architecture.parameters - architecture.embeddings,
    )
