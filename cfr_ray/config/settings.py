"""Every setting, typed and described. `requested` says where the values come from."""

import io
import os
import re
from string import Formatter
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from cfr_ray.config.plugins import METHODS, ROUTERS, MethodSpec, Table

STORED = {"stored": True}
"""The validation context for stored settings, whose router or method may not be installed."""
ENGLISH_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
ColumnRole = Literal[
    "question",
    "answer",
    "image",
    "context",
    "options",
    "system",
    "turns",
    "history",
    "split",
    "weight",
    "id",
]
DType = Literal["auto", "float32", "bfloat16", "float16"]
ScorerName = Literal[
    "exact",
    "any",
    "choice",
    "numeric",
    "f1",
    "fields",
    "judge",
    "dcl-rs",
    "dcl-med",
    "dcl-ad",
    "dcl-sci",
    "dcl-fin",
]


def _split_at_commas(value: object) -> object:
    return [*filter(None, map(str.strip, value.split(",")))] if isinstance(value, str) else value


TextList = Annotated[tuple[str, ...], BeforeValidator(_split_at_commas)]
"""A list, which `--set` gives with commas between its items."""


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
    )


def _installed(name: str, table: Table, info: ValidationInfo) -> str:
    if info.context != STORED and name not in table:
        raise ValueError(f"should be one of {', '.join(table.names())}")
    return name


def speaker_name(speaker: object) -> str:
    """As `data.roles` spells it."""
    return re.sub(r"[\W_]", "", str(speaker)).casefold()


class BackboneSettings(Section):
    model: str = Field(default="HuggingFaceTB/SmolVLM-256M-Instruct", min_length=1)
    """A model on the Hugging Face hub, or a folder."""
    revision: str | None = None
    """A branch, tag or commit. The first release pins the commit."""
    image_size: PositiveInt | None = None
    """The side of an image in pixels. Null is the model's own size."""
    tiling: bool = False
    """Cut large images into tiles, where the model can. It costs many times the tokens."""
    max_tokens: PositiveInt = 2048
    """The longest row, images and answer included. The model's own limit also holds."""
    dtype: DType = "auto"
    """Precision for routing and answering. Auto is 16 bits on a GPU and float32 on a CPU."""
    quantize: Literal["4bit", "8bit"] | None = None
    """Keep the language model's layers in fewer bits, for learning (QLoRA) and answering."""
    pad_images: bool = False
    """Pad each image to a square of the processor's mean colour, so that none of it is cropped."""
    system: str | None = Field(default=None, min_length=1, max_length=10_000)
    """The system prompt of rows that have none. Null leaves that to the chat template."""


class ExpertSettings(Section):
    kind: Literal["auto", "lora", "head"] = "auto"
    """`head` solves a classifier, `lora` trains, and `auto` trains only if a LoRA may win."""
    closed: bool = True
    """A LoRA keeps to its domain's closed set of answers, or to their JSON schema."""
    rank: PositiveInt = 32
    """Rank of the LoRA update on every linear layer of the language model."""
    alpha: PositiveInt = 64
    """The update is scaled by alpha / rank."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """LoRA dropout."""
    projector: bool | Literal["lora"] = True
    """With images: true trains a copy of the projector, `lora` a LoRA on it, and false neither."""
    scope: Literal["all", "answer"] = "all"
    """With `answer`, it has no projector and leaves the prompt alone, so routing is nearly free."""


class LearSettings(Section):
    isolate: bool = False
    """Keep each domain's trained blocks with its expert: more storage, and no drift."""
    blocks: PositiveInt = 3
    """How many of each branch's last blocks train."""
    width: PositiveInt = 500
    """Output size of the expert's feature transform."""
    pooling: Literal["class", "class+mean"] = "class+mean"
    """The class token alone, or joined with the mean of the patches."""
    taps: int = Field(default=3, ge=0)
    """From how many frozen blocks the classifier also reads the mean patch. The poster's is 0."""
    probe_start: bool = True
    """Fit the classifier as a linear probe before training."""
    probe_decay: PositiveFloat = 0.04
    """The probe's L2 penalty."""
    backbone_learning_rate: PositiveFloat = 5e-5
    """The branches' peak rate. The expert's is train.learning_rate."""
    mi_weight: float = Field(default=1.0, ge=0)
    """Weight of MIBPA: old experts predict alike under the new and the frozen global branch."""
    kl_weight: float = Field(default=0.01, ge=0)
    """Weight of KLDBFA: the local features keep their distribution."""
    hsic_weight: float = Field(default=1.0, ge=0)
    """Weight of HSICBCO: the two branches stay independent."""


