"""The calls of models that this thread is inside, by which the mask hook learns what a model's caller passed.

Only the mask hook reads them. With gradient checkpointing, layers run again after their model's call has ended.
"""

import dataclasses
import threading
from typing import Any

from torch import Tensor

from attentile.compat.transformers.padding import Padding
from attentile.compat.transformers.pattern import Documents


@dataclasses.dataclass
class Call:
    tokens: tuple[int, int] | None = None  # (batch, length) of the text that was searched for documents
    documents: Documents | None = None
    begins: Tensor | None = None  # `Documents.begins`, once something has needed it
    inherited: bool = False  # whether they are those of the call around it
    withheld: dict[str, Any] = dataclasses.field(default_factory=dict)  # keywords on their way to the text's layers
    position_ids: Tensor | None = None  # those that were searched
    seq_idx: Tensor | None = None
    padding: Padding | None = None
    labels: Tensor | None = None
    translates: bool = False  # whether it is an encoder-decoder, or inside one
    crosses: bool = False  # whether it attends to an encoder's output too
    separated: bool = False  # whether a mask has taken up `documents`


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[Call] = []


THREAD = _Thread()


def current() -> Call | None:
    calls = THREAD.calls
    return calls[-1] if calls else None
