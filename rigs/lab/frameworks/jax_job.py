import jax
import jax.numpy as jnp

from lab.frameworks import common


@jax.jit
def update(weights, inputs):
    gradient = jax.grad(lambda w: jnp.square(jnp.tanh(inputs @ w) @ w).mean())(weights)
    return weights - 1e-3 * gradient


@jax.jit
def scale(inputs):
    return inputs * 0.999


weights, inputs = jnp.eye(512), jnp.ones((1024, 512))
while True:
    for _ in range(3):  # More frequent than the step, so it must not be taken for it.
        inputs = scale(inputs)
    weights = update(weights, inputs).block_until_ready()
    common.note_step()