class TrainSettings(Section):
    epochs: PositiveInt = 3
    """Passes over the training rows."""
    min_steps: int = Field(default=100, ge=0)
    """A small domain takes more passes, up to this many steps. Setting train.epochs makes it 0."""
    validation: float = Field(default=0.1, ge=0, le=0.5)
    """Share of the rows, up to 1,000, that choose the best checkpoint and when to stop."""
    refit_rows: int = Field(default=2000, ge=0)
    """In a text domain of up to this many rows, a new LoRA also learns its validation rows."""
    start: Literal["fresh", "nearest"] = "fresh"
    """Start a new LoRA afresh, or from that of the nearest domain."""
    corrections: int = Field(default=100, ge=0, le=1000)
    """With `--extend`, up to this many rows are corrections, and more are new data."""
    max_steps: PositiveInt | None = None
    """Stop after this many optimiser steps."""
    batch_size: PositiveInt = 4
    """Rows per optimiser step, over all workers."""
    micro_batch_size: PositiveInt | None = None
    """Most rows in one worker's forward pass. Null is what fits, halved if memory runs out."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """The optimiser."""
    learning_rate: PositiveFloat = 5e-4
    """The expert's peak rate."""
    projector_learning_rate: PositiveFloat = 1e-3
    """The peak rate of the expert's own projector, or of its LoRA on the projector."""
    schedule: Literal["cosine", "constant"] = "cosine"
    """How the rate falls after the warm-up."""
    warmup: float = Field(default=0.03, ge=0, le=1)
    """Share of the steps over which the rate rises."""
    weight_decay: float = Field(default=0.0, ge=0)
    """Weight decay."""
    clip: float = Field(default=1.0, ge=0)
    """Largest gradient norm. 0 turns clipping off."""
    seed: int = Field(default=0, ge=0, lt=2**31)
    """Seeds the expert's start, the row order and dropout."""
    workers: PositiveInt = 1
    """Ray Train workers, with a GPU each where there are GPUs."""
    deepspeed: bool | None = None
    """Train with DeepSpeed. Null means wherever it is installed."""
    zero_stage: int = Field(default=2, ge=0, le=3)
    """DeepSpeed's ZeRO stage."""
    dtype: DType = "auto"
    """Precision for training. Auto is bfloat16 if the hardware has it, else float16 on a GPU."""
    gradient_checkpointing: bool | None = None
    """Recompute activations in the backward pass, to save memory. Null is where they do not fit."""
    compile: bool | None = None
    """Compile the language model's layers where that can work. Null is for long runs on a GPU."""
    checkpoint_minutes: float = Field(default=5, ge=0)
    """Time between the checkpoints that an interrupted run resumes from."""


class EncodeSettings(Section):
    workers: PositiveInt | None = None
    """Encoder actors. Null is one per GPU, or one per eight CPUs of a node."""
    batch_size: PositiveInt = 8
    """Rows or images per forward pass."""


