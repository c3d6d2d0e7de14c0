"""Mask and score functions as the kernels take them: the text of hooks.cuh."""

import dataclasses
import functools
from collections.abc import Sequence

from attentile import variants
from attentile.variants import Hooks, Node, graph
from attentile.variants.lowering import APPROXIMATE

_DIALECT = dataclasses.replace(
    variants.C,
    templates={
        **variants.C.templates,
        "load": "captured<{type}>({tensor} + {0})",
        # A huge score must have the same bits in every kernel, so the compiler is left no choice of what to fuse.
        **{f"{op}:float": f"__f{op}_rn({{0}}, {{1}})" for op in ("add", "sub", "mul")},
        "fma": "fmaf({0}, {1}, {2})",
    },
)
# The hardware's approximations are good for 16-bit inputs only.
_PRECISE_DIALECT = dataclasses.replace(
    _DIALECT, templates={**_DIALECT.templates, **{f"fast_{op}": _DIALECT.templates[op] for op in APPROXIMATE}}
)
_PRODUCT, _SCALE = graph.make("score", graph.FLOAT, detail="product"), graph.make("scale", graph.FLOAT)
_SITE = (graph.B, graph.H, graph.ROW, graph.COLUMN, graph.QUERY_POSITION, graph.KEY_POSITION)
_NONE = Hooks(None, None, None, (), (), (), (), ())
# Roughly; any other operation is one.
_INSTRUCTIONS = {
    **dict.fromkeys(("magic_floor_div", "magic_remainder"), 5),
    **dict.fromkeys(("div", "sqrt", "exp", "exp2"), 12),
    **dict.fromkeys(("floor_div", "remainder", "log", "log2", "log1p", "expm1", "tanh", "atan", "erf"), 30),
    **dict.fromkeys(("sin", "cos", "pow", "fmod"), 100),
}
_MOST_INSTRUCTIONS = 64
_ONE = graph.constant(1.0, graph.FLOAT)


@functools.cache
def streamable(hooks: Hooks) -> list[int]:
    """The loads that only the score function makes, of 16-bit floats, at [b, h, row, column] or less of it."""
    in_mask = set(graph.ordered([hooks.mask] if hooks.mask else []))
    zeros = (graph.constant(0, graph.INT32), graph.constant(0, graph.INT64))
    return [
        place
        for place, (node, slot, index) in enumerate(hooks.loads)
        if node not in in_mask
        and not _is_long_score(hooks)
        and hooks.dtypes[slot] in ("bfloat16", "float16")
        and index[-2:] == (graph.ROW, graph.COLUMN)
        and [x for x in index[:-2] if x not in zeros] in ([], [graph.B], [graph.H], [graph.B, graph.H])
    ]


def with_selection(hooks: Hooks | None, by_head: bool) -> Hooks:
    """These have a mask, so that the kernels get a tile map for the Selection to thin out."""
    hooks = hooks or _NONE
    return dataclasses.replace(hooks, mask=hooks.mask or graph.TRUE, selected=True, selected_by_head=by_head)


def only_shifts(hooks: Hooks) -> bool:
    """Whether the score function is a short one that adds something to the scores, and has nothing to learn."""
    return hooks.slope is _ONE and not hooks.gradients and not _is_long_score(hooks)


def are_short(hooks: Hooks) -> bool:
    """Whether a forward's two functions together take few instructions, and so few registers."""
    return not _is_long([hooks.mask, hooks.score])


def _is_long_score(hooks: Hooks) -> bool:
    return _is_long([hooks.score, hooks.slope, *(x for g in hooks.gradients for x in (g.offset, g.factor))])


def _is_long(outputs: Sequence[Node | None]) -> bool:
    """Whether there are too many instructions to compile a copy for each of a thread's scores."""
    nodes = [x for x in graph.ordered([x for x in outputs if x]) if x.args and x.varies & graph.BY_ELEMENT]
    return sum(_INSTRUCTIONS.get(x.op, 1) * (2 if x.type == graph.INT64 else 1) for x in nodes) > _MOST_INSTRUCTIONS


def record_bytes(hooks: Hooks) -> int:
    """Room for either record of the TileMap."""
    return 16 + 16 * max(len(hooks.bounds.rows), len(hooks.bounds.columns))


@functools.lru_cache(maxsize=16)
def text(hooks: Hooks | None, streamed: int | None, precise: bool) -> str:
    hooks = hooks or _NONE
    printer = _Printer(hooks, streamed, precise)
    bias_type = None if streamed is None else hooks.dtypes[hooks.loads[streamed].slot]
    flags = {
        "MASK_HOOK": hooks.mask is not None,
        "MASK_BY_HEAD": hooks.masks_by_head,
        "SELECTED": hooks.selected,
        "SCORE_HOOK": hooks.score is not None,
        "LONG_MASK": _is_long([hooks.mask]),
        "LONG_SCORE": _is_long_score(hooks),
        "STREAMED": bias_type is not None,
        "STREAMED_BF16": bias_type == "bfloat16",
    }
    lines = [f"constexpr bool {name} = {int(bool(x))};" for name, x in flags.items()]
    lines += [
        f"#define HAS_MASK_HOOK {int(hooks.mask is not None)}",
        f"constexpr int RECORD_BYTES = {record_bytes(hooks) if hooks.mask else 16};",
        f"constexpr int UNIFORM_GRADIENTS = {len(hooks.gradients)};",
        "struct Hooks {",
        *(f"const {variants.C_ELEMENTS[dtype]}* t{slot};" for slot, dtype in enumerate(hooks.dtypes)),
        *(f"{'double' if hooks.quantised else 'float'}* g{place};" for place in range(len(hooks.gradients))),
        *["const float* quantum;"] * hooks.quantised,
        *(f"{_DIALECT.types[x.type]} n{place};" for place, x in enumerate(hooks.numbers)),
        *printer.function("bool mask(const Site& at) const", [hooks.mask or graph.TRUE], "return {0};"),
        *printer.of_score("float score({}) const", [hooks.score or graph.SCORE], "return {0};"),
        *printer.of_score("float slope({}) const", [hooks.slope or _ONE], "return {0};"),
        *printer.gradients(),
        "};",
        "template <bool KEYS> struct Ranges {};",
        *(printer.bounds() if hooks.mask else []),
    ]
    return "\n".join(lines)


