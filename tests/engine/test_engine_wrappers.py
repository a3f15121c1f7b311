"""Models with more around the language model: a vision tower."""

import copy
import re
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
import transformers
import worker_probes
from hosts import GPU, needs
from launching import FORKED_RANKS, announcements
from parity import TOLERANCE
from peft import LoraConfig, get_peft_model
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from moelora_patches.vllm.versions.release import since
from moelora_plugin.demo.toy_model import make_tokenizer

PROMPT = [5, 9, 2, 33, 17]


def save(model, folder):
    copy.deepcopy(model).half().save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return SimpleNamespace(path=str(folder), family=model.config.model_type)


def adapt(model, folder, **settings):
    parameters = ["experts.gate_up_proj", "experts.down_proj"]
    config = LoraConfig(r=4, target_modules=["v_proj"], target_parameters=parameters, **settings)
    adapted = get_peft_model(copy.deepcopy(model), config)
    for weight in adapted.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.1)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.eval()


def distance(logprobs, expected):
    return max(abs(value - float(expected[token])) for token, value in logprobs.items())


def with_a_tower(language, family, **special_tokens):
    rope = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [8, 4, 4],
        "mrope_interleaved": True,
    }
    text = language.config.to_dict() | {"rope_parameters": rope, "num_experts": 8}
    del text["model_type"]
    vision = {
        "depth": 1,
        "hidden_size": 64,
        "num_heads": 2,
        "intermediate_size": 32,
        "out_hidden_size": 128,
        "deepstack_visual_indexes": [],
    }
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision, **special_tokens)
    model = AutoModelForImageTextToText.from_config(config, experts_implementation="eager").eval()
    model.model.language_model.load_state_dict(language.model.state_dict())
    model.lm_head.load_state_dict(language.lm_head.state_dict())
    return model


@needs("0.19")
@pytest.mark.parametrize(
    ("mode", "ranks"),
    [
        ("interpret", 1),
        pytest.param("interpret", 2, marks=pytest.mark.full_matrix),
        pytest.param("gpu", 1, marks=pytest.mark.gpu),
    ],
)
def test_a_tower_and_its_connector(toys, start, tmp_path, mode, ranks):
    torch.manual_seed(0)
    tokenizer = make_tokenizer()
    marks = {"vision_start": "<|vision_start|>", "image": "<|image_pad|>"}
    marks |= {"vision_end": "<|vision_end|>", "video": "<|video_pad|>"}
    tokenizer.add_special_tokens({"additional_special_tokens": list(marks.values())})
    numbers = {f"{k}_token_id": tokenizer.convert_tokens_to_ids(v) for k, v in marks.items()}
    language = copy.deepcopy(toys("qwen3").model(None))
    torch.manual_seed(0)
    language.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = with_a_tower(language, "qwen3_vl", **numbers)
    toy = save(model, tmp_path / "base")
    sizes = {"patch_size": 16, "size": {"shortest_edge": 64 * 64, "longest_edge": 64 * 64}}
    processor = transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**sizes),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(**sizes),
    )
    processor.save_pretrained(toy.path)

    # PEFT starts every B at zero, so the parts can be switched on one by one.
    parts = (r".*language_model.*(v|down)_proj", r".*merger.linear_fc2", r".*attn\.(qkv|proj)")
    config = LoraConfig(r=4, target_modules="|".join(parts))
    adapted = get_peft_model(copy.deepcopy(model), config).eval()
    image = Image.fromarray(torch.randint(256, (64, 64, 3), dtype=torch.uint8).numpy())
    text = "ab<|vision_start|><|image_pad|><|vision_end|>cd"
    inputs = processor(text=[text], images=[image], return_tensors="pt")
    steps = [adapted(**inputs).logits[0, -1].log_softmax(0)]
    for part in parts:
        for name, weight in adapted.named_parameters():
            if re.match(rf"{part}\.lora_B", name):
                torch.nn.init.normal_(weight, std=0.3)
        steps.append(adapted(**inputs).logits[0, -1].log_softmax(0))
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)

    dora = get_peft_model(model, LoraConfig(r=3, target_modules="|".join(parts[1:]), use_dora=True))
    for weight in dora.parameters():
        weight.data += weight.requires_grad * 0.2 * torch.randn_like(weight)
    dora.save_pretrained(tmp_path / "dora", save_embedding_layers=False)

    with_image = {"prompt": text, "multi_modal_data": {"image": image}}
    frames = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8).numpy()
    facts = {"fps": 2.0, "duration": 1.0, "total_num_frames": 2, "frames_indices": [0, 1]}
    video = frames, facts | {"video_backend": "opencv", "do_sample_frames": False}
    with_video = {"prompt": text.replace("image", "video"), "multi_modal_data": {"video": video}}
    uncached = with_video | {"multi_modal_uuids": {"video": "again"}}
    if not since("0.36"):  # 0.26's video processor, for one, needs an older transformers
        with_video = uncached = with_image
    plain, other = (
        (name, n, str(tmp_path / name)) for n, name in enumerate(("adapter", "dora"), 1)
    )
    options = {"enable_tower_connector_lora": True, "mm_processor_cache_gb": 0}
    options |= {"tensor_parallel_size": ranks, "variables": FORKED_RANKS}
    options |= {"mm_encoder_attn_backend": "TORCH_SDPA"} if mode == "gpu" else {}  # for float16
    with start(toy, mode, limit_mm_per_prompt={"image": 1, "video": 1}, **options) as engine:
        assert re.search(" 14 linear .* 0 LoRA layers stay", announcements(engine.log)[0])
        if mode != "gpu":
            engine.call("on_workers", worker_probes.run_the_tower_in_torch)
        # vLLM runs the tower once for the images, and once for the video.
        prompts = [with_image, with_video, with_image, with_image]
        served = engine.call("next_logprobs", prompts, [plain, other, None, other])
        (alone,) = engine.call("next_logprobs", [uncached], [other])
        layer = "visual.blocks.0.attn.proj"
        assert engine.call("on_workers", worker_probes.bypassed_in_towers, layer)[0] == (
            [],
            [layer],
        )

    *without_a_part, whole = (distance(served[0], step) for step in steps)
    assert whole < TOLERANCE < 10 * TOLERANCE < min(without_a_part)
    assert distance(served[2], steps[0]) < TOLERANCE
    assert distance(served[3], dora(**inputs).logits[0, -1].log_softmax(0)) < TOLERANCE
    assert distance(served[3], steps[0]) > 10 * TOLERANCE
    assert distance(dict(list(served[1].items())[:5]), defaultdict(float, alone)) < TOLERANCE


