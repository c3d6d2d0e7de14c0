"""The entry point that names attentile's back ends to vLLM, which calls it in each of its processes.

It lies outside the package, since `import attentile` beside torch loads the whole library. That waits until a user
chooses one of the names.
"""

_HOME = "attentile.compat.vllm"


def register() -> None:
    """Does nothing the second time, or in a release of vLLM that takes no new names."""
    try:
        from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum
        from vllm.v1.attention.backends.registry import AttentionBackendEnum
    except ImportError:
        return
    for names, name, path in (
        (AttentionBackendEnum, "ATTENTILE", "attention.Backend"),
        (AttentionBackendEnum, "ATTENTILE_MLA", "mla.Backend"),
        (MLAPrefillBackendEnum, "ATTENTILE", "mla.Prefill"),
    ):
        if hasattr(names, "register") and name not in names.__members__:
            names.register(name, f"{_HOME}.{path}")
