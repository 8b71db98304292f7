"""A small network that finds the directions in which outcomes and the logger's choices vary.

An estimate's bias is the product of two errors: in the action values, and in the weights. So the
network learns to predict both what each action earns and which action was logged.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxoff.data.blocks import grown
from jaxoff.features.system import product
from jaxoff.runtime import Array, divide, fetched, kernel, namespace

MAX_STEPS = 2**15  # It is trained on at most this many.
WIDTH = 32
_BATCH, _CHECKS, _UPDATES, _HELD = 256, 25, 40, 2048
_RATE, _DECAY = 0.01, 0.3


class Network(NamedTuple):
    """Two layers of tanh units. The heads are linear in a constant, the inputs and both layers."""

    first: Float[Array, "F+1 W"]
    second: Float[Array, "W+1 W"]
    logits: Float[Array, "K A"]
    outcomes: Float[Array, "K A+1 Y"]

    def functions(self, x: Float[Array, "T F"]) -> Float[Array, "T K"]:
        """Return a constant, the inputs, and the units of both layers."""
        xp = namespace(self, x)
        first = xp.tanh(product(x, self.first[1:]) + self.first[:1])
        second = xp.tanh(product(first, self.second[1:]) + self.second[:1])
        return xp.concatenate([xp.ones_like(x[:, :1]), x, first, second], axis=1)

    def heads(self, x: Float[Array, "T F"]) -> tuple[Float[Array, "T A"], Float[Array, "T A Y"]]:
        """Return the logger's logits, and each action's outcomes: a shared part plus its own."""
        functions = self.functions(x)
        parts = jnp.tensordot(functions, self.outcomes, 1, precision="highest")
        return product(functions, self.logits), parts[:, :1] + parts[:, 1:]


def train(
    x: Float[np.ndarray, "T F"],
    action: Int[np.ndarray, " T"],
    outcomes: Float[np.ndarray, "T Y"],
    num_actions: int,
    seed: int,
) -> tuple[Network, Float[np.ndarray, "F F"]]:
    """Fit a network to shuffled steps. Also return the covariance of its outputs' gradients."""
    centred = outcomes - outcomes.mean(axis=0)
    scaled = divide(centred, centred.std(axis=0) * (np.ptp(outcomes, axis=0) > 0))
    data = x.astype(np.float32), action.astype(np.int32), scaled.astype(np.float32)
    # Padding lets logs of any length share the compiled code.
    padded = tuple(grown(column, MAX_STEPS) for column in data)
    key = jax.random.key(seed, impl="threefry2x32")
    return fetched(_train(key, padded, np.int32(len(x)), num_actions))


@kernel("num_actions")
def _train(
    key: Array, data: tuple[Array, ...], size: Array, num_actions: int
) -> tuple[Network, Array]:
    """Run AdamW, and keep the network that did best on a fifth of the steps, which it never saw."""
    import optax

    held = jnp.clip(size // 5, 1, _HELD)
    fresh = jnp.arange(_HELD, dtype=np.int32) % held
    rate = optax.cosine_decay_schedule(_RATE, _CHECKS * _UPDATES)
    optimizer = optax.adamw(lambda n: jnp.asarray(rate(n), np.float32), weight_decay=_DECAY)

    def objective(network: Network, rows: Array) -> Array:
        # The group lasso drops inputs that explain no more than chance would.
        norms = jnp.sqrt((network.first[1:] ** 2).mean(axis=1) + 1e-10)
        return _loss(network, data, rows) + norms.sum() * jax.lax.rsqrt(size.astype(np.float32))

    def update(carry: tuple, rows: Array) -> tuple[tuple, None]:
        network, state = carry
        change, state = optimizer.update(jax.grad(objective)(network, rows), state, network)
        return (optax.apply_updates(network, change), state), None

    def stretch(carry: tuple, rows: Array) -> tuple[tuple, tuple[Network, Array]]:
        carry = jax.lax.scan(update, carry, rows)[0]
        return carry, (carry[0], _loss(carry[0], data, fresh))

    first, second = jax.random.split(key)
    start = _initial(first, data[0].shape[1], num_actions, data[2].shape[1])
    rows = jax.random.randint(second, (_CHECKS, _UPDATES, _BATCH), held, size, np.int32)
    networks, losses = jax.lax.scan(stretch, (start, optimizer.init(start)), rows)[1]
    best = jax.tree.map(lambda x: x[losses.argmin()], networks)
    return best, _sensitivity(best, data[0][jnp.arange(512) % size])


def _initial(key: Array, inputs: int, actions: int, outputs: int) -> Network:
    draws = jax.random.normal(key, (inputs + WIDTH + 2, WIDTH), np.float32)
    first = jnp.concatenate([draws[:1], draws[1 : inputs + 1] / inputs**0.5]) / 2
    size = 1 + inputs + 2 * WIDTH
    heads = (jnp.zeros(x, np.float32) for x in [(size, actions), (size, actions + 1, outputs)])
    return Network(first, draws[inputs + 1 :] / WIDTH**0.5, *heads)


def _loss(network: Network, data: tuple[Array, ...], rows: Array) -> Float[Array, ""]:
    """Return the negative log likelihood of a step, with each outcome's variance fitted too."""
    x, action, outcomes = (column[rows] for column in data)
    logits, predicted = network.heads(x)
    taken = jax.nn.one_hot(action, logits.shape[1], dtype=x.dtype)
    squares = (((predicted * taken[:, :, None]).sum(axis=1) - outcomes) ** 2).mean(axis=0)
    # The floor keeps an outcome that has no noise from crowding out the others.
    return jnp.log(squares + 0.01).sum() / 2 - (jax.nn.log_softmax(logits) * taken).sum(1).mean()


def _sensitivity(network: Network, x: Float[Array, "T F"]) -> Float[Array, "F F"]:
    """Return the covariance of the gradients. Their mean is left to the linear terms."""

    def outputs(row: Array) -> Array:
        logits, outcomes = network.heads(row[None])
        return jnp.append(jax.nn.softmax(logits), outcomes)

    gradients = jax.vmap(jax.jacfwd(outputs))(x)
    flat = (gradients - gradients.mean(axis=0, keepdims=True)).reshape(-1, x.shape[1])
    return product(flat.T, flat)