class _Printer:
    def __init__(self, hooks: Hooks, streamed: int | None, precise: bool) -> None:
        self.hooks, self.dialect = hooks, _PRECISE_DIALECT if precise else _DIALECT
        self.given = {_PRODUCT: "product", _SCALE: "scale", **{leaf: f"at.{leaf.op}" for leaf in _SITE}}
        self.given |= {number: f"hooks.n{place}" for place, number in enumerate(hooks.numbers)}
        if streamed is not None:
            self.given[hooks.loads[streamed].node] = "at.streamed"

    def function(self, signature: str, outputs: Sequence[Node], ending: str) -> list[str]:
        """`ending` takes the text of the outputs."""
        tensors = [f"hooks.t{slot}" for slot in range(len(self.hooks.dtypes))]
        statements, results = variants.emit(self.dialect, outputs, self.given, tensors)
        own = [] if "Hooks& hooks" in signature else ["[[maybe_unused]] const Hooks& hooks = *this;"]
        return [f"DEV {signature} {{", *own, *statements, ending.format(*results), "}"]

    def of_score(self, signature: str, outputs: Sequence[Node], ending: str) -> list[str]:
        """A function of `product * scale`. `signature` takes the first parameters."""
        return self.function(
            signature.format("const Site& at, float product, float scale"), self._fused(outputs), ending
        )

    def _fused(self, outputs: Sequence[Node]) -> list[Node]:
        """Each sum of a product becomes one instruction. Of two products, it takes the one that varies with more."""

        def rule(node: Node, args: list[Node]) -> Node:
            if node is graph.SCORE:
                return graph.apply("mul", _PRODUCT, _SCALE)
            products = [place for place, x in enumerate(args) if x.op == "mul"]
            if node.type != graph.FLOAT or node.op not in ("add", "sub") or not products or node in self.hooks.exact:
                return graph.rebuild(node, args)
            place = max(products, key=lambda x: (args[x].varies & graph.BY_SCORE, args[x].varies.bit_count()))
            terms = [*args[place].args, args[1 - place]]
            if node.op == "sub":
                negated = 0 if place else 2
                terms[negated] = graph.apply("neg", terms[negated])
            return graph.apply("fma", *terms)

        fused = graph.rewrite(outputs, rule)
        return [fused[x] for x in outputs]

    def gradients(self) -> list[str]:
        """A gradient that a whole step adds to one element is summed in `sums` first."""
        each = once = ""
        last = ", quantum" if self.hooks.quantised else ""
        outputs: list[Node] = []
        offsets: list[Node] = []
        for place, (_, offset, factor, _) in enumerate(self.hooks.gradients):
            if offset.varies & graph.BY_ELEMENT:
                each += f"if (kept) add_term(g{place} + {{{len(outputs) + 1}}}, ds * {{{len(outputs)}}}{last});\n"
                outputs += [factor, offset]
            else:
                each += f"sums[{place}] += kept ? ds * {{{len(outputs)}}} : 0.f;\n"
                once += f"add_over_warp(g{place} + {{{len(offsets)}}}, sums[{place}]{last});\n"
                outputs.append(factor)
                offsets.append(offset)
        return [
            *self.of_score("void add_gradients({}, float ds, bool kept, float* sums) const", outputs, each),
            *self.function("void add_sums(const Site& at, const float* sums) const", offsets, once),
        ]

    def bounds(self) -> list[str]:
        bounds, lines = self.hooks.bounds, []
        for keys, side, ranges in (("false", "rows", bounds.rows), ("true", "columns", bounds.columns)):
            places = range(len(ranges))
            widen = "".join(f"widen_range(low{i}, high{i}, {{{i}}}, first);\n" for i in places)
            lines += [
                f"template <> struct Ranges<{keys}> {{",
                *(f"{_DIALECT.types[ranges[i].term.type]} low{i}, high{i};" for i in places),
                *self.function(
                    "void include(const Hooks& hooks, const Site& at, bool first)", [x.term for x in ranges], widen
                ),
                "template <class Visit> DEV void for_each(Visit visit) {",
                *(f"visit(low{i}, high{i});" for i in places),
                "}};",
            ]
            for i in places:
                self.given |= {ranges[i].low: f"{side}.low{i}", ranges[i].high: f"{side}.high{i}"}
        signature = (
            "Verdict bound(const Hooks& hooks, const Site& at, const Ranges<false>& rows, const Ranges<true>& columns)"
        )
        return lines + self.function(signature, [bounds.may_keep, bounds.may_drop], "return {{{0}, {1}}};")
