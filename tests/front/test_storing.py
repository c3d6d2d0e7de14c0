"""`store_paged` writes just the slots that it is given, to the bit, in plain PyTorch and as a kernel."""

import pytest
import torch
from harness import capture, finish, python
from paged_harness import FP8, bits

import attentile
from attentile.front import faults, indexing

SLOTS = [9, -1, 0, 19, 4, -1, 5]  # of 5 pages of 4
ON_GPU = [pytest.param(x, marks=pytest.mark.gpu) for x in ("cuda", "plain cuda")]


@pytest.fixture(params=["cpu", "interpreted", *ON_GPU])
def device(request, monkeypatch):
    if request.param == "interpreted":
        pytest.importorskip("triton_interpreter").prepare(monkeypatch)
    if request.param in ("interpreted", "plain cuda"):
        monkeypatch.setattr(indexing, "on_triton", lambda x: request.param == "interpreted")
    return "cuda" if "cuda" in request.param else "cpu"


def scene(device, dtype=torch.float16, pages_dtype=None, seed=0):
    """Rows that are slices of one projection, and a pool with its heads first, keys beside values, and NaN in it."""
    rows = torch.randn(len(SLOTS), 3, 50, generator=torch.manual_seed(seed)).to(device, dtype)
    pool = torch.full((5, 3, 4, 40), torch.nan, device=device).to(pages_dtype or dtype)
    k_pages, v_pages = pool.transpose(1, 2).split([24, 16], 3)
    return rows[..., :24], rows[..., 34:], k_pages, v_pages, torch.tensor(SLOTS, device=device)


def holds(pages, rows, slots):
    expected = bits(torch.full(pages.shape, torch.nan).to(pages.dtype)).flatten(0, 1)
    for row, slot in zip(bits(rows.cpu()), slots, strict=True):
        if slot >= 0:
            expected[slot] = row
    nan = pages.cpu().float().isnan().flatten(0, 1)  # whose bits depend on the device
    return torch.equal(bits(pages.cpu()).flatten(0, 1)[~nan], expected[~nan]) and bool(
        expected.view(pages.dtype).float()[nan].isnan().all()
    )


def rounded(x, scale):
    return (x.cpu().float() / torch.as_tensor(scale).cpu().reshape(-1, 1)).clamp(-448, 448).to(FP8)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, FP8])
def test_tokens_reach_their_slots_and_nothing_else_changes(device, dtype):
    for seed, index in enumerate((torch.int64, torch.int64, torch.int32)):  # the second is a repeat
        k, v, k_pages, v_pages, slots = scene(device, dtype, seed=seed)
        attentile.store_paged(k, v, k_pages, v_pages, slots.to(index).repeat_interleave(2)[::2])
        assert holds(k_pages, k, SLOTS) and holds(v_pages, v, SLOTS)


@pytest.mark.parametrize("slots", [[-1] * 7, []])
def test_nothing_may_be_stored(device, slots):
    k, v, k_pages, v_pages, given = scene(device)
    attentile.store_paged(k[: len(slots)], v[: len(slots)], k_pages, v_pages, given.new_tensor(slots))
    assert k_pages.isnan().all() and v_pages.isnan().all()


def test_latent_pages_take_keys_alone(device):
    k, _, k_pages, v_pages, slots = scene(device)
    attentile.store_paged(k, None, k_pages, None, slots)
    assert holds(k_pages, k, SLOTS) and v_pages.isnan().all()


def test_tokens_may_move_within_the_pool(device):
    pages = torch.arange(64.0, device=device).view(16, 4, 1, 1)
    attentile.store_paged(pages.flatten(0, 1)[:-1], None, pages, None, torch.arange(1, 64, device=device))
    assert pages.flatten().tolist() == [0, *range(63)]


def test_fp8_pages_get_scaled_rows(device):
    k, v, k_pages, v_pages, slots = scene(device, torch.float16, FP8)
    by_head = torch.tensor([0.001, 0.3, 70.0], device=device)
    attentile.store_paged(k, v, k_pages, v_pages, slots, k_scale=by_head, v_scale=0.03)
    assert holds(k_pages, rounded(k, by_head), SLOTS) and holds(v_pages, rounded(v, 0.03), SLOTS)


def test_every_float16_is_rounded_as_pytorch_does_and_saturates(device):
    k = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).view(32, 2, 1024).to(device)
    pages = torch.zeros(8, 4, 2, 1024, device=device).to(FP8)
    attentile.store_paged(k, None, pages, None, torch.arange(32, device=device))
    assert holds(pages, rounded(k, 1.0), range(32))