class RouterSettings(Section):
    kind: str = "gaussian"
    """`gaussian`, the CF-Router paper's `ridge`, or a router from another package."""
    text_embedder: str | None = ENGLISH_EMBEDDER
    """A small model on the hub, or a folder, that gives the `text` view. Null is the backbone."""
    text_embedder_revision: str | None = None
    """A branch, tag or commit. The first release pins the commit."""
    image_embedder: str | None = "facebook/dinov2-small"
    """A vision transformer that gives the `image` view. Null is the backbone."""
    image_embedder_revision: str | None = None
    """The image embedder's branch, tag or commit."""
    image_embedder_size: PositiveInt = 224
    """The side of an image for the image embedder, in pixels."""
    ridge: PositiveFloat = 0.1
    """Ridge: the λ of W = (G + λI)⁻¹P."""
    view: Literal["prompt", "text", "image"] = "prompt"
    """Ridge: the view that it reads. The paper's is `prompt`."""
    shrinkage: PositiveFloat = 0.5
    """Gaussian: the share of the mean variance that is added in every direction."""
    own_share: float = Field(default=0.3, ge=0)
    """Gaussian: the weight of a domain's own covariance beside the pooled one."""
    small_domain_bonus: float = Field(default=3.0, ge=0)
    """Gaussian: lowers a domain's cost by this over its rows, or twice that with embedders."""
    reject_rate: float = Field(default=0.02, ge=0, le=0.5)
    """The share of a domain's own rows that may be turned away as unfamiliar. 0 turns none away."""
    min_confidence: float = Field(default=0.0, ge=0, le=1)
    """An expert's answer is refused if its confidence is lower than this, or unknown."""
    by_name: bool = False
    """Answer only requests that name the domain, and never under `auto`."""
    unfamiliar: Literal["refuse", "base"] = "refuse"
    """What is turned away gets `router.fallback`, or the plain backbone's answer."""
    fallback: str = Field(default="I can't help with that.", min_length=1, max_length=10_000)
    """The text of a refusal."""
    blend: float = Field(default=0.0, ge=0, le=1)
    """Mix the top two experts when their scores are closer than this. 0 never mixes."""

    @property
    def embedders(self) -> dict[str, Any]:
        """The settings that decide what the views mean."""
        return {key: value for key, value in self if "_embedder" in key}

    @property
    def refusal(self) -> str | None:
        """The reply to what is turned away. None if the plain backbone answers it."""
        return self.fallback if self.unfamiliar == "refuse" else None

    @property
    def embedded_views(self) -> list[str]:
        return [view for view in ("text", "image") if self.embedders[f"{view}_embedder"]]

    def needs_backbone(self, *, images: bool) -> bool:
        """For the `text` and `image` views of rows with images, or without."""
        return not self.text_embedder or (images and not self.image_embedder)

    @field_validator("kind")
    @classmethod
    def _known(cls, kind: str, info: ValidationInfo) -> str:
        return _installed(kind, ROUTERS, info)

    @field_validator("fallback", mode="before")
    @classmethod
    def _is_text(cls, text: object) -> object:
        if text is None:
            raise ValueError("should be a text (router.unfamiliar=base lets the backbone answer)")
        return text


class GenerateSettings(Section):
    max_tokens: PositiveInt | None = None
    """The longest answer. Null is twice an expert's longest training answer, and at least 128."""
    batch_size: PositiveInt = 16
    """Most answers that one process generates at once, if its key-value cache has room for them."""
    max_experts: int = Field(default=16, ge=2)
    """Most experts that one process keeps in memory."""
    cache_tokens: PositiveInt | None = None
    """The key-value cache's size in tokens. Null is up to half of the free memory."""
    prefill_tokens: PositiveInt | None = None
    """Prompt tokens read per step beside one running answer. Null is 48, or 512 on a GPU."""


class DataSettings(Section):
    columns: dict[ColumnRole, str] = {}
    """The key for a role, as in `data.columns.answer=diagnosis`. Commas join several."""
    ignore: TextList = ()
    """Keys to leave out with no warning, as in `data.ignore=mask,notes`."""
    template: str | None = None
    """Builds the question from any keys, as in `{context}\\n\\n{question}`."""
    roles: dict[str, Literal["user", "assistant", "system"]] = {}
    """What a conversation's speakers are, as in `data.roles.customer=user`."""
    lists: Literal["auto", "accepted", "labels", "json"] = "auto"
    """A list of answers is several accepted ones, labels that all apply, or one JSON answer."""
    none: str | None = Field(default=None, min_length=1)
    """The answer that means "out of scope". Such rows teach and test what to refuse."""
    option_number: Literal["auto", "from-0", "from-1", "text"] = "auto"
    """How a numeric answer names an option: counted from 0, counted from 1, or by its text."""
    question: str | None = None
    """The question for rows that have none, such as images in class folders."""
    images: str | None = None
    """The folder that image paths start from. Null is the data file's folder."""
    encoding: str = "utf-8"
    """The text encoding of CSV, TSV and JSON files."""
    holdout: float = Field(default=0.0, ge=0, lt=1)
    """Share of the training rows to test on, in place of a test file."""
    description: str | None = Field(default=None, max_length=1000)
    """What the domain is about, for the prompted router of `cfr compare`."""
    scorer: ScorerName = "exact"
    """When a test answer counts as right. For JSON objects, the default is `fields`."""
    tolerance: float = Field(default=0.05, ge=0)
    """The relative error that the numeric scorer allows."""

    @field_validator("roles")
    @classmethod
    def _plain_speakers(cls, roles: dict[str, str]) -> dict[str, str]:
        return {speaker_name(speaker): role for speaker, role in roles.items()}

    @field_validator("template")
    @classmethod
    def _only_keys(cls, template: str | None) -> str | None:
        fields = [each[1:] for each in Formatter().parse(template or "") if each[1] is not None]
        odd = any(not key or any(more) or re.search(r"[.\[\]()]", key) for key, *more in fields)
        if template is not None and (odd or not fields):
            raise ValueError("should name keys in braces, such as {question}, and nothing else")
        return template and template.replace("\\n", "\n")  # As a shell passes it on.

    @field_validator("encoding")
    @classmethod
    def _known(cls, encoding: str) -> str:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding)
        except LookupError:
            raise ValueError("no such text encoding") from None
        return encoding


