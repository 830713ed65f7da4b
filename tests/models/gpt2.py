"""Writes what `transformers` computes with a GPT-2, for gpt_test.cpp to compare with.

    python gpt2.py                                 rewrites the tiny random model in gpt2/
    python gpt2.py distilbert/distilgpt2 FOLDER    downloads a pretrained one; then run the test with TESSERA_GPT2=FOLDER
"""

import pathlib
import sys

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from transformers import GPT2Config, GPT2LMHeadModel

torch.manual_seed(0)
pretrained = len(sys.argv) > 1
if pretrained:
    name, folder = sys.argv[1], pathlib.Path(sys.argv[2])
    for file in ["config.json", "model.safetensors"]:
        hf_hub_download(name, file, local_dir=folder)
    model = GPT2LMHeadModel.from_pretrained(folder)
    tokens = torch.randint(model.config.vocab_size, (2, 61))
    tokens[0, :10] = torch.tensor([464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290, 13])  # A sentence.
else:
    folder = pathlib.Path(__file__).with_suffix("")
    sizes = {"vocab_size": 11, "n_positions": 8, "n_embd": 12, "n_layer": 2, "n_head": 3}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    for parameter in model.parameters():  # No zeros or ones, which would hide a tensor that is not loaded.
        torch.nn.init.normal_(parameter, std=0.5)
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    tokens = torch.randint(11, (3, 8))

tokens, labels = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
with torch.set_grad_enabled(not pretrained):
    logits = model.eval()(tokens).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
save_file({"tokens": tokens, "labels": labels, "logits": logits, "loss": loss}, folder / "expected.safetensors")
if not pretrained:
    loss.backward()
    save_file({name: each.grad for name, each in model.named_parameters()}, folder / "gradients.safetensors")
