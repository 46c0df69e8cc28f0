import functools

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas

from stepmeter.errors import StepmeterError
from stepmeter.flops.jax_cost import jax_flops

LAYERS, WIDTH, ROWS = 6, 512, 256
WEIGHTS = jax.ShapeDtypeStruct((LAYERS, WIDTH, WIDTH), jnp.float32)
BATCH = jax.ShapeDtypeStruct((ROWS, WIDTH), jnp.float32)
PRODUCT = 2 * ROWS * WIDTH * WIDTH
TRAINING = 3 * LAYERS * PRODUCT


def layer(x, weight):
    return jnp.tanh(x @ weight), None


def unrolled(weights, x, layer=layer):
    for index in range(LAYERS):
        x, _ = layer(x, weights[index])
    return x


def scanned(weights, x, layer=layer, **options):
    return jax.lax.scan(layer, x, weights, **options)[0]


def nested(weights, x):
    return jax.lax.scan(lambda x, some: (scanned(some, x), None), x, weights.reshape(2, 3, WIDTH, WIDTH))[0]


def training(model):
    return jax.value_and_grad(lambda weights, x: model(weights, x).sum(), argnums=(0, 1))


@pytest.mark.parametrize(
    "model",
    [
        unrolled,
        scanned,
        nested,
        jax.jit(scanned),
        functools.partial(scanned, unroll=4),
        functools.partial(scanned, unroll=True),
        functools.partial(scanned, layer=jax.checkpoint(layer)),
        functools.partial(scanned, layer=jax.checkpoint(jax.jit(layer))),
        functools.partial(unrolled, layer=jax.checkpoint(layer)),
        functools.partial(unrolled, layer=jax.jit(layer)),
        jax.checkpoint(scanned),
        lambda weights, x: jax.lax.fori_loop(0, LAYERS, lambda index, x: layer(x, weights[index])[0], x),
    ],
)
def test_every_way_to_write_the_same_model(model):
    """The analysis also counts the element-wise work, which is under 2% here."""
    assert TRAINING <= jax_flops(training(model), WEIGHTS, BATCH) < 1.02 * TRAINING


def test_a_jitted_step_with_static_and_donated_arguments_and_a_key():
    @functools.partial(jax.jit, static_argnames="times", donate_argnums=0)
    def step(weight, key, times):
        return jax.lax.scan(lambda x, _: (x @ x, None), weight * jax.random.uniform(key), length=times)[0]

    weight = jnp.ones((WIDTH, WIDTH))
    assert jax_flops(step, weight, jax.random.key(0), times=5) == pytest.approx(5 * 2 * WIDTH**3, rel=0.01)
    assert not weight.is_deleted()


def test_a_scan_without_matrix_products():
    def recurrence(x):
        return jax.lax.scan(lambda state, _: (state * 2 + 1, None), x, length=100)[0]

    assert jax_flops(recurrence, BATCH) == 100 * 2 * ROWS * WIDTH


def test_on_a_backend_without_an_analysis_of_its_own(monkeypatch):
    """TPUs and GPUs are plug-ins, for which JAX gives None."""
    monkeypatch.setattr(jax.stages.Lowered, "cost_analysis", lambda _: None)
    assert TRAINING <= jax_flops(training(scanned), WEIGHTS, BATCH) < 1.02 * TRAINING


def copy_kernel(source, target):
    target[...] = source[...]


def on_each_device(function):
    whole = jax.sharding.PartitionSpec()
    return jax.shard_map(function, mesh=jax.sharding.Mesh(jax.devices(), "x"), in_specs=whole, out_specs=whole)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: jax.lax.while_loop(lambda x: x.sum() < 9, lambda x: x @ x, x), "while loop"),
        (lambda x: jax.lax.cond(x.sum() > 0, lambda: x @ x, lambda: x), "cond"),
        (lambda x: pallas.pallas_call(copy_kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x), "pallas_call"),
        (lambda x: on_each_device(lambda x: x @ x)(x), "shard_map"),
    ],
)
def test_what_the_analysis_would_get_wrong_is_refused(function, reason):
    with pytest.raises(StepmeterError, match=reason):
        jax_flops(function, jax.ShapeDtypeStruct((8, 8), jnp.float32))