class ReviewSettings(Section):
    mode: Literal["auto", "manual"] = "auto"
    """Auto makes a release champion if it passes the review. Manual waits for `cfr promote`."""
    margin: float = Field(default=5.0, ge=0)
    """The points of accuracy that a domain may lose against the champion."""


class ServeSettings(Section):
    min_replicas: PositiveInt = 1
    """Replicas when there is no load."""
    max_replicas: PositiveInt | None = None
    """Replicas at most. Null is one per GPU, or one per eight CPUs of a node."""
    max_requests: PositiveInt = 256
    """Requests in progress or waiting. One more gets a 429."""
    upscale_seconds: float = Field(default=10, ge=0)
    """How long the batches must be full before a replica is added."""
    downscale_seconds: float = Field(default=300, ge=0)
    """How long a replica must be spare before it is removed."""
    poll_seconds: PositiveFloat = 2
    """How often replicas check for a new champion."""
    allow_no_key: bool = False
    """Answer beyond loopback without CFR_API_KEY."""
    hosts: TextList = ()
    """Further names by which callers reach a server that has no key, such as a proxy's."""
    origins: TextList = ()
    """The web pages that may call from a browser, such as `https://shop.example`."""
    body_seconds: PositiveFloat = 10
    """How long an upload may pause. A whole body may take twelve times as long."""
    upstream: str | None = None
    """A vLLM server's URL, which then generates in place of the backbone."""
    upstream_dir: str | None = None
    """A folder for adapters, at the same path for vLLM. Null is one in the cache."""
    log: str | None = Field(default=None, min_length=1)
    """A folder or URI that keeps each request, its answer and any feedback. Null keeps none."""
    log_days: PositiveFloat = 30
    """How long the log keeps a request."""
    log_gb: PositiveFloat = 10
    """The log's size with its images, beyond which the oldest requests are deleted."""
    canary: float = Field(default=0.0, ge=0, le=1)
    """The share of users or conversations that a waiting challenger answers."""
    learn: bool = False
    """Take files and fine-tuning jobs, and learn from the pages."""
    keep_files: bool = False
    """Keep an uploaded file after its job has ended."""


class TeacherSettings(Section):
    """The teacher's address is not among them, so that no stored agent can send anything."""

    model: str | None = Field(default=None, min_length=1)
    """The model that the endpoint of `--teacher` runs."""
    agreement: float = Field(default=0.95, gt=0, lt=1)
    """The promise: the share of our own answers on which the teacher would agree."""
    audit: float = Field(default=0.05, ge=0, le=1)
    """The share of the sure requests that go to the teacher too."""
    seconds: PositiveFloat = 120
    """How long the teacher may take for a reply, retries included, or pause within a stream."""
    retries: int = Field(default=2, ge=0, le=10)
    """How often a request is tried again after a failed connection, a 429 or a 5xx."""
    daily_requests: int | None = Field(default=None, ge=0)
    """The most requests that the agent sends to the teacher in a UTC day. Null is no limit."""
    barred: TextList = ()
    """Domains whose requests and rows never go to the teacher, as in `teacher.barred=hr,legal`."""
    max_tasks: PositiveInt = 32
    """The most tasks that a server learns from the teacher. Any other is only handed over."""
    concurrency: int = Field(default=8, ge=1, le=256)
    """The requests that `cfr label` and the scorer `judge` send at once."""


class ClusterSettings(Section):
    gpus_per_worker: float | None = Field(default=None, ge=0, le=1)
    """GPU share of each encoder, trainer and replica. Null is 1 if the cluster has GPUs."""


class CacheSettings(Section):
    dir: str | None = None
    """A folder or URI that every node can reach. Null is `cache` in the home."""
    max_gb: float | None = Field(default=None, ge=0)
    """Room for encoded images. Others are encoded at each use. Null is 70% of the free disk."""


_NO_EFFECT_ON_THE_RESULT = {
    "workers",
    "deepspeed",
    "zero_stage",
    "micro_batch_size",
    "gradient_checkpointing",
    "compile",
    "checkpoint_minutes",
    "corrections",
}


