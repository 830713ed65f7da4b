"""Prints the tables of text/tokenizer/unicode_versions.hpp, by asking Hugging Face's `tokenizers` about each character.

Run it with a Python whose Unicode is that of the library's Oniguruma (3.14 has Unicode 16). The argument is a Python
with Unicode 14, as PCRE2 10.42 has (3.11).
"""

import itertools
import subprocess
import sys
import unicodedata

from tokenizers import Regex, normalizers, pre_tokenizers

CHARACTERS = [chr(code) for code in range(0x40000) if not 0xD800 <= code < 0xE000]


def ranges(characters, kind=lambda _: ""):
    for (_, name), run in itertools.groupby(enumerate(sorted(characters)), lambda e: (ord(e[1]) - e[0], kind(e[1]))):
        run = [ord(character) for _, character in run]
        yield f"{{0x{run[0]:X}, 0x{run[-1]:X}" + (f', "{name}"}}' if name else "}")


def matching(pattern):
    return set(CHARACTERS) - set(normalizers.Replace(Regex(pattern), "").normalize_str("".join(CHARACTERS)))


def is_unknown_to_normalizers(c):
    # A known mark moves before U+0345 or after U+0334, whose classes are the highest and the lowest.
    probe = f"a\u0345{c}\u0334"
    return normalizers.NFKD().normalize_str(probe) != unicodedata.normalize("NFKD", probe)


ask = "import unicodedata as u; assert u.unidata_version == '14.0.0'; print(*(u.category(chr(c)) for c in range(0x40000)))"
old = subprocess.check_output([sys.argv[1], "-c", ask], text=True).split()
for group in "LMNPS":
    assert matching(rf"\p{{{group}}}") == {c for c in CHARACTERS if unicodedata.category(c)[0] == group}, group
newer = [c for c in CHARACTERS if old[ord(c)] == "Cn" != unicodedata.category(c)]
print("newer_characters", ", ".join(ranges(newer, unicodedata.category)))

unknown = {c for c in CHARACTERS if (unicodedata.combining(c) or unicodedata.decomposition(c)) and is_unknown_to_normalizers(c)}
unknown |= {unicodedata.normalize("NFD", c)[0] for c in unknown}
print("never_normalized", ", ".join(ranges(unknown)))

unassigned = [c for c in CHARACTERS if unicodedata.category(c) == "Cn" and c < "\U00020000"]
pieces = pre_tokenizers.Digits(True).pre_tokenize_str("a".join(unassigned))
print("newest_digits", ", ".join(ranges(piece for piece, _ in pieces if len(piece) == 1 and piece != "a")))
