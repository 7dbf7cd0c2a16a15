"""What the agent's methods return. `--json` prints the same fields."""

from __future__ import annotations

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Via = Literal["head", "lora", "base", "fallback"]


class Result(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Done(Result):
    message: str


class Alternative(Result):
    label: str
    probability: float | None
    """None where the answer has no confidence."""


class FieldConfidence(Result):
    confidence: float | None
    """The chance that the field's value is right."""


class Answer(Result):
    answer: str | None
    """None when only the route was asked for."""
    expert: str | None
    """None when the plain backbone or the fallback answered."""
    scores: dict[str, float]
    familiarity: float
    """Higher is more familiar. Like the scores, it compares only within one release."""
    release: int
    via: Via = "lora"
    confidence: float | None = None
    """The chance that the answer is right. None where there were too few rows to calibrate it."""
    alternatives: list[Alternative] = []
    """A head's likeliest labels, the best first."""
    fields: dict[str, FieldConfidence] = {}
    """For a JSON answer in its expert's schema: each value, by a path such as `items[0].price`."""
    finish_reason: str | None = None
    """`stop`, or `length` for an answer that was cut."""
    warnings: list[str] = []
    """What was asked for, and not done as asked."""


class Predictions(Result):
    out: str
    rows: int
    experts: dict[str, int]
    """How many rows each expert took. The plain backbone is `base`."""
    release: int
    warnings: list[str] = []
    accuracy: float | None = None
    """In percent, over the rows that came with answers."""


class DomainStatus(Result):
    name: str
    rows: int
    expert_sha256: str
    via: Via = "lora"
    merged: list[str] = []
    """The domains that were merged into it."""
    model_labelled: int = 0
    """How many of its `rows` have an answer that a model gave, and not a person."""


class Status(Result):
    agent: str
    release: int
    champion: int | None
    challenger: int | None
    method: str
    backbone: str
    domains: list[DomainStatus]
    router_sha256: str
    settings: dict[str, Any] = {}
    """The agent's defaults, by dotted key, where they differ from the built-in ones."""
    problems: list[str] = []
    """The release's missing or damaged files, and what to do. Only `status` looks for them."""


class Spread(Result):
    mean: float
    deviation: float


class Orders(Result):
    """Over several learning orders, in percent."""

    count: int
    routing: dict[str, Spread]
    accuracy: dict[str, Spread]
    """Like the routing, at the last stage."""
    metrics: dict[str, Spread]
    rows_routed_differently: int
    """Test rows whose final expert is not the same in every order."""
    unanswered: int
    """At the worst stage, the rows that count as wrong because their file is out of reach."""


class ConfidenceLimit(Result):
    min_confidence: float
    answered: float
    """The percent of the test rows that an expert would answer."""
    accuracy: float
    """On those."""


class Evaluation(Result):
    """Figures are in percent, and None where not measured or not defined."""

    release: int
    domains: list[str]
    stages: list[int]
    """The release of each row of the matrix."""
    matrix: list[list[float | None]]
    routing: dict[str, float | None]
    """The test rows for which the domain's own expert has the top score."""
    turned_away: dict[str, float]
    """The test rows that are too unfamiliar for any expert."""
    model_labelled: dict[str, int] = {}
    """How many stored test rows have an answer that a model gave, where any do."""
    metrics: dict[str, float | None]
    unanswered: dict[str, int]
    """Test rows that count as wrong because they went to an expert that could not be asked."""
    traffic: dict[str, dict[str, int]]
    """For each domain, the experts that its test rows go to."""
    cut: dict[str, int] = {}
    """Test rows whose answer was cut at its token limit."""
    strict: dict[str, float] = {}
    """The accuracy by exact match, for the domains with a loose scorer."""
    fields: dict[str, dict[str, float]] = {}
    """For the domains that are scored by `fields`: each field's accuracy."""
    wholly_right: dict[str, float] = {}
    """Their rows that have every field right."""
    in_scope_accuracy: dict[str, float | None] = {}
    """Like `out_of_scope_recall`, for the domains that have out-of-scope test rows."""
    out_of_scope_recall: dict[str, float] = {}
    """Those of them that are turned away."""
    limits: dict[str, list[ConfidenceLimit]] = {}
    """What each `router.min_confidence` would do. Only `evaluate` gives it."""
    orders: Orders | None = None
    warnings: list[str] = []
    """About the test files."""
    rows: str | None = None
    """The file that has each test row, if one was asked for."""


class Interval(Result):
    """A figure in percent, with its 95% interval."""

    value: float
    low: float
    high: float


class MethodResult(Result):
    method: str
    title: str
    accuracy: dict[str, Interval]
    """At the last stage."""
    strict: dict[str, float]
    metrics: dict[str, Interval]
    """A method that has no stages has only MFN."""
    matrix: list[list[float | None]]
    routing: float | None
    """The test rows that their own expert answers."""
    training_seconds: float
    stored_bytes: int
    """What it keeps beside the backbone in order to answer and to go on learning."""
    learning_rate: float | None = None
    """The one of the grid that did best on validation rows. None if it trains nothing."""


class Comparison(Result):
    domains: list[str]
    methods: list[MethodResult]


class Report(Result):
    out: str
    release: int
    warnings: list[str]


class Corrections(Result):
    given: int
    fixed: int
    """Those that now reach their domain, and get the answer that was given."""
    broken: int | None
    """Stored test rows of any domain that were right, and no longer are. None if none is scored."""

    def __add__(self, other: Corrections) -> Corrections:
        measured = [each.broken for each in (self, other) if each.broken is not None]
        return Corrections(
            given=self.given + other.given,
            fixed=self.fixed + other.fixed,
            broken=sum(measured) if measured else None,
        )

    @property
    def summary(self) -> str:
        broken = "not measured" if self.broken is None else self.broken
        return f"Corrections: {self.given} given, {self.fixed} fixed. Test rows broken: {broken}"


class EarlierCorrections(Result):
    """What became of a domain's corrections when `replace` learned it afresh."""

    kept: int
    lost: int


class Released(Status):
    """A new release, and what its review decided."""

    promoted: bool
    failed_review: bool = False
    """Whether the review held it back. Commands then exit with 3."""
    reason: str
    evaluation: Evaluation
    learned: list[str] = []
    """The domains that this call trained. It skips those that it already knew."""
    why: dict[str, str] = {}
    """By domain, why `expert.kind=auto` gave it a head or a LoRA."""
    lasting: dict[str, Any] = {}
    """This call's overrides that the agent keeps for later calls."""
    warnings: list[str] = []
    read_as: dict[str, dict[str, str]] = {}
    """By domain, as `check` gives it."""
    ignored: dict[str, list[str]] = {}
    corrections: Corrections | None = None
    """For `extend` with a handful of rows, summed over this call's domains."""
    earlier_corrections: dict[str, EarlierCorrections] = {}
    """For `replace`, by domain."""


class UpgradedDomain(Result):
    name: str
    outcome: Literal["learned", "carried", "left_out"]
    """`carried` is its head and its routing, with no data."""
    old_accuracy: float | None
    new_accuracy: float | None
    old_via: Via
    new_via: Via | None
    same_test: bool
    """Whether both figures are from the same test rows and scorer."""
    notes: list[str]
    """Why it was carried or left out, and how its data or settings differ from what they were."""


class Upgraded(Released):
    """The new agent's newest release, beside the release that it was upgraded from."""

    old: Status
    upgraded: list[UpgradedDomain]
    """Every domain of the old release, in learning order."""
    left_out: list[str]
    """The domains that the new agent lacks."""


class MergedPart(Result):
    name: str
    before: float | None
    """The accuracy on its own test rows, like `after`."""
    after: float | None


class Merging(Result):
    into: str
    distilled: bool
    parts: list[MergedPart]
    bytes_before: int
    """Of the experts that a replica loads, like `bytes_after`."""
    bytes_after: int


class Merged(Released):
    merged: Merging


class SuggestedPair(Result):
    domains: list[str]
    distance: float
    """The mean cosine distance from a centre of one to the nearest of the other."""
    obstacle: str | None
    """Why they cannot be merged as they are."""


class MergeSuggestions(Result):
    release: int
    pairs: list[SuggestedPair]
    """The closest first."""


class Purge(Result):
    ended: list[int]
    """The releases that held the domain. They can no longer be read or promoted."""
    not_reached: list[str]


class Forgotten(Released):
    purge: Purge | None = None
    forgotten_rows: int | None = None
    """How many rows were taken out, if it was not the whole domain."""


class Collected(Result):
    ended: list[int]
    artifacts_deleted: int
    not_reached: list[str]


class ReleaseSummary(Result):
    release: int
    created: datetime
    change: str | None
    review: str | None
    aliases: list[str]
    ended: str | None
    """Why it can no longer be read, if so."""


class Releases(Result):
    releases: list[ReleaseSummary]


class Doubtful(Result):
    id: str
    index: int
    """Which of a completion's prompts it is."""
    question: str
    answer: str
    expert: str | None
    confidence: float | None
    release: int
    reason: str


class Drift(Result):
    """Of the distinct requests that named a domain or are nearest to it. Shares are in percent."""

    requests: int
    far: float | None
    """Of those that it takes or nearly takes, the share beyond its stored quantile, if any."""
    expected: float
    """The share of its own unseen rows that lay beyond that quantile."""
    turned_away: float | None
    drifted: bool


class Group(Result):
    """Requests that are alike, and that no domain knows."""

    name: str
    topic: str
    """The words that set its requests apart."""
    domain: str | None
    """The domain that its requests named, for which it may be a new intent."""
    size: int
    """Its distinct requests."""
    requests: int
    """With their repeats."""
    labelled: int
    nearest: str | None
    examples: list[str]
    file: str | None = None
    sheet: str | None = None
    """The same rows as `file`, for a spreadsheet."""
    labelled_file: str | None = None
    """Only its rows that have an answer, where it may be a new domain."""


class NextStep(Result):
    purpose: str
    command: str


class ReleaseUse(Result):
    release: int
    requests: int
    turned_away: int
    confidence: float | None
    """The mean."""
    feedback: dict[str, int]
    """How many replies were `good`, `bad` or `corrected`."""


class Inbox(Result):
    """What in a server's log needs a person, given what `release` knows."""

    release: int
    requests: int
    corrections: dict[str, int]
    """By domain, those that are yet to be learned."""
    learned: int
    """The corrections and labels that `release` has learned."""
    doubtful: list[Doubtful]
    """The first of `doubtful_count`: those that users complained of, and then the least sure."""
    doubtful_count: int
    drift: dict[str, Drift]
    turned_away: int
    """The distinct requests that still have no domain."""
    groups: list[Group]
    ungrouped: int
    """The distinct requests that no domain knows, and that are in no group."""
    labelled: int
    """Requests that were given an answer, and have neither a domain nor a group."""
    confirmed: int
    """The distinct requests whose reply was marked right."""
    releases: list[ReleaseUse]
    by_teacher: int = 0
    """How many of the `requests` a teacher answered. Those answers are model-labelled."""
    files: dict[str, str] = {}
    """By domain, the file of its corrections."""
    labelled_file: str | None = None
    next_steps: list[NextStep] = []
    warnings: list[str] = []


class VllmCommands(Result):
    command: str | None
    """Serves the exported experts with vLLM alone, each under its domain's name.

    It is None with `backbone.pad_images`, since vLLM cannot pad images.
    """
    upstream_command: str
    """Starts vLLM for `cfr serve --upstream`, which loads the experts itself."""
    experts: list[str]
    heads: list[str]
    """The domains that a head answers, which only `cfr serve` can run."""
    notes: list[str]


class Exported(Status):
    folder: str
    vllm: VllmCommands | None = None


class SampleSummary(Result):
    question: str
    answer: str
    images: int
    system: str | None = None


class Check(Result):
    rows: int
    """Good training rows."""
    test_rows: int
    problems: list[str]
    warnings: list[str]
    samples: list[SampleSummary] | None = None
    read_as: dict[str, str] = {}
    """For each role, such as `image`, the key that gave it. Commas join several."""
    ignored: list[str] = []
    """The keys that were left out. One within a turn is spelled `messages.name`."""
    domains: dict[str, Check] | None = Field(default=None, exclude_if=lambda value: value is None)
    """Only for several DATA: each domain's own result. The fields above then cover them all."""


class DemoDomain(Result):
    name: str
    question: str
    reference: str
    answer_before: str
    answer_after: str
    accuracy_before: float
    accuracy_learned: float
    accuracy_now: float | None
    via: Via = "lora"


class Demo(Released):
    demo: list[DemoDomain]
    try_next: list[str]
    unrelated: Answer | None = None
    """What it says of a photo that belongs to no domain."""
