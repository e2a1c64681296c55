"""log, digamma and log-gamma as plain arithmetic, which XLA vectorises.

A topic model takes these of every parameter at every step. On a CPU, XLA's own float64 versions
call the C library for each value, and would cost more than the pass over the data.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxem.core.numerics import LOG_ZERO

MANTISSA_BITS = 52
# The bits of sqrt(1/2), at which mantissas are cut so that they lie on both sides of 1.
SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
# log m = 2 atanh(s) for s = (m - 1) / (m + 1). As s^2 < 0.03, ten terms reach the roundoff.
ATANH_SERIES = tuple(2 / (2 * n + 1) for n in range(10))
# Stirling's series is exact to 1e-15 from here up; the recurrence lifts smaller arguments.
LIFT = 8
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)


def _polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    total = coefficients[-1] * x
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


@jax.custom_jvp
def log(x: Array) -> Array:
    """log x for x >= 0, with `LOG_ZERO` and a zero gradient at 0."""
    if x.dtype != jnp.float64:
        return jnp.where(x == 0, LOG_ZERO, jnp.log(x))
    bits = jax.lax.bitcast_convert_type(x, jnp.int64)
    exponent = (bits - SQRT_HALF_BITS) >> MANTISSA_BITS
    mantissa = jax.lax.bitcast_convert_type(bits - (exponent << MANTISSA_BITS), x.dtype)
    s = (mantissa - 1) / (mantissa + 1)
    value = exponent.astype(jnp.int32) * math.log(2) + s * _polynomial(ATANH_SERIES, s * s)
    # Adding 0 x passes NaN and infinity on, as NaN.
    return jnp.where(x == 0, LOG_ZERO, value + 0 * x)


@log.defjvp
def _log_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    return log(x), dx / jnp.where(x == 0, jnp.inf, x)


def _lifted(x: Array) -> tuple[Array, Array, Array]:
    """z >= LIFT; the product x (x + 1) ... (z - 1), which is gamma(z) / gamma(x); its slope."""
    low = x < LIFT
    small = jnp.where(low, x, 1)
    # The factors pair off as (x + i)(x + 7 - i) = u + i (7 - i).
    u = small * (small + 7)
    a, b = u * (u + 6), (u + 10) * (u + 12)
    slope = (2 * small + 7) * ((2 * u + 6) * b + a * (2 * u + 22))
    return jnp.where(low, x + LIFT, x), jnp.where(low, a * b, 1), jnp.where(low, slope, 0)


@jax.jit
def digamma(x: Array) -> Array:
    """The derivative of `gammaln`, for x > 0."""
    z, product, slope = _lifted(x)
    w = 1 / z
    series = _polynomial(tuple(b / (2 * n) for n, b in enumerate(BERNOULLI, 1)), w * w)
    return log(z) - w * (0.5 + w * series) - slope / product


@jax.jit
def gammaln(x: Array) -> Array:
    """log gamma(x), for x > 0."""
    z, product, _ = _lifted(x)
    w = 1 / z
    terms = tuple(b / (2 * n * (2 * n - 1)) for n, b in enumerate(BERNOULLI, 1))
    stirling = (z - 0.5) * log(z) - z + 0.5 * math.log(2 * math.pi) + w * _polynomial(terms, w * w)
    return stirling - log(product)
