"""The peers' sides of decoding and of a LoRA step, with `transformers` and PEFT.

    prepare   writes a random model with SmolLM2-135M's sizes, unless --model exists, and in --state what the others need
    decoding  prints "case<TAB>milliseconds a token"
    lora      takes one timed step for each line on standard input
"""

import argparse
import pathlib
import resource
import struct
import sys
import time

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

SMOLLM2 = transformers.LlamaConfig(vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30,
                                   num_attention_heads=9, num_key_value_heads=3, max_position_embeddings=8192,
                                   tie_word_embeddings=True, rms_norm_eps=1e-5)
GGUF_NAMES = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output", "model.layers": "blk",
              "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm", "self_attn.o_proj": "attn_output",
              **{f"self_attn.{each}_proj": f"attn_{each}" for each in "qkv"},
              **{f"mlp.{each}_proj": f"ffn_{each}" for each in ["gate", "up", "down"]}}


def load(folder, dtype):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def write_gguf(model, path, dtype):
    """The weights in llama.cpp's format, for timing only: it has no tokenizer, and pairs other features for rotation."""
    config = model.config
    sizes = {"vocab_size": config.vocab_size, "context_length": config.max_position_embeddings, "embedding_length": config.hidden_size,
             "block_count": config.num_hidden_layers, "feed_forward_length": config.intermediate_size,
             "attention.head_count": config.num_attention_heads, "attention.head_count_kv": config.num_key_value_heads}

    def text(value):
        return struct.pack("<Q", len(value)) + value.encode()

    settings = [text(f"llama.{key}") + struct.pack("<II", 4, value) for key, value in sizes.items()]
    settings.append(text("llama.attention.layer_norm_rms_epsilon") + struct.pack("<If", 6, config.rms_norm_eps))
    for key, value in {"general.architecture": "llama", "tokenizer.ggml.model": "none"}.items():
        settings.append(text(key) + struct.pack("<I", 8) + text(value))
    entries, data = [], bytearray()
    for name, tensor in model.named_parameters():
        for ours, theirs in GGUF_NAMES.items():
            name = name.replace(ours, theirs)
        tensor = tensor.detach().to(dtype if tensor.dim() == 2 else torch.float32)
        kind = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 30}[tensor.dtype]
        entries.append(text(name) + struct.pack(f"<I{tensor.dim()}QIQ", tensor.dim(), *reversed(tensor.shape), kind, len(data)))
        data += tensor.view(torch.uint8).numpy().tobytes()
        data += bytes(-len(data) % 32)
    head = b"".join([b"GGUF", struct.pack("<IQQ", 3, len(entries), len(settings)), *settings, *entries])
    path.write_bytes(head + bytes(-len(head) % 32) + data)


def prepare(args):
    if not args.model.exists():
        transformers.LlamaForCausalLM(SMOLLM2).bfloat16().save_pretrained(args.model)
    model = load(args.model, torch.float32)
    args.state.mkdir(exist_ok=True)
    for dtype in ["float16", "bfloat16"]:
        write_gguf(model, args.state / f"{dtype}.gguf", getattr(torch, dtype))
    text = torch.randint(model.config.vocab_size, (4, 513))
    save_file({"tokens": text[:, :-1].contiguous(), "labels": text[:, 1:].contiguous()}, args.state / "batch.safetensors")
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    adapted.save_pretrained(args.state, save_embedding_layers=False)


@torch.inference_mode()
def decoding(args):
    """A bare loop, which is faster than `generate`. The cache starts with random numbers, since reading a prompt in
    bfloat16 takes minutes on some processors."""
    model = load(args.model, torch.bfloat16)
    config = model.config
    for context in args.contexts:
        cache = transformers.DynamicCache(config=config)
        for layer in range(config.num_hidden_layers):
            cache.update(*torch.randn(2, 1, config.num_key_value_heads, context, config.head_dim).bfloat16(), layer)
        token = torch.ones(1, 1, dtype=torch.int64)
        times = []
        for _ in range(2 + args.tokens):
            token = model(token, past_key_values=cache).logits.argmax(-1)
            times.append(time.perf_counter())
        print(f"After {context} tokens\t{1e3 * (times[-1] - times[1]) / args.tokens:.4f}")


def lora(args):
    model = peft.PeftModel.from_pretrained(load(args.model, torch.float32), args.state, is_trainable=True).train()
    batch = load_file(args.state / "batch.safetensors")
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-4, fused=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        loss = torch.nn.functional.cross_entropy(model(batch["tokens"], use_cache=False).logits.flatten(0, 1), batch["labels"].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        took = time.perf_counter() - start
        print(f"{1e3 * took:.3f} {loss.item():.6f} {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024}", flush=True)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("task", choices=["prepare", "decoding", "lora"])
parser.add_argument("--model", type=pathlib.Path, required=True)
parser.add_argument("--state", type=pathlib.Path)
parser.add_argument("--contexts", type=int, nargs="+", default=[16, 2048])
parser.add_argument("--tokens", type=int, default=16)
arguments = parser.parse_args()
transformers.logging.disable_progress_bar()
torch.manual_seed(0)
globals()[arguments.task](arguments)
