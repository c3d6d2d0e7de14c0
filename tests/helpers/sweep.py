"""Holds a tiny random model of every architecture in transformers to eager attention, and prints a tally.

Each architecture runs in a process of its own, so one that hangs or eats memory costs only its own result.
"""

import argparse
import collections
import gc
import json
import logging
import multiprocessing
import random
import re
import resource
import sys
import time
import warnings
from pathlib import Path

import sweep_checks
import sweep_models
import torch
import torch._dynamo  # slow to import, so every process inherits it
import transformers
from sweep_checks import CRASHED, EQUAL, FAULTS, QUALIFIED, REFUSED, UNBUILT, one_line

_MAX_BYTES = 10 << 30  # of address space, beyond what a process starts with


def _examine(name, checks, pipe):
    """Sends each check's name as it starts, and then its verdict and reason."""
    statm = Path("/proc/self/statm")
    if statm.exists():
        limit = int(statm.read_text().split()[0]) * resource.getpagesize() + _MAX_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    try:
        subject = sweep_checks.Subject(name)
    except Exception as error:
        pipe.send(("build", UNBUILT, one_line(error)))
        return
    pipe.send(("build", None, None))
    for check in checks:
        pipe.send((check, CRASHED, "it hung, or its process died"))
        pipe.send((check, *subject.judge(sweep_checks.CHECKS[check])))


def examine(name, checks, seconds):
    """Each check's verdict and reason."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_examine, args=(name, checks, sender))
    process.start()
    sender.close()
    results = {"build": (UNBUILT, "it hung, or its process died")}
    try:
        while receiver.poll(seconds):
            check, *results[check] = receiver.recv()
    except EOFError:
        pass
    finally:
        process.kill()
        process.join()
    return {check: result for check, result in results.items() if result[0] is not None}


def overall(results):
    """An architecture's worst verdict. It counts as refused only if attentile runs it on no input at all."""
    verdicts = {verdict for verdict, _ in results.values()}
    return next((x for x in (*FAULTS, QUALIFIED, EQUAL, REFUSED) if x in verdicts), UNBUILT)


def tally(records):
    print(f"\n{len(records)} architectures of transformers {transformers.__version__}")
    counts = collections.Counter(map(overall, records.values()))
    for verdict in (EQUAL, QUALIFIED, REFUSED, *FAULTS, UNBUILT):
        print(f"{counts[verdict]:6} {verdict}")

    print(f"\n{'':34}{'equal':>8}{'refused':>8}{'faults':>8}")
    for check in sweep_checks.CHECKS:
        counts = collections.Counter(results[check][0] for results in records.values() if check in results)
        print(f"{check:34}{counts[EQUAL] + counts[QUALIFIED]:8}{counts[REFUSED]:8}{sum(counts[x] for x in FAULTS):8}")

    for title, wanted in [
        ("Refused, on some input or on all", REFUSED),
        ("Equal only to a second yardstick", QUALIFIED),
    ]:
        reasons = collections.defaultdict(set)
        for name, results in records.items():
            for reason in (reason for verdict, reason in results.values() if verdict == wanted):
                reasons[re.sub(r"\([^()]*\)", "(...)", reason)].add(name)
        print(f"\n{title}")
        for reason, names in sorted(reasons.items(), key=lambda item: -len(item[1])):
            print(f"{len(names):6} {reason}: {', '.join(sorted(names))}")
    print("\nCould not be built:", ", ".join(name for name, x in records.items() if overall(x) == UNBUILT))
    for name, results in records.items():
        for check, (verdict, reason) in results.items():
            if verdict in FAULTS:
                print(f"FAULT {name}, {check}: {verdict}: {reason}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types, or regular expressions for them (default: all)")
    parser.add_argument("--checks", default="", help="a regular expression that picks checks, such as ^packed")
    parser.add_argument("--sample", type=int, help="only so many architectures, drawn by --seed")
    parser.add_argument("--seconds", type=float, help="start no further architecture after so long")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--results", type=Path, help="a file of JSON lines to add to, whose results are not run again")
    parser.add_argument("--again", action="store_true", help="run those in --results again if they had a fault")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one check (default: 120)")
    options, began = parser.parse_args(), time.monotonic()

    names = [x for x in sweep_models.names() if any(re.fullmatch(name, x) for name in options.names or [".*"])]
    checks = [x for x in sweep_checks.CHECKS if re.search(options.checks, x)]
    if not names or not checks:
        parser.error(f"no {'check' if names else 'architecture'} matches")
    if options.sample is not None:
        names = random.Random(options.seed).sample(names, min(options.sample, len(names)))
    scope = [transformers.__version__, checks]
    lines = options.results.read_text().splitlines() if options.results and options.results.exists() else []
    earlier = {x["name"]: x["results"] for x in map(json.loads, lines) if x["scope"] == scope}

    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    logging.disable()
    warnings.simplefilter("ignore")
    sweep_checks.warm_up()
    gc.freeze()  # or each process copies all the memory that it inherits, as it looks for garbage
    records = {}
    for name in names:
        if records and options.seconds is not None and time.monotonic() - began > options.seconds:
            break
        records[name] = earlier.get(name)
        if records[name] is None or (options.again and overall(records[name]) in FAULTS):
            start = time.monotonic()
            records[name] = examine(name, checks, options.timeout)
            print(f"{name}: {overall(records[name])}, {time.monotonic() - start:.0f} s", flush=True)
            if options.results:
                with options.results.open("a") as file:
                    print(json.dumps({"name": name, "scope": scope, "results": records[name]}), file=file)
    tally(records)
    verdicts = set(map(overall, records.values()))
    return int(bool(verdicts & set(FAULTS)) or verdicts == {UNBUILT})


if __name__ == "__main__":
    sys.exit(main())
