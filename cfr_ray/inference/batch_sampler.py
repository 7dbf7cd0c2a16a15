"""From a step's logits to the next token of every answer."""

from collections.abc import Sequence

from torch import Tensor

from cfr_ray.inference.sequence import TokenSequence


class BatchSampler:
    def extend(self, sequences: Sequence[TokenSequence], logits: Tensor) -> None:
        """Add a token to each sequence, from its row of `logits`, which is [rows, vocabulary].

        A sequence that fails, as a rule in its grammar, has the error in its generation.
        """
        likeliest = logits.argmax(1).tolist()
        rows = zip(sequences, logits.log_softmax(1), logits, likeliest, strict=True)
        for sequence, *scores in rows:
            try:
                sequence.extend(*scores)
            except Exception as error:
                sequence.generation.error = error
