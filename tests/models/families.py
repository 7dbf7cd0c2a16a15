"""A tiny random-weight model of each family, with its real processor class and chat template.

The templates are the copies that TRL installs. Only the vocabularies are made up.
"""

from importlib.metadata import distribution

import tokenizers
import torch
import transformers as hf

from cfr_ray.models.families.family import family_of
from tests import tiny

TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
TOWER["num_attention_heads"] = 2
CHAT_ML = ["<|im_start|>", "<|im_end|>"]
QWEN = [*CHAT_ML, "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
GEMMA = ["<start_of_turn>", "<end_of_turn>"]
SMOL = ["<|im_start|>", "<end_of_utterance>", "<fake_token_around_image>", "<global-img>"]
THREE_AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}


def tokenizer_with(template, controls=(), end="</s>", **named):
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.pre_tokenizer = byte_level(add_prefix_space=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    special = ["<s>", end, "<pad>", "<image>", *controls, *named.values()]
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=[*dict.fromkeys(special)],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    model.train_from_iterator([f" {tiny.WORDS}", "user\n\n\n", "model assistant system"], trainer)
    if "{" not in template:
        template = (
            distribution("trl").locate_file(f"trl/chat_templates/{template}.jinja").read_text()
        )
    options = {"chat_template": template, "extra_special_tokens": named}
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=model, bos_token="<s>", eos_token=end, pad_token="<pad>", **options
    )


def text(tokenizer, kind="llama", **options):
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
    return hf.AutoConfig.for_model(kind, **shape | tokens | options)


def processor(kind, images, tokenizer, **options):
    """Without torchvision there is no video processor, so its few settings stand in for it."""
    parts = {"get_attributes": staticmethod(lambda: ["image_processor", "tokenizer"])}
    parts["video_processor"] = type("Video", (), {"num_frames": 1, "fps": 1})
    video = [None] * ("video_processor" in kind.get_attributes())
    made = type(kind.__name__, (kind,), parts)
    return made(images, tokenizer, *video, chat_template=tokenizer.chat_template, **options)


def clip():
    return hf.CLIPVisionConfig(**TOWER, image_size=16, patch_size=8)


def llava(kind="llava"):
    tokenizer = tokenizer_with("llava_next")
    sizes = {"size": {"shortest_edge": 16}, "crop_size": 16}
    options = {"patch_size": 8, "vision_feature_select_strategy": "default"}
    options["num_additional_image_tokens"] = 1
    parts = {"vision_config": clip(), "text_config": text(tokenizer), "image_token_index": 3}
    if kind == "llava":
        images = hf.CLIPImageProcessorPil(**sizes)
        return hf.LlavaConfig(**parts), processor(hf.LlavaProcessor, images, tokenizer, **options)
    grids = {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32], [16, 48]]}
    images = hf.LlavaNextImageProcessorPil(**sizes, **grids)
    config = hf.LlavaNextConfig(**parts, **grids)
    return config, processor(hf.LlavaNextProcessor, images, tokenizer, **options)


def internvl():
    named = {"start_image_token": "<img>", "end_image_token": "</img>", "video_token": "<video>"}
    tokenizer = tokenizer_with(tiny.LLAVA_TEMPLATE, context_image_token="<image>", **named)
    vision = hf.InternVLVisionConfig(**TOWER, image_size=32, patch_size=8)
    language = text(tokenizer, "qwen2")
    config = hf.InternVLConfig(vision_config=vision, text_config=language, image_token_id=3)
    images = hf.GotOcr2ImageProcessorPil(size={"height": 32, "width": 32}, max_patches=1)
    return config, processor(hf.InternVLProcessor, images, tokenizer, image_seq_length=4)


def smolvlm(name):
    tokenizer = tokenizer_with("smolvlm", SMOL, "<end_of_utterance>")
    parts = {"vision_config": TOWER | {"image_size": 32, "patch_size": 8}, "image_token_id": 3}
    config = getattr(hf, f"{name}Config")(**parts, text_config=text(tokenizer), pad_token_id=2)
    size = {"longest_edge": 32}
    options = {"size": size, "max_image_size": size, "do_image_splitting": False}
    images = getattr(hf, f"{name}ImageProcessorPil")(**options)
    return config, processor(getattr(hf, f"{name}Processor"), images, tokenizer, image_seq_len=4)


def idefics2():
    tokenizer = tokenizer_with("idefics2", SMOL, "<end_of_utterance>")
    resampler = {"hidden_size": 32, "resampler_n_latents": 4, "resampler_depth": 1}
    resampler |= {"resampler_n_heads": 2, "resampler_head_dim": 8, "num_key_value_heads": 2}
    config = hf.Idefics2Config(
        vision_config=TOWER | {"image_size": 32, "patch_size": 8},
        perceiver_config=resampler,
        text_config=text(tokenizer, "mistral"),
        image_token_id=3,
    )
    images = hf.Idefics2ImageProcessorPil(size={"shortest_edge": 16, "longest_edge": 32})
    return config, processor(hf.Idefics2Processor, images, tokenizer, image_seq_len=4)


