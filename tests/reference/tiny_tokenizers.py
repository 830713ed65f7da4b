"""Trains a tiny tokenizer with the pipeline of each model family, and records what Hugging Face's `tokenizers` makes of
random texts. It writes NAME/tokenizer.json and NAME/cases.jsonl, which tests/text/tokenizer_test.cpp reads.

Without arguments it writes the fixtures in tests/text/tokenizers. For a larger comparison, with real models too:

    python tiny_tokenizers.py --out FOLDER --cases 20000 --vocabulary 5000 --every-character --models MODEL_FOLDER...

and run the test with TESSERA_TEST_TOKENIZERS=FOLDER.
"""

import argparse
import json
import pathlib
import random
import unicodedata

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = (rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
          r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+")

WORDS = """the then there other a an and in inside of to tensor Tensor TENSORS rank ranks aaaa aaaaaaa abab don't I'LL we've it'ſ
1 12 1234567 3.14 ½ ٣٤ Ⅷ café naïve Straße İı привет мир γειά שלום مرحبا नमस्ते สวัสดี 你好 世界 こんにちは 한국어 ﬁn Å 😀 👍🏽 🇫🇷 ... ?! -- // ▁ ▁▁
<s> </s> <unk> <0x41> <left> <right> <both> word <|end|> <|end|>s""".split()
WORDS += ["e\u0301", "a\u0323\u0307\u0334", "\u1112\u1161\u11ab", "가\u11a7", "👨\u200d👩\u200d👧", "\u2ffc", "\U00031350", "\U00011f50",
          "\U00011de0", "a\u0301\u1dfa", "\U00011935\U00011930", "\ufeff", "\ufffd", "\0"]
SPACES = [" "] * 12 + ["", "", "", "  ", "     ", "\n", "\n\n", "\r\n", " \r\n ", "\t", "\v", "\x1c", "\x85", "\xa0", "\u180e", "\u2028", "\u3000"]
CHARACTERS = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]
ASSIGNED = [c for c in CHARACTERS if unicodedata.category(c) not in ("Cn", "Co")]
CHANGING = [c for c in ASSIGNED if unicodedata.combining(c) or unicodedata.decomposition(c)]


def random_word(rng):
    kind = rng.random()
    if kind < 0.75:
        return rng.choice(WORDS)
    if kind < 0.85:
        return unicodedata.normalize(rng.choice(["NFC", "NFD"]), "".join(rng.choices(CHANGING, k=rng.randint(1, 4))))
    start = int(len(ASSIGNED) * rng.random() ** 3)  # Neighbours are of one script, and most scripts come early.
    return "".join(rng.choices(ASSIGNED[start : start + 60], k=rng.randint(1, 4)))


def random_text(rng):
    parts = [part for _ in range(rng.randint(1, 10)) for part in (rng.choice(SPACES), random_word(rng))]
    return "".join(parts[rng.randint(0, 1) :]) + rng.choice(["", "", *SPACES[-14:]])


