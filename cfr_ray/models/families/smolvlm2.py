"""SmolVLM2: SmolVLM's model, with a processor that expects video."""

from typing import Any

import transformers

from cfr_ray.models.families.smolvlm import SmolVlm


class SmolVlm2(SmolVlm):
    def processor_class(self, usual: Any) -> Any:
        class WithoutVideo(super().processor_class(usual)):  # type: ignore[misc]
            apply_chat_template = transformers.ProcessorMixin.apply_chat_template

            def __init__(
                self,
                image_processor: Any,
                tokenizer: Any,
                image_seq_len: int = 169,
                chat_template: str | None = None,
            ) -> None:
                super().__init__(image_processor, tokenizer, None, image_seq_len, chat_template)

        return WithoutVideo