class DomainSettings(Section):
    """The settings with which some rows are read and learned. They are stored with the domain."""

    expert: ExpertSettings
    lear: LearSettings
    train: TrainSettings
    data: DataSettings

    @property
    def recipe(self) -> dict[str, Any]:
        """The values that decide which expert comes of the rows."""
        return self.model_dump(exclude={"data": True, "train": _NO_EFFECT_ON_THE_RESULT})


class Settings(Section):
    """All that decides how an agent learns and answers."""

    method: str = "cf-router"
    """`cf-router`, `lear`, or a continual-learning method from another package."""
    backbone: BackboneSettings = BackboneSettings()
    expert: ExpertSettings = ExpertSettings()
    lear: LearSettings = LearSettings()
    train: TrainSettings = TrainSettings()
    encode: EncodeSettings = EncodeSettings()
    router: RouterSettings = RouterSettings()
    generate: GenerateSettings = GenerateSettings()
    data: DataSettings = DataSettings()
    review: ReviewSettings = ReviewSettings()
    serve: ServeSettings = ServeSettings()
    teacher: TeacherSettings = TeacherSettings()
    cluster: ClusterSettings = ClusterSettings()
    cache: CacheSettings = CacheSettings()
    domains: dict[str, Any] = {}
    """For one domain, as in `domains.shop.expert.kind=head`."""

    @field_validator("method")
    @classmethod
    def _known(cls, method: str, info: ValidationInfo) -> str:
        return _installed(method, METHODS, info)

    @model_validator(mode="after")
    def _classifier_always_picks_one(self, info: ValidationInfo) -> "Settings":
        router = self.router
        if info.context == STORED or not self.spec.classifies:
            return self
        if router.reject_rate or router.blend:
            raise ValueError(f"{self.spec.title} needs router.reject_rate and router.blend at 0")
        return self

    @model_validator(mode="after")
    def _can_be_quantised(self, info: ValidationInfo) -> "Settings":
        if info.context != STORED and self.backbone.quantize:
            if self.spec.classifies:
                raise ValueError(f"backbone.quantize: {self.spec.title} has no language model")
            if self.shards_quantised_weights:
                raise ValueError(
                    "backbone.quantize: ZeRO-3 cannot shard quantised weights. "
                    "Set train.zero_stage=2"
                )
        return self

    @model_validator(mode="after")
    def _has_prompts(self, info: ValidationInfo) -> "Settings":
        asked = self.backbone.pad_images or self.backbone.system
        if info.context != STORED and asked and self.spec.classifies:
            raise ValueError(f"{self.spec.title} takes no backbone.pad_images or backbone.system")
        return self

    @property
    def shards_quantised_weights(self) -> bool:
        train = self.train
        return (
            bool(self.backbone.quantize) and train.zero_stage == 3 and train.deepspeed is not False
        )

    @property
    def spec(self) -> MethodSpec:
        spec: MethodSpec = METHODS.load(self.method)
        return spec

    @property
    def models(self) -> tuple[object, ...]:
        """What all releases of one agent share.

        A folder's digest is left out, since a later release may be the first to record it.
        """
        backbone, embedders = self.backbone, self.router.embedders
        if os.path.isabs(backbone.model):
            backbone = backbone.model_copy(update={"revision": None})
        for key in ("text_embedder", "image_embedder"):
            if os.path.isabs(embedders[key] or ""):
                embedders[f"{key}_revision"] = None
        return self.method, backbone, embedders

    @property
    def of_domain(self) -> DomainSettings:
        return DomainSettings(expert=self.expert, lear=self.lear, train=self.train, data=self.data)

    def router_for(self, domain: str) -> RouterSettings:
        """The router's settings, with the domain's own in their place."""
        start = f"{domain}.router."
        own = {k.removeprefix(start): v for k, v in self.domains.items() if k.startswith(start)}
        return self.router.model_copy(update=own)

    @property
    def own_routers(self) -> dict[str, RouterSettings]:
        """For the domains that have router settings of their own."""
        names = {key.partition(".")[0] for key in self.domains if key.split(".")[1] == "router"}
        return {name: self.router_for(name) for name in sorted(names)}

    @property
    def reading(self) -> DataSettings:
        """The data settings as the readers apply them. An image to classify needs no question."""
        if self.spec.classifies and self.data.question is None:
            return self.data.model_copy(update={"question": ""})
        return self.data
