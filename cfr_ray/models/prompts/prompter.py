"""Samples to token ids and pixel tensors. Loads no weights."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import repeat, takewhile
from typing import TYPE_CHECKING, Any

import jinja2
import torch
import transformers
from PIL import Image

from cfr_ray.data.images import Picture
from cfr_ray.data.problems import RowWarning
from cfr_ray.data.sample import Sample, Turn, check_text
from cfr_ray.errors import DataError, SettingsError
from cfr_ray.models.backbone import Pixels
from cfr_ray.models.families.family import family_of
from cfr_ray.models.hub import pretrained
from cfr_ray.models.prompts.call_probe import probe
from cfr_ray.models.prompts.chat_messages import Message, MessageWriter
from cfr_ray.models.prompts.control_tokens import ControlTokens
from cfr_ray.models.prompts.image_cropping import padded, without_unseen_ends
from cfr_ray.models.prompts.tool_calls import CallFormat

if TYPE_CHECKING:
    from cfr_ray.config.settings import BackboneSettings

_CHARACTERS_PER_TOKEN = 64  # More than any real text has; spares tokenising a hopeless row.


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    learned: list[bool]
    """Which tokens belong to an answer."""
    words: list[bool]
    """For each token of the prompt, true if it is the conversation's and not the template's."""


class Prompter:
    def __init__(self, settings: BackboneSettings) -> None:
        self.settings = settings
        self.config = pretrained(transformers.AutoConfig, settings)
        self.sees = hasattr(self.config, "vision_config")
        self.family = family_of(self.config)
        loader = transformers.AutoProcessor if self.sees else transformers.AutoTokenizer
        if self.sees and (usual := transformers.PROCESSOR_MAPPING.get(type(self.config), None)):
            loader = self.family.processor_class(usual)
        self.processor = pretrained(loader, settings)
        self.tokenizer = self.processor.tokenizer if self.sees else self.processor
        if not getattr(self.processor, "chat_template", None):
            raise SettingsError(
                f"backbone.model: {settings.model} has no chat template. Name a chat model."
            )
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        self.limit: int = min(settings.max_tokens, positions or settings.max_tokens)
        self.stop_ids = self._stop_ids()
        self.image_options = (
            self.family.image_options(self.processor, settings) if self.sees else {}
        )
        self._ids_at = lru_cache(1024)(lambda size: self.blank_image(size).ids)
        self.token_tree = lru_cache(256)(self._token_tree)
        self._marker = str(getattr(self.processor, "image_token", None) or "")
        self._marker_id = self.tokenizer.convert_tokens_to_ids(self._marker) if self._marker else -1
        added = self.tokenizer.added_tokens_decoder.get(getattr(self.config, "image_token_id", -1))
        images = filter(None, (self._marker, added and added.content))
        self._controls = ControlTokens(self.tokenizer, images)
        self._writer = MessageWriter(self._controls.escape, in_parts=self.sees)

    @property
    def model_class(self) -> Any:
        if self.sees:
            return transformers.AutoModelForImageTextToText
        return transformers.AutoModelForCausalLM

    @property
    def calls(self) -> CallFormat:
        return self._tool_support[0]

    @cached_property
    def _tool_support(self) -> tuple[CallFormat, MessageWriter]:
        ends = [self.tokenizer.decode([end]) for end in self.stop_ids]
        return probe(self._apply_template, self._writer, self.tokenizer.added_tokens_decoder, ends)

    def example(self) -> tuple[Sample, dict[str, torch.Tensor]]:
        """A question, and what the model's own processor makes of it."""
        turn = Turn.of("user", [None] * self.sees + ["What is this?"])
        text = self.render([turn], open_answer=True)
        options = {"add_special_tokens": self._adds_special_tokens(text), "return_tensors": "pt"}
        pictures: tuple[Picture, ...] = ()
        if self.sees:
            Image.radial_gradient("L").save(file := io.BytesIO(), "PNG")
            pictures = (Picture("a test image", file.getvalue()),)
            options |= {"images": [self.shaped(pictures[0].load())], **self.image_options}
        return Sample((turn,), pictures), self.processor(text=text, **options)

    def tokens(
        self, sample: Sample, images: Sequence[list[int]] | None, *, answers: bool
    ) -> Tokens:
        """Tokenise a sample, given the ids that stand for each of its images, or with markers."""
        ids, learned, prompt_length = self._text_tokens(sample, answers)
        words = self._words(sample, ids[:prompt_length])
        pending: Iterator[list[int]] = repeat([self._marker_id]) if images is None else iter(images)
        spans = [next(pending) if token == self._marker_id else [token] for token in ids]
        tokens = Tokens(
            [token for span in spans for token in span],
            [flag for span, flag in zip(spans, learned, strict=True) for _ in span],
            [word for span, word in zip(spans, words, strict=False) for _ in span],
        )
        self.require_room(len(tokens.ids), answers=answers)
        return tokens

    def require_room(self, tokens: int, *, answers: bool) -> None:
        if tokens > self._room(answers):
            raise self._too_long(f"{tokens:,} tokens")

    def processed(
        self, sample: Sample, images: Sequence[Image.Image]
    ) -> tuple[list[int], list[int], dict[str, torch.Tensor]]:
        """A prompt's ids, each one's place in what the processor made of it, and that itself."""
        text = self.render(sample.turns, sample.tools, open_answer=True)
        inputs = self._process(text, images, special=self._adds_special_tokens(text))
        spelled = [self._controls.spell([token]) for token in inputs["input_ids"][0].tolist()]
        places = [place for place, tokens in enumerate(spelled) for _ in tokens]
        return [token for tokens in spelled for token in tokens], places, inputs

    def inspect(self, sample: Sample, *, answers: bool) -> None:
        """Refuse what `tokens` would. How many tokens an image takes depends on its size alone.

        A training row whose tools the model will not see gets a `RowWarning`.
        """
        most = len(self._text_tokens(sample, answers)[0])
        most += sum(max(len(each.ids) for each in self.largest_images) for _ in sample.images)
        if most > self._room(answers):
            self.tokens(sample, self._image_ids(sample), answers=answers)
        if answers and sample.tools and not self.calls.native:
            raise RowWarning(
                f"the chat template of {self.settings.model} cannot show tools' definitions, so "
                "they are left out. Calls and results are learned as text, and the expert will "
                "know only the tools that its rows call"
            )

    def prompt_ids(self, sample: Sample) -> list[int]:
        return self.tokens(sample, self._image_ids(sample), answers=False).ids

    def server_messages(self, sample: Sample) -> tuple[list[Message], list[Message], bool]:
        """Messages and tools for a server with the same template, and whether any text changed.

        That server would take a control token as one, so each gets a zero-width space.
        """
        counts: list[int] = []

        def escape(text: str) -> str:
            text, count = self._controls.break_up(text)
            counts.append(count)
            return text

        writer = self._tool_support[1] if sample.uses_tools else self._writer
        writer = replace(writer, escape=escape, arguments_as_text=True)
        return *writer.write(self._with_system(sample.turns), sample.tools), any(counts)

    @cached_property
    def needs_start_token(self) -> bool:
        """Whether the chat template leaves that to the tokeniser."""
        return self._adds_special_tokens(self.render([Turn.of("user", ["?"])], open_answer=True))

    def _image_ids(self, sample: Sample) -> list[list[int]]:
        return [self._ids_at(each.size or each.load().size) for each in sample.images]

    def pixels(self, image: Image.Image) -> Pixels:
        self._require_sight()
        inputs = self._process(self._marker, [image], special=False)
        ids = inputs.pop("input_ids")[0].tolist()
        if self.family.image_margin:  # `_encode` writes it, together with the text around it.
            margin = self.tokenizer.encode(self.family.image_margin, add_special_tokens=False)
            ids = ids[ids.index(self._marker_id) : -len(margin)]
        per_token = ("attention_mask", "token_type_ids", "mm_token_type_ids")
        return Pixels(ids, {key: value for key, value in inputs.items() if key not in per_token})

    def shaped(self, image: Image.Image) -> Image.Image:
        """As the model's processor is given it."""
        return padded(image, self.processor.image_processor) if self.settings.pad_images else image

    def _process(
        self, text: str, images: Sequence[Image.Image], *, special: bool
    ) -> dict[str, torch.Tensor]:
        kept = [
            without_unseen_ends(self.shaped(each), self.processor.image_processor)
            for each in images
        ]
        options = {"add_special_tokens": special, "return_tensors": "pt", **self.image_options}
        try:
            return dict(self.processor(text=text, images=kept, **options))
        except ValueError as error:
            raise DataError(f"image that the model's processor refuses: {error}") from None

    def blank_image(self, size: tuple[int, int] = (64, 64)) -> Pixels:
        return self.pixels(Image.new("RGB", size))

    @cached_property
    def largest_images(self) -> list[Pixels]:
        """Blank images, one of which is cut into the most tiles."""
        if self.family.runs_apart and not (self.settings.tiling or self.family.sizes_vary):
            return [self.blank_image()]
        side = 4096 if self.settings.tiling else 2048
        return [
            self.blank_image((side, height)) for height in (side, side * 3 // 4, side // 12 + 1)
        ]

    @cached_property
    def cue(self) -> list[int]:
        """The tokens that end every prompt and open its answer, such as `Assistant:`."""
        turns = [[Turn.of("user", [text])] for text in ("Why?", "go")]
        opened, other = (self._encode(self.render(each, open_answer=True)) for each in turns)
        added = len(opened) - _shared(
            opened, self._encode(self.render(turns[0], open_answer=False))
        )
        return opened[-max(1, min(added, _shared(opened[::-1], other[::-1]))) :]

    def render(self, turns: Sequence[Turn], tools: Sequence[str] = (), *, open_answer: bool) -> str:
        uses_tools = tools or any(turn.is_tool_use for turn in turns)
        writer = self._tool_support[1] if uses_tools else self._writer
        return self._apply_template(*writer.write(self._with_system(turns), tools), open_answer)

    def _with_system(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        if not self.settings.system or any(turn.role == "system" for turn in turns):
            return turns
        return [Turn.of("system", [self.settings.system]), *turns]

    def _apply_template(
        self, messages: list[Message], tools: list[Message], open_answer: bool
    ) -> str:
        try:
            return str(
                self.processor.apply_chat_template(
                    messages,
                    tools=tools or None,
                    tokenize=False,
                    add_generation_prompt=open_answer,
                    **self.family.template_options,
                )
            )
        except (jinja2.TemplateError, TypeError, RecursionError) as error:
            raise DataError(f"turns that the model's chat template refuses: {error}") from None

    def _token_tree(self, answers: tuple[str, ...]) -> dict[int, Any]:
        """These answers as training spells them, by their first token, then their second, …"""
        tree: dict[int, Any] = {}
        for answer in answers:
            branch = tree
            for token in self._exchange([Turn.of("user", ["?"])], Turn.of("assistant", [answer]))[
                1
            ]:
                branch = branch.setdefault(token, {})
        return tree

    def _adds_special_tokens(self, text: str) -> bool:
        """Follow `apply_chat_template`: a processor adds the start token if the text lacks it."""
        start = self.tokenizer.bos_token
        return self.sees and not (start and text.startswith(start))

    def decode(self, ids: Sequence[int]) -> str:
        """Without control tokens, but for those that mark a tool call."""
        if unwritten := self._unwritten:
            ids = [token for token in ids if token not in unwritten]
        options = {"skip_special_tokens": not unwritten, "clean_up_tokenization_spaces": False}
        return str(self.tokenizer.decode(ids, **options))

    @cached_property
    def _unwritten(self) -> set[int]:
        """The control tokens that `decode` drops. Empty where it drops them all."""
        added = self.tokenizer.added_tokens_decoder
        controls = {number for number, token in added.items() if token.special}
        kept = controls.intersection(self.calls.tokens.values())
        return controls - kept if kept else set()

    def _text_tokens(self, sample: Sample, answers: bool) -> tuple[list[int], list[bool], int]:
        if sample.images:
            self._require_sight()
        characters = sum(len(turn.text) + 1 for turn in sample.turns)
        if sample.uses_tools:
            characters += self._tool_characters(sample)
        if characters > self.limit * _CHARACTERS_PER_TOKEN:
            raise self._too_long(f"{characters:,} characters")
        if sample.raw:
            ids = self._raw_tokens(sample.question)
            return ids, [False] * len(ids), len(ids)
        ids = self._encode(self.render(sample.turns, sample.tools, open_answer=True))
        if self._marker and ids.count(self._marker_id) != len(sample.images):
            raise DataError("image left out: the model's chat template does not place it")
        learned = [False] * len(ids)
        if not answers or len(ids) > self.limit:
            return ids, learned, len(ids)
        end, uses_tools = 0, sample.uses_tools
        for index, turn in enumerate(sample.turns):
            if turn.role == "assistant" and index and (turn.learned or uses_tools):
                before, reply = self._exchange(sample.turns[:index], turn, sample.tools)
                start, size = len(before), _shared(ids[len(before) :], reply)
                if uses_tools and size < len(reply):
                    start, size = _moved_reply(ids, reply, end) or (start, size)
                end = start + size
                learned[start:end] = [turn.learned] * size
        last = sample.reply or Turn.of("assistant", sample.answers[:1])
        _, reply = self._exchange(sample.turns, last, sample.tools)
        return ids + reply, learned + [True] * len(reply), len(ids)

    def _tool_characters(self, sample: Sample) -> int:
        calls = [call for turn in sample.turns for call in turn.calls]
        texts = [text for call in calls for text in (call.name, call.arguments, call.id, " ")]
        texts += [turn.call_id for turn in sample.turns]
        return sum(map(len, [*texts, *(sample.tools if self.calls.native else ())]))

    def _raw_tokens(self, text: str) -> list[int]:
        check_text(text)
        escaped = self._controls.escape_images(text)
        if not (ids := self._controls.spell(self.tokenizer.encode(escaped))):
            raise DataError("no question: the prompt is empty")
        return ids

    def _words(self, sample: Sample, ids: list[int]) -> list[bool]:
        """Leave out the opening and ending that the prompt shares with an empty question.

        A row that has only images gets the ending, so that every row has a `text` view.
        """
        if sample.raw:
            return [True] * len(ids)
        asked = [index for index, turn in enumerate(sample.turns) if turn.role == "user"]
        first = asked[0]
        images = takewhile(lambda part: part is None, sample.turns[first].parts)
        empty = [*sample.turns[:first], Turn("user", (*images, ""))]
        frame, question = self._encode(self.render(empty, sample.tools, open_answer=True)), ids
        if sample.turns[-1].role == "tool":  # The calls and results after it are not the question.
            turns = sample.turns[: asked[-1] + 1]
            question = self._encode(self.render(turns, sample.tools, open_answer=True))
        start, end = _shared(ids, frame), len(question) - _shared(question[::-1], frame[::-1])
        words = [start <= index < end and t != self._marker_id for index, t in enumerate(ids)]
        return words if any(words) else [*words[:-1], True]

    def _exchange(
        self, turns: Sequence[Turn], answer: Turn, tools: Sequence[str] = ()
    ) -> tuple[list[int], list[int]]:
        """Return a prompt's ids, and the ids that the model should go on with.

        The answer is tokenised together with its prompt, since apart they may not join up. The
        prompt always keeps the ids that it has at inference.
        """
        prompt = self.render(turns, tools, open_answer=True)
        whole = self.render([*turns, answer], tools, open_answer=False).rstrip()
        if not whole.startswith(prompt):
            writer = self._tool_support[1] if answer.calls else self._writer
            whole = prompt + writer.reply_text(answer)
        before, together = self._encode(prompt), self._encode(whole)
        if together[: len(before)] == before:
            reply = together[len(before) :]
        else:
            reply = self._encode(whole[len(prompt) :], opening=False)
        for position, token in enumerate(reply):
            if token in self.stop_ids:
                return before, reply[: position + 1]
        return before, [*reply, self.stop_ids[0]]

    def _encode(self, text: str, *, opening: bool = True) -> list[int]:
        special = opening and self._adds_special_tokens(text)
        if margin := self.family.image_margin:
            text = text.replace(self._marker, margin + self._marker + margin)
        return self._controls.spell(self.tokenizer.encode(text, add_special_tokens=special))

    def _stop_ids(self) -> list[int]:
        try:
            ends = pretrained(transformers.GenerationConfig, self.settings).eos_token_id
        except SettingsError:  # The file is optional.
            ends = None
        ends = ends if isinstance(ends, list) else [ends]
        return [end for end in (self.tokenizer.eos_token_id, *ends) if end is not None]

    def _require_sight(self) -> None:
        if not self.sees:
            raise DataError(f"image for a text-only model: {self.settings.model} cannot see")

    def _room(self, answers: bool) -> int:
        return self.limit if answers else self.limit - 1

    def _too_long(self, size: str) -> DataError:
        return DataError(
            f"too long for the model: {size}, and the limit is {self.limit:,} tokens with the "
            "answer (backbone.max_tokens)"
        )


def _moved_reply(ids: list[int], reply: list[int], after: int) -> tuple[int, int] | None:
    """The start and size of the longest ending of `reply` that `ids` has from `after` on.

    Some templates write the tools before the last question, or open only the last reply with
    an empty thought. An earlier reply is then not where it stood when it was the last.
    """
    found = [
        (end, _shared(ids[max(after, end - len(reply)) : end][::-1], backwards))
        for backwards in (reply[::-1], reply[-2::-1])  # An earlier reply may lack the stop token.
        for end in range(after + 1, len(ids) + 1)
        if [ids[end - 1]] == backwards[:1]
    ]
    end, size = max(found, key=lambda pair: pair[1], default=(0, 0))
    return (end - size, size) if size > 1 else None


def _shared(first: list[int], second: list[int]) -> int:
    """The length of the common opening."""
    return sum(1 for _ in takewhile(bool, map(int.__eq__, first, second)))
