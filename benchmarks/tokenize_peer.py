"""Does with Hugging Face's `tokenizers` what tokenize.cpp does: on all cores, without offsets, and keeping no ids."""

import itertools
import sys
import time

from tokenizers import Tokenizer

model, file, *whole = sys.argv[1:]
tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
start = time.perf_counter()
tokens = 0
with open(file, encoding="utf-8") as text:
    texts = iter([text.read()]) if whole else (line.removesuffix("\n") for line in text)
    while batch := list(itertools.islice(texts, 1000)):
        tokens += sum(map(len, tokenizer.encode_batch_fast(batch)))
print(1e3 * (time.perf_counter() - start), tokens)