@pytest.mark.parametrize("bad", [-2, 20, 2**40, -(2**63)])
def test_a_bad_slot_is_skipped_and_reported_by_the_next_call(device, bad, monkeypatch):
    monkeypatch.setattr(indexing, "checking", lambda x: False)
    k, v, k_pages, v_pages, slots = scene(device)
    slots[3] = bad
    attentile.store_paged(k, v, k_pages, v_pages, slots)
    assert holds(k_pages, k, [*SLOTS[:3], -1, *SLOTS[4:]])
    with pytest.raises(ValueError, match=r"in an earlier attentile call, slots\[3\] was neither -1 nor"):
        attentile.store_paged(k, v, k_pages, v_pages, slots)


def test_the_host_refuses_a_bad_slot_before_it_writes(device, monkeypatch):
    monkeypatch.setenv("ATTENTILE_CHECK", str(int(device == "cuda")))
    k, v, k_pages, v_pages, slots = scene(device)
    slots[3] = 20
    with pytest.raises(ValueError, match=r"slots\[3\] is 20, but must be -1, or from 0 to 19"):
        attentile.store_paged(k, v, k_pages, v_pages, slots)
    assert k_pages.isnan().all()


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"v": None}, ValueError, "v and v_pages must both"),
        ({"k": torch.ones(7, 3, 8).half()}, ValueError, "k must have the heads and the dim of k_pages"),
        ({"k": torch.ones(7, 3, 24)}, TypeError, "k must have the dtype of k_pages"),
        ({"k": torch.ones(7, 3, 24).half().requires_grad_()}, ValueError, "no gradients"),
        ({"v": torch.ones(6, 3, 16).half()}, ValueError, "with v's T of 6"),
        ({"v_pages": torch.ones(4, 4, 3, 16).half()}, ValueError, "v_pages must have the device, the dtype, the pages"),
        ({"k_pages": torch.ones(5, 4, 3, 24, dtype=torch.uint8)}, TypeError, "k_pages must be float16"),
        ({"slots": torch.zeros(7)}, TypeError, "slots must be an int32 or int64 tensor"),
        ({"slots": torch.zeros(7, dtype=torch.long, device="meta")}, ValueError, "slots is on meta"),
        ({"k_scale": 2.0}, ValueError, "k_scale is for rounding to float8_e4m3fn"),
    ],
)
def test_bad_arguments_are_refused(change, error, words):
    given = dict(zip(("k", "v", "k_pages", "v_pages", "slots"), scene("cpu"), strict=True))
    with pytest.raises(error, match=words):
        attentile.store_paged(**given | change)


@pytest.mark.parametrize(("scale", "error"), [(0.0, ValueError), (torch.ones(2), ValueError), ("1", TypeError)])
def test_bad_scales_are_refused(scale, error):
    with pytest.raises(error, match="v_scale must be"):
        attentile.store_paged(*scene("cpu", pages_dtype=FP8), v_scale=scale)


@pytest.mark.parametrize("device", ["cpu", ON_GPU[0]])
@pytest.mark.parametrize("dtype", [torch.float16, FP8])
def test_compiled_code_stores(device, dtype):
    def step(k, v, pool, slots):
        attentile.store_paged(k, v, *pool.split([24, 16], 3), slots, v_scale=0.5 if dtype == FP8 else None)

    torch.compiler.reset()
    k, v, *_, slots = scene(device)
    pool = torch.full((5, 4, 3, 40), torch.nan, device=device).to(dtype)
    torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")(k, v, pool, slots)
    assert holds(pool[..., 24:], rounded(v, 0.5) if dtype == FP8 else v, SLOTS)


@pytest.mark.parametrize("device", ON_GPU, indirect=True)
def test_a_replay_stores_the_new_tokens_at_the_new_slots(device):
    k, v, k_pages, v_pages, slots = scene(device, torch.bfloat16, FP8)
    slots.fill_(-1)
    attentile.store_paged(k, v, k_pages, v_pages, slots, k_scale=0.5)
    graph, _ = capture(lambda: attentile.store_paged(k, v, k_pages, v_pages, slots, k_scale=0.5))
    k.mul_(3), slots.copy_(torch.tensor(SLOTS))
    graph.replay()
    assert holds(k_pages, rounded(k, 0.5), SLOTS) and holds(v_pages, rounded(v, 1.0), SLOTS)
    slots[1] = 20
    graph.replay()
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match=r"slots\[1\]"):
        faults.raise_reported()


@pytest.mark.slow
def test_the_kernel_compiles_for_cards_with_and_without_fp8():
    pytest.importorskip("triton")
    script = """
        import torch, triton_targets, attentile
        from attentile.front import indexing

        indexing.on_triton = lambda x: True
        k, pages, slots = torch.ones(2, 8, 128).bfloat16(), torch.ones(4, 16, 8, 128), torch.arange(2)
        for card in ("sm80", "sm90"):
            compiled = triton_targets.use(card)
            fp8 = pages.to(torch.float8_e4m3fn)
            attentile.store_paged(k, k, fp8, fp8.clone(), slots, k_scale=torch.ones(8), v_scale=2.0)
            print(len(compiled))
    """
    assert finish(python(script, TRITON_INTERPRET=None)).split() == ["1", "1"]
