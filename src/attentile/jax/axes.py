"""Along which dims a task's arrays hold the batch and the heads, and how its functions follow when those change."""

from collections.abc import Callable, Mapping

from attentile.core.call import Call
from attentile.jax.problem import Task
from attentile.jax.tracing.functions import spelled
from attentile.variants import Programs, Variant, graph
from attentile.variants.graph import INT64, Node, cast
from attentile.variants.shards import indexed_by

BATCH, HEADS, KEY_HEADS, OTHER = "b", "h", "k", "_"

_LETTERS = {
    **dict.fromkeys(("q", "out", "d_out", "dq"), "b_h_"),
    **dict.fromkeys(("k", "v", "dk", "dv"), "b_k_"),
    **dict.fromkeys(("q_scale", "k_scale", "v_scale"), "bk"),
    **{f"{side}.{name}": "b" for side in ("queries", "keys") for name in ("lengths", "positions")},
    **{"lse": "bh_", "d_lse": "bh_", "stats": "bh__", "sinks": "h", "page_table": "b_"},
}


def letters(task: Task) -> dict[str, str]:
    """For each operand and result, a letter for each dim. A packed batch has no dim for its sequences."""
    call = task.call
    found = {name: _LETTERS.get(name, OTHER * len(x.shape)) for name, x in (call.arrays() | task.results).items()}
    if call.page_table is not None:
        found["k"] = found["v"] = "__k_"
    if call.selection is not None:
        entries, heads, _, _ = call.selection.shape
        of_heads = {call.k.shape[2]: KEY_HEADS, call.q.shape[2]: HEADS}.get(heads, OTHER)
        found["selection"] = (BATCH if entries == call.batch else OTHER) + of_heads + 2 * OTHER
    text, nodes = call.variant.text if call.variant else "", graph.ordered(x for x in call.programs if x)
    read, measured = {x.detail[0] for x in nodes if x.op == "load"}, {x.detail for x in nodes if x.op == "outside"}
    for slot, x in enumerate(call.captured):
        dims = [OTHER] * len(x.shape)
        for letter, count in ((BATCH, call.batch), (HEADS, call.q.shape[2])):
            for dim, size in enumerate(x.shape):
                follows = slot not in read or (slot, dim) in indexed_by(text, letter)  # a probe reads only some
                if size == count and follows and dims[dim] == OTHER and (slot, dim) not in measured:
                    dims[dim] = letter
                    break
        found[f"captured.{slot}"] = "".join(dims)
    if call.d_out is not None and call.variant is not None:
        found |= {f"gradient.{place}": found[f"captured.{slot}"] for place, slot in enumerate(call.variant.wanted)}
    return found if call.queries.offsets is None else {name: x.replace(BATCH, OTHER) for name, x in found.items()}


def rewritten(
    call: Call,
    variant: Variant,
    leaves: Mapping[Node, Node],
    change: Callable[[Node, list[Node]], Node],
) -> Variant:
    """`variant` with the programs of `call`, in which `leaves` replace `b` and `h`.

    `change(node, new arguments)` gives what replaces each read, and each probe's test of an index.
    """

    def rule(node: Node, args: list[Node]) -> Node:
        if node.op == "cast":
            return cast(args[0], node.type)
        if node in leaves:
            return cast(leaves[node], INT64)
        return change(node, args) if node.op in ("load", "outside") else graph.rebuild(node, args)

    new = graph.rewrite([x for x in call.programs if x], rule)
    return spelled(Programs(*(x and new[x] for x in call.programs)), variant)
