"""A decoding plan also serves other lengths of the cache. It must then be the very plan that they would get."""

import pytest

from attentile.core.array import Array
from attentile.core.band import Band
from attentile.core.binding import Template
from attentile.core.call import Call
from attentile.core.layout import WHOLE, Spans
from attentile.kernels import hopper, warp

VECTOR = Array.new("int32", 3)
SPANS = {
    "whole": (WHOLE, WHOLE),
    "right padding": (Spans(positions=VECTOR), Spans(lengths=VECTOR)),
    "left padding": (Spans(positions=VECTOR), Spans(None, VECTOR, VECTOR, VECTOR)),
}
PLANNERS = {
    "hopper": lambda call: hopper.plan(call, hopper.Gpu(132)),
    "warp": lambda call: warp.plan(call, warp.Card((8, 0), 108)),
}


def decoding(length, spans):
    q, k = (
        Array.new("bfloat16", 3, 1, 8, 64),
        Array("bfloat16", (3, length, 2, 64), (128 * length, 64, 64 * length, 1), True),
    )
    return Call(q, k, k, 0.125, Band(upper=0), *SPANS[spans])


def launches(plan, sizes):
    addresses = {name: 4096 * place for place, name in enumerate(sorted(plan.names))}
    filled = [Template(x.arguments).fill(addresses, sizes)[:-1] for x in plan.launches]
    return plan.before, filled, [(x.spec, x.function, x.geometry) for x in plan.launches]


@pytest.mark.parametrize("spans", SPANS)
@pytest.mark.parametrize("family", PLANNERS)
def test_a_stretched_plan_is_the_plan_of_that_length(family, spans):
    served = []
    for first in (40, 300, 5000):
        plan = PLANNERS[family](decoding(first, spans))
        for length in (2, 33, 63, 64, 255, 256, 301, 511, 512, 5001, 100_000) if plan.stretch else ():
            call = decoding(length, spans)
            if sizes := plan.stretch.sizes(length, call.k.strides, call.v.strides):
                assert launches(plan, sizes) == launches(PLANNERS[family](call), None), (first, length)
                served.append(length)
    assert {301, 5001} <= set(served)
