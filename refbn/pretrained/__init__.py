"""Published models as refbn.nn parameters, and the tasks that they are known for.

`load` reads a checkpoint, and each task takes the `LanguageModel` that it returns. They need
`pip install ".[pretrained]"`, but not PyTorch.
"""

from refbn.pretrained.loading import load
from refbn.pretrained.model import AttentionMaps, LanguageModel
from refbn.pretrained.tasks import Answer, answer, complete, embed, entail, summarise

__all__ = [
    "Answer",
    "AttentionMaps",
    "LanguageModel",
    "answer",
    "complete",
    "embed",
    "entail",
    "load",
    "summarise",
]
