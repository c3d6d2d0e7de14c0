"""How a call is cut into tasks, and how its scale is applied."""

import math

from attentile.kernels.cpu.spec import BLOCK

WORK_PER_THREAD = 1 << 19  # multiply-adds: several microseconds, about what it costs to wake a thread
TASKS_PER_THREAD = 4  # enough for the short tasks at the end to even out the threads
DECODE_TASKS_PER_THREAD = 2  # fewer, since a task with more heads reads longer runs of memory
FIXED_THREADS = 16  # what a deterministic backward plans for, whatever it runs on
ROWS_PER_READ = 8  # reading a key from memory takes as long as multiplying it by this many queries
_SPLIT_BLOCKS = 8  # about how many blocks cpp/decode.hpp gives a task
_MOST_HEADS = 16  # KV heads to a decode task, whose queries and sums should stay in the cache

# Numbers of q and out that a chunk may span. Longer chunks pack each key block less often, but must stay in a 1 MB L2
# cache: the forward holds one copy of these numbers, and the backward two and a half.
FORWARD_CHUNK = 1 << 17
BACKWARD_CHUNK = 1 << 16
AMX_FORWARD_CHUNK = 2 * FORWARD_CHUNK  # those processors have 2 MB
AMX_WIDE_CHUNK = 2 * BACKWARD_CHUNK  # for the backward of heads so wide that a chunk would be a single tile


def workers(threads: int, streams: int, rows: int, keys: int, dims: int, tile: int) -> int:
    """Threads worth waking, for `streams` (sequence, KV head) pairs of about `rows` query rows and `keys` keys."""
    tiles = streams * max(-(-rows // tile), 1)
    return max(min(threads, tiles, streams * max(rows, 16) * max(keys, 16) * dims // WORK_PER_THREAD), 1)


def chunk_tiles(threads: int | None, streams: int, rows: int, dims: int, tile: int, chunk: int) -> int:
    """Tiles to a task. `threads` is None if the answer must not depend on it: the cut decides the order of sums."""
    threads = threads or FIXED_THREADS
    tiles = -(-rows // tile)
    most = min(chunk // (max(dims, 128) * tile), tiles)
    if threads > 1:
        most = min(most, streams * tiles // (threads * TASKS_PER_THREAD))
    return -(-tiles // -(-tiles // most)) if most > 1 else 1  # as many chunks as `most` gives, of equal length


def decode(threads: int, sequences: int, kv_heads: int, rows: int, blocks: int, dims: int) -> tuple[int, int]:
    """Threads worth waking, and KV heads to a task, for `sequences` with `blocks` blocks of keys among them."""
    work = kv_heads * max(blocks, sequences) * BLOCK * max(rows, ROWS_PER_READ) * dims
    splits = max(blocks // _SPLIT_BLOCKS, sequences)
    threads = max(min(threads, splits * kv_heads, work // WORK_PER_THREAD), 1)
    groups = min(-(-threads * DECODE_TASKS_PER_THREAD // splits), kv_heads) if threads > 1 else 1
    return threads, min(-(-kv_heads // groups), _MOST_HEADS)


def split_scale(scale: float) -> tuple[float, float]:
    """`scale` as (0 or a signed power of two up to 1) times (0.5 or more).

    Queries take the first without rounding. The second keeps the order of scores, and never turns -inf into NaN.
    """
    if scale == 0:
        return 0.0, 1.0
    power = 2.0 ** min(math.frexp(scale)[1], 0)
    return math.copysign(power, scale), abs(scale) / power
