"""A prompt reuses only pages that were stored, for the same tokens and the same salt."""

import enum

import pytest
from harness import record_problems
from kvcache_harness import feed, new_cache, run

PROMPT = list(range(100, 109))  # two full pages, and a token


def reused(cache, prompt=PROMPT, **salt):
    probe = cache.add(prompt, **salt)
    length = cache.length(probe)
    cache.free(probe)
    return length


def publish(cache, prompt=PROMPT, value=1, **salt):
    sequence = cache.add(prompt, **salt)
    feed(cache, {sequence: len(prompt) - cache.length(sequence)}, value)
    cache.remember(sequence, prompt)
    cache.free(sequence)


@pytest.mark.parametrize("layers", [[], [0], [1]], ids=str)
def test_tokens_that_were_not_stored_are_not_remembered(layers):
    cache = new_cache()
    a = cache.add(PROMPT)
    step = cache.extend({a: 9})
    for layer in layers:
        run(step, 1, [layer])
    with pytest.raises(ValueError, match=r"never stored token 0 .*Run that step"):
        cache.remember(a, PROMPT)
    assert reused(cache) == 0
    run(step, 1)  # the refusal did not end it
    cache.remember(a, PROMPT)
    cache.free(a)
    b = cache.add(PROMPT)
    assert cache.length(b) == 8 and feed(cache, {b: 8}, 3) == 2


def test_the_stored_start_of_a_sequence_can_be_remembered():
    cache = new_cache()
    a = cache.add(PROMPT)
    feed(cache, {a: 5}, 1)
    cache.extend({a: 4})
    with pytest.raises(ValueError, match=r"tokens\[: cache.stored\(sequence\)\]"):
        cache.remember(a, PROMPT)
    cache.remember(a, PROMPT[: cache.stored(a)])
    assert reused(cache) == 4


def test_each_salt_has_its_own_prefixes():
    salts = [None, "", b"", (), (None,), 0, "0", "0x0", 1, -1, -2, 2**61 - 1, "a", b"a", "'a'", ("a",), ("a", "b")]
    salts += [("a,b",), (("a",), "b")]
    cache = new_cache(pages=2 * len(salts) + 2)
    for value, salt in enumerate(salts):
        assert reused(cache, salt=salt) == 0
        publish(cache, value=value, salt=salt)
    for value, salt in enumerate(salts):
        sequence = cache.add(PROMPT, salt=salt)
        assert cache.length(sequence) == 8 and feed(cache, {sequence: 1}, value) == pytest.approx(value)
        cache.free(sequence)


def test_a_salt_counts_by_its_value():
    class Agreeable(str):
        __eq__, __hash__, __repr__ = lambda self, other: True, lambda self: 0, lambda self: "''"

    cache = new_cache()
    publish(cache, salt=Agreeable("a"))
    publish(cache, salt=enum.IntEnum("Adapter", "FIRST").FIRST)
    assert [reused(cache, salt=x) for x in (Agreeable("b"), "", "a", 1)] == [0, 0, 8, 8]


def test_forks_and_truncated_sequences_keep_the_salt():
    cache = new_cache(window=(20, 0))
    parent = cache.add(salt="tenant")
    feed(cache, {parent: 2}, 1)
    child = cache.fork(parent)
    cache.truncate(child, 0)
    feed(cache, {child: 9}, 1)
    cache.remember(child, PROMPT)
    assert (reused(cache), reused(cache, salt="other"), reused(cache, salt="tenant")) == (0, 0, 8)


@pytest.mark.parametrize(("ours", "theirs"), [(-1, -2), (0, 2**61 - 1)])
def test_tokens_whose_hashes_collide_do_not_match(ours, theirs):
    cache = new_cache()
    publish(cache, [ours] * 9)
    assert hash((ours,) * 4) == hash((theirs,) * 4)
    assert (reused(cache, [theirs] * 9), reused(cache, [ours] * 9)) == (0, 8)


@pytest.mark.parametrize("named_by", ["add", "remember", "the parent", "a fork"])
def test_remember_refuses_other_tokens_than_the_sequence_is_known_to_have(named_by):
    cache, other = new_cache(), [*PROMPT[:5], 0, *PROMPT[6:]]
    a = cache.add(PROMPT if named_by in ("add", "the parent") else ())
    feed(cache, {a: 9}, 1)
    if named_by == "the parent":
        a = cache.fork(a)
    elif named_by != "add":
        cache.remember(cache.fork(a) if named_by == "a fork" else a, PROMPT)
    with pytest.raises(ValueError, match="the sequence's own token ids"):
        cache.remember(a, other)
    assert reused(cache, other) <= 4
    cache.remember(a, PROMPT)
    assert reused(cache) == 8


@pytest.mark.parametrize("how", ["truncate", "fork"])
def test_a_sequence_may_go_another_way_than_its_prompt(how):
    cache, other = new_cache(), [*PROMPT[:5], 0, 0, 0, 0]
    a = cache.add(PROMPT)
    feed(cache, {a: 9 if how == "truncate" else 5}, 1)
    a = cache.fork(a) if how == "fork" else a
    cache.truncate(a, 5)
    feed(cache, {a: 4}, 1)
    cache.remember(a, other)
    assert (reused(cache, other), reused(cache)) == (8, 4)


@pytest.mark.parametrize(("least", "hinted"), [(1, True), (1 << 20, False)])
def test_a_step_reads_shared_prefixes_once_where_that_pays(least, hinted, monkeypatch):
    monkeypatch.setattr("attentile.kvcache.cache._LEAST_SAVED", least)
    cache = new_cache()
    a, other = cache.add(), cache.add()
    feed(cache, {a: 9, other: 5}, 1)
    twin, seen = cache.fork(a), record_problems(monkeypatch)
    feed(cache, {a: 1, other: 1, twin: 1}, 1)
    assert not any(x.shared_prefixes for x in seen)  # only neighbours share
    feed(cache, {a: 1, twin: 1, other: 1}, 1)
    assert seen[-1].shared_prefixes == hinted
