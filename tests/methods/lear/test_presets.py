import torch
import transformers

from cfr_ray.config.requested import RequestedSettings
from cfr_ray.methods.base import load_method


def test_gpu_lear_is_cpu_lear_at_a_size_that_dinov2_base_takes(tmp_path):
    transformers.Dinov2Config(hidden_size=768, patch_size=14).save_pretrained(tmp_path)
    small, large = (RequestedSettings.of(p).for_new_agent(bool) for p in ("cpu-lear", "gpu-lear"))
    assert (large.lear, large.train, large.router) == (small.lear, small.train, small.router)
    backbone = large.backbone.model_copy(update={"model": str(tmp_path), "dtype": "bfloat16"})
    method = load_method(large.model_copy(update={"backbone": backbone}))
    assert method.image_bytes(torch.device("cpu")) == (1 + 16 * 16 + 3) * 768 * 2