@needs("0.35")
@pytest.mark.full_matrix
def test_a_clip_tower_under_the_names_of_transformers_5(start, tmp_path):
    torch.manual_seed(0)
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    sizes = {"hidden_size": 128, "intermediate_size": 48, "num_attention_heads": 2}
    sizes["num_hidden_layers"] = 2
    config = transformers.LlavaConfig(
        text_config=sizes | {"model_type": "llama", "vocab_size": 128, "initializer_range": 0.1},
        vision_config=sizes
        | {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 8},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        vision_feature_layer=-1,
    )
    model = AutoModelForImageTextToText.from_config(config).eval()
    toy, weights = save(model, tmp_path / "base"), tmp_path / "base" / "model.safetensors"
    stored = load_file(weights).items()  # published checkpoints have one more level
    save_file({k.replace("tower.", "tower.vision_model."): v.clone() for k, v in stored}, weights)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    processor = transformers.LlavaProcessor(
        images, tokenizer, 8, "default", num_additional_image_tokens=1
    )
    processor.save_pretrained(toy.path)
    targets = r".*tower.*\.(q_proj|v_proj|out_proj|fc1)"
    adapted = get_peft_model(copy.deepcopy(model), LoraConfig(r=4, target_modules=targets)).eval()
    for weight in adapted.parameters():
        weight.data += weight.requires_grad * 0.3 * torch.randn_like(weight)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)

    image = Image.fromarray(torch.randint(256, (32, 32, 3), dtype=torch.uint8).numpy())
    prompt = {"prompt": "ab<image>cd", "multi_modal_data": {"image": image}}
    with start(
        toy, "interpret", enable_tower_connector_lora=True, mm_processor_cache_gb=0
    ) as engine:
        engine.call("on_workers", worker_probes.run_the_tower_in_torch)
        (served,) = engine.call("next_logprobs", [prompt], [("a", 1, str(tmp_path / "adapter"))])
    inputs = processor(text=[prompt["prompt"]], images=[image], return_tensors="pt")
    base, expected = (one(**inputs).logits[0, -1].log_softmax(0) for one in (model, adapted))
    assert distance(served, expected) < TOLERANCE < 10 * TOLERANCE < distance(served, base)


@needs("0.19")
@pytest.mark.parametrize("mode", ["torch", GPU])
def test_a_multimodal_model_takes_adapters_under_each_spelling(toys, start, tmp_path, mode):
    torch.manual_seed(0)
    model = with_a_tower(toys("qwen3_moe").model(None), "qwen3_vl_moe")
    toy, weights = save(model, tmp_path / "base"), tmp_path / "base" / "model.safetensors"
    # As the published checkpoints store the experts, which is the only way that vLLM reads.
    stored = load_file(weights).items()
    save_file(
        {k: (v.mT if ".experts." in k else v).contiguous().clone() for k, v in stored}, weights
    )

    trained = tmp_path / "trained"
    adapted = adapt(model, trained)
    tensors, adapters = load_file(trained / "adapter_model.safetensors"), []
    for number, trunk in enumerate(("model.language_model.", "language_model.model.", "model."), 1):
        renamed = {k.replace("model.language_model.", trunk): v for k, v in tensors.items()}
        save_file(renamed, trained / f"{trunk}safetensors")
        adapters.append((trunk, number, str(trained / f"{trunk}safetensors")))
    with start(toy, mode, language_model_only=True) as engine:
        engine.assert_moelora_serves("FusedMoE3DWithLoRA")
        answers = engine.call("generate", [PROMPT] * 3, adapters, max_tokens=2, logprobs=20, seed=0)

    for new_tokens, steps in answers:
        tokens = torch.tensor([PROMPT + new_tokens[:-1]])
        base, expected = (
            one(input_ids=tokens).logits[0].log_softmax(1) for one in (model, adapted)
        )
        for at, logprobs in enumerate(steps, len(PROMPT) - 1):
            served = torch.tensor(list(logprobs.values()))
            assert (served - expected[at, list(logprobs)]).abs().max() < TOLERANCE
            assert (served - base[at, list(logprobs)]).abs().max() > 10 * TOLERANCE