def gemma3():
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    tokenizer = tokenizer_with("gemma3", GEMMA, "<end_of_turn>", image_token="<image>", **named)
    layers = ["sliding_attention", "full_attention"]
    config = hf.Gemma3Config(
        text_config=text(tokenizer, "gemma3_text", sliding_window=12, layer_types=layers),
        vision_config=TOWER | {"image_size": 32, "patch_size": 4},
        mm_tokens_per_image=16,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=3,
    )
    images = hf.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    return config, processor(hf.Gemma3Processor, images, tokenizer, image_seq_length=16)


def mistral3():
    controls = ["[INST]", "[/INST]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"]
    tokenizer = tokenizer_with("mistral_medium_3_5", controls)
    config = hf.Mistral3Config(
        vision_config=hf.PixtralVisionConfig(**TOWER, head_dim=8, image_size=48, patch_size=4),
        text_config=text(tokenizer, "mistral"),
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
    )
    images = hf.PixtralImageProcessorPil(size={"longest_edge": 48}, patch_size=4)
    options = {"patch_size": 4, "spatial_merge_size": 2}
    return config, processor(
        family_of(config).processor_class(hf.PixtralProcessor), images, tokenizer, **options
    )


def qwen(kind, template, vision, **language):
    tokenizer = tokenizer_with(template, QWEN, "<|im_end|>")
    names = {"image": "image_pad", "video": "video_pad"}
    names |= {"vision_start": "vision_start", "vision_end": "vision_end"}
    ids = {f"{k}_token_id": tokenizer.convert_tokens_to_ids(f"<|{v}|>") for k, v in names.items()}
    tower = {"depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2}
    tower |= {"patch_size": 4, "out_hidden_size": 32, "initializer_range": 0.2, **vision}
    language = text(tokenizer, f"{kind}_text", **{"rope_parameters": dict(THREE_AXES)} | language)
    config = hf.AutoConfig.for_model(
        kind, vision_config=tower, text_config=language.to_dict(), **ids
    )
    images = hf.Qwen2VLImageProcessorPil(
        size={"shortest_edge": 64, "longest_edge": 1600}, patch_size=4
    )
    return config, processor(hf.PROCESSOR_MAPPING[type(config)], images, tokenizer)


def chat(kind, template=tiny.CHAT_TEMPLATE, controls=(), end="</s>", **options):
    tokenizer = tokenizer_with(template, controls, end)
    return text(tokenizer, kind, **options), tokenizer


LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
LINEAR |= {"linear_num_value_heads": 2, "layer_types": ["linear_attention", "full_attention"]}
HEADERS = ["<|start_header_id|>", "<|end_header_id|>"]
APART = {
    "llava": llava,
    "llava_next": lambda: llava("next"),
    "internvl": internvl,
    "idefics3": lambda: smolvlm("Idefics3"),
    "smolvlm": lambda: smolvlm("SmolVLM"),
    "gemma3": gemma3,
    "mistral3": mistral3,
    "qwen2_5_vl": lambda: qwen(
        "qwen2_5_vl", "qwen2_5_vl", {"window_size": 16, "fullatt_block_indexes": [1]}
    ),
    "qwen3_vl": lambda: qwen(
        "qwen3_vl", "qwen3_vl", {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    ),
    "llama": lambda: chat("llama", "llama3_2", HEADERS, "<|eot_id|>"),
    "qwen3": lambda: chat("qwen3", "qwen3", CHAT_ML, "<|im_end|>"),
    "gemma": lambda: chat("gemma", "gemma", GEMMA, "<end_of_turn>"),
    "gemma3_text": lambda: chat(
        "gemma3_text",
        "gemma3",
        GEMMA,
        "<end_of_turn>",
        sliding_window=6,
        final_logit_softcapping=3.0,
    ),
}
GENERAL = {
    "qwen3_5": lambda: qwen(
        "qwen3_5",
        "qwen3_5_think",
        {"num_position_embeddings": 16},
        rope_parameters=THREE_AXES | {"partial_rotary_factor": 1.0},
        **LINEAR,
    ),
    "idefics2": idefics2,
    "gemma2": lambda: chat("gemma2", "gemma", GEMMA, "<end_of_turn>", attn_logit_softcapping=2.0),
    "gpt2": lambda: chat("gpt2"),
    "mamba": lambda: chat("mamba"),
}


def save(folder, config, made):
    """Return the processor or tokeniser, as an independent side should use it."""
    torch.manual_seed(0)
    sees = hasattr(config, "vision_config")
    model = (hf.AutoModelForImageTextToText if sees else hf.AutoModelForCausalLM).from_config(
        config
    )
    for name, weight in model.named_parameters():
        if "mm_input_projection" in name:  # Gemma 3 begins it at zero.
            weight.data.normal_(std=0.5)
    model.save_pretrained(folder)
    made.save_pretrained(folder)
    if sees:  # A family's own tokeniser class may split text in its own way.
        made.tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    return made
