"""Runs `uv pip install` with the arguments given, from the indexes that pip would use.

uv installs the Makefile's environments several times as fast as pip, but reads none of pip's configuration.
"""

import ast
import subprocess
import sys

# pip's settings that uv takes as options of the same name. Each may hold several values.
LISTS = ("index-url", "extra-index-url", "find-links", "constraint", "trusted-host")


def settings() -> dict[str, str]:
    """Those in force for `pip install`."""
    listed = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    entries = [line.partition("=") for line in listed.splitlines()]
    return {
        key.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")  # a later one overrides
        for key, _, value in entries
        if key.startswith(section)
    }


def options(given: dict[str, str]) -> list[str]:
    found = [f"--{name}={value}" for name in LISTS for value in given.get(name, "").split()]
    if "cert" in given:
        found.append(f"--cert={given['cert']}")
    if given.get("no-index", "").lower() in ("1", "true", "yes", "on"):
        found.append("--no-index")
    # Like pip, trust the system's certificates, and take the best release that any index has.
    return [*found, "--system-certs", "--index-strategy=unsafe-best-match"]


if __name__ == "__main__":
    sys.exit(subprocess.call([sys.executable, "-m", "uv", "pip", "install", *options(settings()), *sys.argv[1:]]))
