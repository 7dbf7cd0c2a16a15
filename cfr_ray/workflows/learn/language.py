"""Seeing when the English text embedder cannot read a domain's rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from cfr_ray.config.command_line import cfr_command
from cfr_ray.config.settings import ENGLISH_EMBEDDER, MULTILINGUAL_EMBEDDER
from cfr_ray.models.hub import ModelSource
from cfr_ray.workflows.learn.checks import CheckedDomain
from cfr_ray.workflows.learn.choice import spread
from cfr_ray.workflows.learn.job import Job

_SAMPLED_ROWS, _LONGEST_TEXT = 300, 1000
_FEWEST_LETTERS, _FOREIGN_ROWS, _ROWS_A_LANGUAGE = 12, 0.3, 0.05


def with_readable_language(
    job: Job, domains: Sequence[CheckedDomain]
) -> tuple[Job, Sequence[CheckedDomain]]:
    """A new agent takes the multilingual embedder if it must. For any other, this only warns."""
    router = job.call.common.router
    if router.text_embedder != ENGLISH_EMBEDDER:
        return job, domains
    foreign = [domain.name for domain in domains if is_foreign(_questions(domain))]
    if not foreign:
        return job, domains
    found = f"{', '.join(foreign)}: many rows are not in English"
    if not job.call.chooses_embedder or ModelSource.of_embedder(router, "text_embedder").copy:
        setting = f"router.text_embedder={MULTILINGUAL_EMBEDDER}"
        command = cfr_command("upgrade", "--to", "NEW_AGENT", "--set", setting)
        job.warn(
            [
                f"{found}, and this agent's text embedder reads only English. To learn every "
                f"domain again with a multilingual one, run: {command}"
            ]
        )
        return job, domains
    job.warn([f"{found}, so this agent takes the multilingual {MULTILINGUAL_EMBEDDER}."])
    call = job.call.with_text_embedder(MULTILINGUAL_EMBEDDER)
    changed = {"router": call.common.router}
    domains = [replace(each, settings=each.settings.model_copy(update=changed)) for each in domains]
    return replace(job, call=call), domains


def is_foreign(texts: Sequence[str]) -> bool:
    """Whether many of these texts are in another language than English.

    A short English text with typos or product names is often taken for some other language. But
    such guesses scatter over many languages, and the texts together read as English again.
    """
    import py3langid

    languages = {text: py3langid.classify(text)[0] for text in texts if _is_telling(text)}
    counts = Counter(language for language in languages.values() if language != "en")
    # Beside images, a domain may have just one question.
    fewest = max(min(2, len(languages)), _ROWS_A_LANGUAGE * len(languages))
    others = [text for text, language in languages.items() if counts[language] >= fewest]
    if not others or len(others) < _FOREIGN_ROWS * len(languages):
        return False
    return bool(py3langid.classify("\n".join(others))[0] not in ("en", "zxx"))  # zxx is none.


def _is_telling(text: str) -> bool:
    return sum(map(str.isalpha, text)) >= _FEWEST_LETTERS or not text.isascii()


def _questions(domain: CheckedDomain) -> list[str]:
    rows = domain.train.take(spread(domain.train, ~domain.train.out_of_scope, _SAMPLED_ROWS))
    return [sample.question[:_LONGEST_TEXT] for sample in rows]
