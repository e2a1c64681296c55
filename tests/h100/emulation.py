"""A card's plan, code paths and rounding, run on the CPU."""

import collections
import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax
from jax._src.interpreters import mlir
from jax.extend.core.primitives import dot_general_p

from jaxem.core import linalg
from jaxem.engine import plan
from tests.h100 import target

BF16_BITS, TF32_BITS = 7, 10
_RULES = mlir._platform_specific_lowerings["cpu"]
_EXACT = (lax.Precision.HIGHEST,) * 2

lowered = collections.Counter()
"""How many products have been given each rounding."""


def _three_bf16(dot, a, b):
    def split(x):
        high = lax.reduce_precision(x, 8, BF16_BITS)
        return high, lax.reduce_precision(x - high, 8, BF16_BITS)

    (a, a_low), (b, b_low) = split(a), split(b)
    small = dot(a_low, b) + dot(a, b_low)
    return jnp.where(jnp.isfinite(small), small, 0) + dot(a, b)


def _tf32(dot, a, b):
    return dot(lax.reduce_precision(a, 8, TF32_BITS), lax.reduce_precision(b, 8, TF32_BITS))


def _rounding(precision, dtype):
    if precision == lax.DotAlgorithmPreset.BF16_BF16_F32_X3:
        return _three_bf16
    return _tf32 if precision != _EXACT and dtype == jnp.float32 else None


def _lower_product(context, *operands, original=_RULES[dot_general_p].rule, **options):
    """Rounding comes in at lowering, so the products that autodiff and vmap make have it too."""
    dtype = context.avals_out[0].dtype
    if (rounding := _rounding(options["precision"], dtype)) is None:
        return original(context, *operands, **options)
    lowered[rounding.__name__] += 1
    exact = options | {"precision": _EXACT, "preferred_element_type": jnp.dtype("float32")}

    def product(a, b):
        dot = functools.partial(dot_general_p.bind, **exact)
        return rounding(dot, a.astype("float32"), b.astype("float32")).astype(dtype)

    return mlir.lower_fun(product, multiple_results=False)(context, *operands)


def _card_branch(*arguments, cpu, default):
    # Batched LAPACK calls can deadlock on a CPU.
    return (cpu if default is linalg._by_library else default)(*arguments)


@contextlib.contextmanager
def card():
    """Inside this, a fit on one CPU device is planned, traced and rounded as on an H100."""
    rule = mlir.LoweringRuleEntry(_lower_product, inline=True)
    with (
        mock.patch.object(
            plan, "machine_for", return_value=plan.accelerator(target.USABLE_MEMORY, True)
        ),
        mock.patch.object(lax, "platform_dependent", _card_branch),
        mock.patch.dict(_RULES, {dot_general_p: rule}),
        jax.default_device(jax.devices()[0]),
    ):
        jax.clear_caches()
        yield
    jax.clear_caches()
