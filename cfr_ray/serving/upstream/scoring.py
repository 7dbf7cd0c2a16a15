"""The model's own probabilities for an answer that vLLM held to a closed set or a schema.

vLLM takes log-probabilities after its mask, where the only allowed token is always certain.
Confidence is calibrated on those before the mask. vLLM never masks a prompt, so a second request
sends the answer as the end of its prompt, and reads the prompt's log-probabilities.
"""

from tokenizers.decoders import DecodeStream

from cfr_ray.inference.runner import Generation
from cfr_ray.models.prompts.prompter import Prompter
from cfr_ray.serving.upstream.request_body import Json

_PROMPT_FIELDS = (
    "add_special_tokens",
    "cache_salt",
    "chat_template_kwargs",
    "tools",
    "tool_choice",
)


class Scoring:
    """The second request for one answer, and the reading of its reply."""

    def __init__(self, made: Generation, answer: str, prompter: Prompter) -> None:
        self._made, self._answer, self._prompter = made, answer, prompter
        self._ids: list[int] = []
        """The answer's tokens, as training spells them."""
        branch = prompter.token_tree((answer.strip(),))
        while branch:
            ((token, branch),) = branch.items()
            self._ids.append(token)
        # As in our own engine, only a whole label counts the stop token after it.
        if answer.strip() not in made.mix[0][0].choices:
            self._ids.pop()

    def body(self) -> Json:
        """Return the request, all but its `model`."""
        first: Json = self._made.state
        text = self._prompter.tokenizer.decode(self._ids, clean_up_tokenization_spaces=False)
        return {key: first[key] for key in _PROMPT_FIELDS if key in first} | {
            "messages": [*first["messages"], {"role": "assistant", "content": text.lstrip()}],
            "continue_final_message": True,
            "add_generation_prompt": False,
            "prompt_logprobs": 0,
            "max_tokens": 1,
        }

    def read(self, reply: Json) -> list[tuple[int, float]]:
        """Return, for each token, the text's length after it and its log-probability.

        It is empty unless vLLM read exactly the first prompt's length and then these tokens.
        """
        scored = (reply.get("prompt_logprobs") or [])[self._made.row.length :]
        if [[*each] for each in scored] != [[str(token)] for token in self._ids]:
            return []
        stream, tokenizer = DecodeStream(skip_special_tokens=True), self._prompter.tokenizer
        pieces = [stream.step(tokenizer.backend_tokenizer, token) or "" for token in self._ids]
        # Counting from the end leaves out the space that may open the first token.
        end = len(self._answer.rstrip()) - sum(map(len, pieces))
        tokens = []
        for token, piece, entry in zip(self._ids, pieces, scored, strict=True):
            end += len(piece)
            tokens.append((end, entry[str(token)]["logprob"]))
        return tokens
