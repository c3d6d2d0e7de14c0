"""The host finds each row's padding in the bytes of a mask."""

import random

import torch

from attentile.compat.transformers import padding


def test_extents_are_those_of_each_row_in_the_columns_asked_for():
    draw = random.Random(0)
    for _ in range(300):
        width, start, share = draw.randint(1, 6), draw.randint(0, 6), draw.random()
        rows = [[draw.random() < share for _ in range(width)] for _ in range(draw.randint(1, 3))]
        columns, mask = range(start, start + draw.randint(1, 7)), torch.tensor(rows).T.contiguous().T
        (values,) = padding.read(mask)
        assert padding.read(~mask[:1], mask)[1] == values
        real = [[j - start for j in columns if j < width and row[j]] for row in rows]
        lengths = [x[-1] + 1 - x[0] if x else 0 for x in real]
        expected = [min(x, default=0) for x in real], lengths, lengths != [*map(len, real)]
        assert padding.extents(values, width, columns) == expected
