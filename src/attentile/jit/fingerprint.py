"""A hash of attentile's source, which keeps what was derived from that source from outliving it.

PyTorch keys its caches by a graph's operators and their arguments, but stores what it traced through them: their
derivatives, their shapes and their decompositions. So each of our operators takes the hash as an argument. A record
of kernels carries it too, since the source decides which kernels a call needs, and their text.
"""

import hashlib
from pathlib import Path

_FILES = (x for x in Path(__file__).parents[1].rglob("*") if x.suffix in (".py", ".h", ".hpp", ".cu", ".cuh"))
SOURCE = hashlib.sha256(b"".join(x.read_bytes() for x in sorted(_FILES))).hexdigest()[:16]
