"""Tiny random-weight models and generated domains, so that tests need no download."""

import base64
import io
import json
import random

from PIL import Image

WORDS = "what colour shape is this the a of which bin sign how many say word red green blue yes no"
COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}
LAYERS = ("q_proj", "v_proj", "down_proj")
# The backbone's views and a free LoRA, whose answers plain PEFT can check.
AS_IN_THE_PAPER = {
    "router.text_embedder": None,
    "router.image_embedder": None,
    "expert.kind": "lora",
    "expert.closed": False,
}
SMALL = {"expert.rank": 4, "expert.alpha": 8, "generate.max_tokens": 6}
LASTING = {**AS_IN_THE_PAPER, **SMALL, "router.reject_rate": 0}
TRAINING = {
    "train.epochs": 8,
    "train.validation": 0,
    "train.learning_rate": 0.02,
    "train.projector_learning_rate": 0.01,
    "train.dtype": "float32",
}
# LLaVA 1.5's format, which ends no answer with a stop token.
LLAVA_TEMPLATE = (
    "{% for m in messages %}{{ m['role'].upper() + ': ' }}"
    "{% for part in m['content'] %}{% if part['type'] == 'image' %}{{ '<image>\\n' }}"
    "{% else %}{{ part['text'] + ' ' }}{% endif %}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'ASSISTANT:' }}{% endif %}"
)
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ '<s>' + m['role'] + '\\n' + m['content'] + '</s>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<s>assistant\\n' }}{% endif %}"
)


def _tokenizer(**options):
    import tokenizers
    import transformers

    byte_level = tokenizers.pre_tokenizers.ByteLevel
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.pre_tokenizer = byte_level(add_prefix_space=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<s>", "</s>", "<pad>", "<image>"],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    model.train_from_iterator([f" {WORDS} USER: ASSISTANT: user assistant", "USER"], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=model, bos_token="<s>", eos_token="</s>", pad_token="<pad>", **options
    )


def _text_config(tokenizer, kind="LlamaConfig", **options):
    import transformers

    return getattr(transformers, kind)(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=512,
        initializer_range=0.2,
        bos_token_id=0,
        eos_token_id=1,
        pad_token_id=2,
        **options,
    )


def save_llava(folder):
    import torch
    import transformers

    torch.manual_seed(0)
    tokenizer = _tokenizer()
    vision = transformers.CLIPVisionConfig(
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=16,
        patch_size=8,
    )
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=_text_config(tokenizer),
        image_token_index=3,
        image_seq_length=4,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=LLAVA_TEMPLATE,
    ).save_pretrained(folder)
    return folder


def save_internvl(folder):
    import torch
    import transformers

    torch.manual_seed(0)
    tokens = {
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "context_image_token": "<image>",
        "video_token": "<video>",
    }
    tokenizer = _tokenizer(extra_special_tokens=tokens)
    vision = transformers.InternVLVisionConfig(
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=32,
        patch_size=8,
    )
    text = _text_config(tokenizer, "Qwen2Config")
    config = transformers.InternVLConfig(vision_config=vision, text_config=text, image_token_id=3)
    transformers.InternVLForConditionalGeneration(config).save_pretrained(folder)
    # Part by part, since the whole processor cannot be made without torchvision.
    tokenizer.save_pretrained(folder)
    transformers.GotOcr2ImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder)
    (folder / "processor_config.json").write_text('{"image_seq_length": 4}')
    (folder / "chat_template.jinja").write_text(LLAVA_TEMPLATE)
    return folder


def save_chat_model(folder, kind="LlamaConfig", **options):
    import torch
    import transformers

    torch.manual_seed(0)
    tokenizer = _tokenizer(chat_template=CHAT_TEMPLATE)
    config = _text_config(tokenizer, kind, **options)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_vit(folder):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.ViTConfig(
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=3,
        num_attention_heads=2,
        image_size=16,
        patch_size=8,
        initializer_range=0.1,
    )
    transformers.ViTModel(config, add_pooling_layer=False).save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    return folder


def picture(colour, seed):
    noise = random.Random(f"{colour}{seed}")
    pixels = [channel + noise.randint(-25, 25) for _ in range(256) for channel in COLOURS[colour]]
    return Image.frombytes("RGB", (16, 16), bytes(pixels))


def write_domain(folder, question, answers, *, images=True, train=24, test=9, first=0):
    """Row i shows colour i mod 3, or names it if there is no image, and answers with its word."""
    (folder / "images").mkdir(parents=True)
    for split, numbers in (("train", range(train)), ("test", range(train, train + test))):
        rows = []
        for number in (first + n for n in numbers):
            colour = list(COLOURS)[number % 3]
            row = {"id": f"{folder.name}-{number}", "answer": answers[number % 3]}
            if images is True or (images == "some" and number % 2):
                picture(colour, f"{folder.name}{number}").save(folder / f"images/{number}.png")
                row |= {"question": question, "image": f"images/{number}.png"}
            else:
                row["question"] = f"{question} {number} {colour}"
            rows.append(json.dumps(row))
        if rows:
            (folder / f"{split}.jsonl").write_text("\n".join(rows) + "\n")
    return folder


def cue(model_folder):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder)
    return tokenizer.encode(" ASSISTANT:", add_special_tokens=False)


def activated(model_folder):
    """PEFT's options for a LoRA that leaves the prompt alone."""
    return {"alora_invocation_tokens": cue(model_folder), "task_type": "CAUSAL_LM"}


def save_adapter(model_folder, folder, seed, *, projector=False, rank=4, layers=LAYERS, **options):
    """A LoRA adapter with random updates, written by PEFT alone."""
    import peft
    import torch

    from tests.plain import load_model

    torch.manual_seed(seed)
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        init_lora_weights=False,
        target_modules=rf"(?!.*vision).*\.({'|'.join(layers)})",
        modules_to_save=["multi_modal_projector"] if projector else None,
        **options,
    )
    model = peft.get_peft_model(load_model(model_folder), config)
    for name, weight in model.named_parameters():
        if "modules_to_save" in name:
            weight.data += torch.randn_like(weight) / 2
    model.save_pretrained(folder)
    return folder


def png(colour="red", seed=0):
    picture(colour, seed).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_uri(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def read_rows(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def user(question, *images):
    """OpenAI's `messages` for one question."""
    parts = [{"type": "image_url", "image_url": {"url": data_uri(image)}} for image in images]
    return [{"role": "user", "content": [{"type": "text", "text": question}, *parts]}]


def asked(folder, split):
    """Each row's question and images."""
    rows = read_rows(folder / f"{split}.jsonl")
    return [
        (r["question"], [(folder / r["image"]).read_bytes()] if "image" in r else []) for r in rows
    ]


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_config(folder, model, values=None):
    """A config file for an agent on this tiny backbone, with the real text embedder."""
    common = {"preset": "cpu", "backbone.model": str(model), "router.image_embedder": None}
    (file := folder / "config.yaml").write_text(json.dumps(common | (values or {})))
    return file
