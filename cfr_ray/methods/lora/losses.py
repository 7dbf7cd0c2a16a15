"""The logits of rows' answers, and their loss against the answer or against a teacher."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from cfr_ray.methods.lora.whole_rows import model_inputs
from cfr_ray.models.backbone import Backbone
from cfr_ray.models.end_to_end import hidden_end_to_end
from cfr_ray.models.families.family import Seen
from cfr_ray.models.language_model import Inputs, LanguageModel, Row

_TEACHERS_TOKENS = 32
_SAFE_LEAD = 0.5
"""Of one logit over all others: enough for greedy decoding to pick it in any precision."""
_TINY = 1e-6


def answer_logits(
    model: LanguageModel, inputs: Inputs, rows: Sequence[Row], *, packed: bool
) -> Tensor:
    """[learned tokens, vocabulary]. The head is the widest layer, so it runs only for those."""
    lengths = [len(row["ids"]) for row in rows]
    hidden = model.hidden_of_rows(inputs, lengths) if packed else model.hidden(inputs)
    learned = pad_sequence([row["learned"][1:] for row in rows], batch_first=True)
    return model.logits(hidden[:, :-1][learned.to(hidden.device)])


def end_to_end_logits(model: LanguageModel, rows: Sequence[Row], filler: Seen | None) -> Tensor:
    """The same with no padding."""
    hidden = hidden_end_to_end(model, rows, filler)
    # Found on the host, since a mask on the device would make the host wait for its count.
    before_learned = torch.cat([row["learned"] for row in rows])[1:].nonzero()[:, 0]
    return model.logits(hidden[before_learned.to(hidden.device, non_blocking=True)])


def whole_logits(backbone: Backbone, row: Row) -> Tensor:
    """The same on the general path."""
    logits: Tensor = backbone.model(**model_inputs(row, backbone), use_cache=False).logits[0, :-1]
    return logits[row["learned"][1:].to(logits.device)].float()


def soft_targets(logits: Tensor, rows: Sequence[Row]) -> list[dict[str, Tensor]]:
    """For each row, a teacher's likeliest tokens. `answer_loss` takes them in place of its own."""
    tops = (each.softmax(1).topk(_TEACHERS_TOKENS) for each in _by_row(logits, rows))
    return [{"teacher.ids": top.indices, "teacher.chances": top.values} for top in tops]


def answer_loss(logits: Tensor, rows: Sequence[Row], *, until_right: bool) -> Tensor:
    """Summed over tokens. With `until_right`, a token that would be picked adds nothing."""
    losses = [
        _divergence(own, row) if "teacher.ids" in row else _cross_entropy(own, row, until_right)
        for own, row in zip(_by_row(logits, rows), rows, strict=True)
    ]
    return torch.stack(losses).sum()


def _by_row(logits: Tensor, rows: Sequence[Row]) -> Sequence[Tensor]:
    parts: Sequence[Tensor] = logits.split([int(row["learned"].sum()) for row in rows])
    return parts


def _cross_entropy(logits: Tensor, row: Row, until_right: bool) -> Tensor:
    targets = row["ids"][row["learned"]].to(logits.device, non_blocking=True)
    losses = cross_entropy(logits, targets, reduction="none")
    if until_right:
        top = logits.topk(2)
        is_safe = top.values[:, 0] - top.values[:, 1] >= _SAFE_LEAD
        losses = losses * ~(is_safe & (top.indices[:, 0] == targets))
    return losses.sum()


def _divergence(logits: Tensor, row: Row) -> Tensor:
    """KL(teacher ‖ student), with all but the teacher's likeliest tokens as one."""
    ids, chances = (row[key].to(logits.device) for key in ("teacher.ids", "teacher.chances"))
    logs = logits.log_softmax(1)
    rest = logs.scatter(1, ids, -torch.inf).logsumexp(1, keepdim=True)
    student = torch.cat([logs.gather(1, ids), rest], 1)
    teacher = torch.cat([chances, 1 - chances.sum(1, keepdim=True)], 1).clamp(min=0)
    return (teacher * (teacher.clamp(min=_TINY).log() - student)).sum()
