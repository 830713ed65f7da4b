"""Writes what `transformers` and PEFT compute with language models, for llama_test.cpp to compare with.

    python llama.py                 rewrites the tiny random models in llama/
    python llama.py MODEL FOLDER    does the same for the pretrained Llama or GPT-2 in the folder MODEL; then run the
                                    test with TESSERA_LLAMA=FOLDER or TESSERA_GPT2_TOKENS=FOLDER
    python llama.py --check FOLDER  loads what the test saved there, when it ran with TESSERA_SAVED=FOLDER
"""

import pathlib
import sys

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

TINY = pathlib.Path(__file__).with_suffix("")
SIZES = {"vocab_size": 29, "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 6,
         "num_key_value_heads": 3, "max_position_embeddings": 32, "bos_token_id": 1, "eos_token_id": 2}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
          "original_max_position_embeddings": 24}
FAMILIES = {
    "llama2": ("llama", {"num_key_value_heads": 6, "attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", {"num_key_value_heads": 2, "head_dim": 8, "rope_parameters": LLAMA3}),
    "smollm2": ("llama", {"tie_word_embeddings": True, "rms_norm_eps": 1e-2}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}),
    "mistral": ("mistral", {"num_key_value_heads": 1, "sliding_window": 4}),
}
# "The quick brown fox jumps over the lazy dog." to GPT-2, and words to any other.
SENTENCE = [464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290, 13]


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def padded_loss(model, tokens, labels):
    logits = model(tokens, attention_mask=labels >= 0).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def write_expected(folder, length, new_tokens):
    """Three sequences that end in padding. The first tokens of each are also a prompt, which is continued alone."""
    model = load(folder)
    text = torch.randint(model.config.vocab_size, (3, length + 1))
    if model.config.vocab_size > max(SENTENCE):
        text[0, : len(SENTENCE)] = torch.tensor(SENTENCE)
    tokens, labels = text[:, :-1].contiguous(), text[:, 1:].contiguous()
    lengths = torch.tensor([length, 1, length // 2])
    continued = []
    with torch.no_grad():
        for row, count in enumerate(lengths):
            tokens[row, count:], labels[row, count:] = 0, -100
            prompt = tokens[row : row + 1, :count]
            options = {"max_new_tokens": new_tokens, "do_sample": False, "eos_token_id": [model.config.vocab_size]}
            continued.append(model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0, count:])
        expected = {"tokens": tokens, "labels": labels, "lengths": lengths, "continued": torch.stack(continued),
                    "logits": model(tokens).logits, "loss": padded_loss(model, tokens, labels)}
    save_file(expected, folder / "generated.safetensors")
    return model, tokens, labels


def write_lora(folder, model, tokens, labels, std, lr):
    """An adapter on every layer of the blocks, and the losses as AdamW trains it."""
    patterns = {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"down_proj": 2}}
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, target_modules="all-linear", **patterns))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=std)
    model.peft_config["default"].base_model_name_or_path = None
    model.save_pretrained(folder / "lora", save_embedding_layers=False)
    (folder / "lora" / "README.md").unlink()
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    losses = []
    for _ in range(6):
        losses.append(padded_loss(model, tokens, labels))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    save_file({"losses": torch.stack(losses), "lr": torch.tensor(lr, dtype=torch.float64)}, folder / "lora" / "losses.safetensors")


def write_tiny():
    for name, (kind, settings) in FAMILIES.items():
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SIZES | settings))
        for parameter in model.parameters():  # No zeros or ones, which would hide a tensor that is not loaded.
            torch.nn.init.normal_(parameter, std=0.3 if parameter.dim() > 1 else 0.7)
        model.bfloat16().save_pretrained(TINY / name)
        (TINY / name / "generation_config.json").unlink(missing_ok=True)
        loaded = write_expected(TINY / name, 9, 12)
        if name == "qwen2":
            write_lora(TINY / name, *loaded, std=0.2, lr=0.01)


def write_pretrained(source, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for file in source.iterdir():
        (folder / file.name).unlink(missing_ok=True)
        (folder / file.name).symlink_to(file.resolve())
    model, *batch = write_expected(folder, 10, 64)
    if model.config.model_type != "gpt2":
        write_lora(folder, model, *batch, std=0.002, lr=2e-4)


def check_saved(folder):
    """Each folder has a model, or an adapter of the fixture of its name, and the logits that Tessera got with it."""
    for saved in sorted(folder.iterdir()):
        if (saved / "adapter_config.json").exists():
            name = saved.name.removesuffix("_lora")
            model = peft.PeftModel.from_pretrained(load(TINY.with_name(name) if name == "gpt2" else TINY / name), saved)
        else:
            model = load(saved)
        ours = load_file(saved / "logits.safetensors")
        error = (model.eval()(ours["tokens"]).logits - ours["logits"]).abs().max().item()
        print(f"{saved.name}: the largest error is {error:.1e}")
        assert error < 1e-4


torch.manual_seed(0)
if len(sys.argv) == 1:
    write_tiny()
elif sys.argv[1] == "--check":
    check_saved(pathlib.Path(sys.argv[2]))
else:
    write_pretrained(*map(pathlib.Path, sys.argv[1:]))
