"""Plans the scratch of a forward whose tiles divide their keys. See cuts.cuh."""

from attentile.kernels.cuda.job import Job, Value, target

_MOST_BYTES = 64 << 20


def room(job: Job) -> int:
    """Into how many cuts the scratch may let a tile be divided."""
    return max(_MOST_BYTES // (4 * job.call.q.size // job.d * job.dv), 1)


def value(job: Job, most: int) -> Value:
    if most == 1:
        return {"outputs": None, "progress": None, "most": 1}
    entries, rows, heads, _ = job.call.q.shape
    outputs = job.buffer("cuts", "float32", entries, rows, heads * most, job.dv)
    progress = job.buffer("progress", "float32", entries * rows * heads * most, 2)
    return {"outputs": target(outputs), "progress": progress.address(), "most": most}
