"""Mistral (Jiang et al.) is Llama with a sliding window."""

from collections.abc import Mapping
from typing import Any

from refbn import nn
from refbn.pretrained.families.llama import Llama


class Mistral(Llama):
    DEFAULTS: Mapping[str, Any] = {
        **Llama.DEFAULTS,
        **{"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072},
        "sliding_window": 4096,
    }

    def settings(self, block: int) -> nn.AttentionSettings:
        has_window = self.slides(block, True) and self.c.get("sliding_window") is not None
        return nn.AttentionSettings(
            window=self.c.count("sliding_window", None) if has_window else None
        )
