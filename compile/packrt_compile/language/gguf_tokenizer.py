"""Builds the tokenizer that a GGUF file describes."""

from typing import Any

import tokenizers
import transformers
from gguf import TokenType
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from ..errors import CompileError

_SPACE = "▁"
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _GAPS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(digits: int) -> str:
    return (
        rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_GAPS}"
    )


def _cased_words(digits: int, ending: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_GAPS}"


# A file only names how its text is cut into words. None stands for GPT-2's way.
_CUTS = {
    **dict.fromkeys(("gpt-2", "olmo", "smollm"), None),
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe", "smaug-bpe", "dbrx"), _words(3)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _words(1)),
    "tekken": _cased_words(1, ""),
    "gpt-4o": _cased_words(3, f"{_ENDINGS}?"),
}
_WHOLE_WORDS_FIRST = "llama3", "llama-v3", "llama-bpe", "tekken"
_ENDS_OF_TEXT = "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>"


def read(fields: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The tokenizer, if there is one, and the settings for generating."""

    def field(name: str, otherwise: Any = None) -> Any:
        return fields.get(f"tokenizer.ggml.{name}", otherwise)

    sampling = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
    sampling["repetition_penalty"] = "penalty_repeat"
    found = {name: fields.get(f"general.sampling.{key}") for name, key in sampling.items()}
    generation = {name: value for name, value in found.items() if value is not None}
    generation |= {"do_sample": "temperature" in generation, "bos_token_id": field("bos_token_id")}
    if (kind := field("model", "none")) in ("none", "no_vocab"):
        return None, generation
    tokens = field("tokens")
    kinds = field("token_type", [TokenType.NORMAL] * len(tokens))
    ids = {token: number for number, token in reversed([*enumerate(tokens)])}
    named = {name: field(f"{name}_token_id") for name in ("bos", "eos", "unknown")}
    begin, end, unknown = (None if n is None else tokens[n] for n in named.values())
    if kind == "gpt2":
        built = _of_bytes(ids, field("merges", []), field("pre", "none"))
    elif kind == "llama":
        built = _of_pieces(ids, field("scores"), kinds, unknown, field("add_space_prefix", True))
    else:
        raise CompileError(f"expected the tokenizer.ggml.model gpt2 or llama, got {kind}")
    added = TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED
    built.add_tokens(
        [
            tokenizers.AddedToken(token, normalized=False, special=its != TokenType.USER_DEFINED)
            for token, its in zip(tokens, kinds, strict=True)
            if its in added
        ]
    )
    if begin and field("add_bos_token", kind == "llama" or field("pre") in _WHOLE_WORDS_FIRST):
        first = {"id": "first", "ids": [ids[begin]], "tokens": [begin]}
        built.post_processor = processors.TemplateProcessing("first $A", None, [first])
    ends = [field(f"{name}_token_id") for name in ("eos", "eot", "eom")]
    ends += [ids[x] for x in _ENDS_OF_TEXT if x in ids and kinds[ids[x]] == TokenType.CONTROL]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=built,
        bos_token=begin,
        eos_token=end,
        chat_template=fields.get("tokenizer.chat_template"),
    )
    return tokenizer, generation | {"eos_token_id": ends}


def _of_bytes(ids: dict[str, int], merges: list[str], cut: str) -> Any:
    if cut not in _CUTS:
        raise CompileError(f"expected a tokenizer.ggml.pre of {', '.join(_CUTS)}, got {cut}")
    pairs = [tuple(merge.split(" ")) for merge in merges]
    built = tokenizers.Tokenizer(models.BPE(ids, pairs, ignore_merges=cut in _WHOLE_WORDS_FIRST))
    steps = [pre_tokenizers.Digits(individual_digits=True)] * (cut == "smollm")
    if pattern := _CUTS[cut]:
        steps.append(pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern))
    built.pre_tokenizer, built.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return built


def _of_pieces(
    ids: dict[str, int], scores: list[float], kinds: list[int], unknown: str | None, has_lead: bool
) -> Any:
    """SentencePiece joins the neighbours whose union has the best score."""
    plain = {token for token, number in ids.items() if kinds[number] == TokenType.NORMAL}
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(plain, key=lambda token: (-scores[ids[token]], ids[token]))
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    built, spaces = tokenizers.Tokenizer(model), normalizers.Replace(" ", _SPACE)
    built.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE)] * has_lead + [spaces])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    built.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * has_lead)
    return built
