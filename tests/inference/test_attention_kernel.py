"""The Triton kernel beside torch's own attention: interpreted, and on a GPU."""

from importlib.util import find_spec

import pytest
import torch

from tests.processes import python

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="no Triton")
CASES = [
    # Query heads, key heads, size, window, and each row's length.
    (4, 2, 8, None, [1, 16, 17, 150]),
    (3, 1, 24, 20, [5, 20, 21, 99]),
    (2, 2, 16, 130, [333]),
    (1, 1, 16, None, [700]),
]


def compare(case, device="cpu", dtype=torch.float32, tolerance=1e-5):
    """Pages are shuffled, and all that a row may not see is NaN."""
    from cfr_ray.inference.attention_kernel import attend

    query_heads, heads, size, window, lengths = case
    torch.manual_seed(0)
    width = max(lengths) // 16 + 2
    table = torch.randperm(len(lengths) * width).view(-1, width)
    pages = torch.full((table.numel(), 16, 2, heads, size), torch.nan, dtype=dtype)
    query, expected = torch.randn(query_heads, len(lengths), size).to(dtype).transpose(0, 1), []
    for row, length in enumerate(lengths):
        places = torch.arange(length)[-(window or length) :]
        held = torch.randn(len(places), 2, heads, size).to(dtype)
        pages[table[row, places // 16], places % 16] = held
        keys, values = held.float().repeat_interleave(query_heads // heads, 2).unbind(1)
        weights = (0.3 * torch.einsum("hs,ths->ht", query[row].float(), keys)).softmax(1)
        expected.append(torch.einsum("ht,ths->hs", weights, values))
    tensors = (each.to(device) for each in (query, pages, table, torch.tensor(lengths)))
    found = attend(*tensors, 0.3, window).float().cpu()
    torch.testing.assert_close(found, torch.stack(expected), atol=tolerance, rtol=tolerance)


def test_the_interpreted_kernel_equals_plain_attention(monkeypatch):
    """Triton reads the variable as it is imported. Few programs give a split several tiles."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    python(f"""
import runpy
from cfr_ray.inference import attention_kernel
test = runpy.run_path({__file__!r})
for attention_kernel._PROGRAMS in (1, 9):
    for case in test["CASES"]:
        test["compare"](case)
test["compare"](case, dtype=test["torch"].float16, tolerance=1e-2)
""")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("case", [*CASES, (32, 8, 128, None, [4096]), (8, 4, 256, 1024, [3000, 9])])
def test_the_kernel_equals_plain_attention_on_a_gpu(case):
    compare(case, "cuda", tolerance=1e-4)
    compare(case, "cuda", torch.float16, 1e-2)