def trained(size, splitter):
    rng = random.Random(0)
    byte_level = isinstance(splitter, pre_tokenizers.ByteLevel)
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = splitter
    alphabet = {"initial_alphabet": splitter.alphabet()} if byte_level else {"limit_alphabet": size // 4}
    trainer = trainers.BpeTrainer(vocab_size=size if byte_level else size - 256, show_progress=False, max_token_length=8, **alphabet)
    learner.train_from_iterator((random_text(rng) for _ in range(2 * size)), trainer)
    model = json.loads(learner.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [tuple(merge) for merge in model["merges"]]


def families(size):
    # Merges are learned across words, so that a cut in the wrong place changes the ids.
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    byte_level = trained(size, bytes_only)
    tokens, merges = trained(size, pre_tokenizers.Metaspace(split=False))
    fallback = list(dict.fromkeys(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *tokens])), merges

    def make(model, decoder, pre_tokenizer=None, normalizer=None, template=None, **options):
        tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(model[0])}, model[1], **options))
        tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.decoder = normalizer, pre_tokenizer, decoder
        tokenizer.add_special_tokens(["<s>", "</s>", AddedToken("<|end|>", normalized=True)])
        tokenizer.add_tokens([AddedToken("<left>", lstrip=True, normalized=False), AddedToken("<right>", rstrip=True, normalized=False),
                              AddedToken("<both>", lstrip=True, rstrip=True), AddedToken("word", single_word=True), "<|end|>s"])
        if template:
            ends = [(token, tokenizer.token_to_id(token)) for token in ["<s>", "</s>"]]
            tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), processors.TemplateProcessing(template, special_tokens=ends)])
        return tokenizer

    def split(pattern):
        return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), bytes_only])

    gpt2, plain = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    spaces = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    falls_back = {"byte_fallback": True, "unk_token": "<unk>", "fuse_unk": True}
    yield "gpt2", make(byte_level, plain, gpt2)
    used = {part for merge in byte_level[1] for part in merge}
    lacking = [token for token in byte_level[0] if token in used or token not in "ĀĄðñ"], byte_level[1]  # As SmolLM2's lacks some bytes.
    yield "smollm2", make(lacking, plain, pre_tokenizers.Sequence([pre_tokenizers.Digits(True), gpt2]))
    unreachable = list(dict.fromkeys([*byte_level[0], "ĠTENSORS", "Ġinside"])), byte_level[1]
    yield "llama3", make(unreachable, plain, split(LLAMA3), template="<s> $A", ignore_merges=True)
    yield "qwen2", make(byte_level, plain, split(LLAMA3.replace("{1,3}", "")), normalizers.NFC())
    yield "tekken", make(byte_level, plain, split(TEKKEN), template="<s> $A", ignore_merges=True)
    prepend = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    yield "llama2", make(fallback, spaces, None, prepend, "<s> $A", **falls_back)
    yield "mistral", make(fallback, spaces, pre_tokenizers.Metaspace(prepend_scheme="first", split=False), template="<s> $A", **falls_back)

    # The settings that none of those has.
    cuts = [pre_tokenizers.Split("-", "removed"), pre_tokenizers.Split(Regex(r"[.e]"), "merged_with_previous"), pre_tokenizers.Digits(False),
            pre_tokenizers.Split(Regex(r"\P{Lu}"), "contiguous", invert=True), pre_tokenizers.ByteLevel(add_prefix_space=True)]
    yield "other_cuts", make(byte_level, plain, pre_tokenizers.Sequence(cuts), normalizers.NFKC(), "<s> $A </s>")
    few_bytes = [token for token in fallback[0] if token not in ["<0xF0>", "<0xEA>"]], fallback[1]
    yield "other_spaces", make(few_bytes, decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()]), pre_tokenizers.Metaspace(),
                               normalizers.Sequence([normalizers.NFD(), normalizers.Replace(Regex(r"\s{2,}"), " ")]), **falls_back)


def write(folder, tokenizer, texts):
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    special = {id for id, token in tokenizer.get_added_tokens_decoder().items() if token.special}
    with open(folder / "cases.jsonl", "w") as file:
        for number, text in enumerate(texts):
            plain = number % 4 == 3  # No special token is added, found or decoded.
            tokenizer.encode_special_tokens = plain
            ids = tokenizer.encode(text, add_special_tokens=not plain).ids
            skip = number % 2 == 1  # Its own skip_special_tokens misses a token that the normalizer changes.
            decoded = tokenizer.decode([id for id in ids if not (skip and id in special)], skip_special_tokens=False)
            print(json.dumps({"text": text, "plain": plain, "ids": ids, "decoded": decoded, "skip": skip}, separators=(",", ":")), file=file)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path(__file__).parent.parent / "text" / "tokenizers")
    parser.add_argument("--cases", type=int, default=30)
    parser.add_argument("--vocabulary", type=int, default=600)
    parser.add_argument("--every-character", action="store_true")
    parser.add_argument("--models", type=pathlib.Path, nargs="*", default=[])
    args = parser.parse_args()
    rng = random.Random(1)
    texts = ["", " ", " ".join(WORDS), "a".join(SPACES), *(random_text(rng) for _ in range(args.cases))]
    if args.every_character:
        common = [c for c in CHARACTERS if c < "\U00020000" and unicodedata.category(c) != "Co"] + CHARACTERS[0x1F800::61]
        texts += ["".join(f"a{c} {c}1" for c in common[start : start + 100]) for start in range(0, len(common), 100)]
    real = [(model.name, Tokenizer.from_file(str(model / "tokenizer.json"))) for model in args.models]
    for name, tokenizer in [*families(args.vocabulary), *real]:
        write(args.out / name, tokenizer, texts)


main()
