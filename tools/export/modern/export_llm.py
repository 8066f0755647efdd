"""A tiny chat model with random weights, from packrt-compile, for any x86-64 processor -> chat/.

`greedy.json` beside it has prompts, with the tokens and the replies that Transformers gives.
"""

import json
import tempfile

import tokenizers
import torch
import transformers

import packrt_compile

from common import OUT, TARGET, strip

TEXT = "the cat and the dog sat in the café, and then the rain came; été, über, 日本"
TEMPLATE = """\
{% for message in messages %}
    {% if message.role not in ["system", "user", "assistant"] %}
        {{ raise_exception("no such role: " + message.role) }}
    {% endif %}
{{ bos_token + message.role }}
{{ message.content.strip() + eos_token }}
{% endfor %}
{% if add_generation_prompt %}
{{ bos_token }}assistant
{% endif %}"""
CHATS = [
    [("user", "What is the capital of France?")],
    [("system", "Be brief."), ("user", " été \n"), ("assistant", "Summer."), ("user", "日本?")],
]


def make_tokenizer() -> transformers.PreTrainedTokenizerFast:
    bytes_first = tokenizers.ByteLevelBPETokenizer()
    bytes_first.train_from_iterator([TEXT], 290, 1, False, ["<|start|>", "<|end|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(bytes_first.to_str()),
        bos_token="<|start|>",
        eos_token="<|end|>",
        chat_template=TEMPLATE,
    )


def make_model(vocabulary: int, width: int) -> transformers.LlamaForCausalLM:
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=256,
        initializer_range=0.3,
        bos_token_id=0,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).eval()


def main() -> None:
    tokenizer = make_tokenizer()
    model = make_model(len(tokenizer), 32)
    with tempfile.TemporaryDirectory() as source:
        model.save_pretrained(source)
        tokenizer.save_pretrained(source)
        # The check would leave the library mapped, and `strip` rewrites it.
        packrt_compile.compile(source, OUT / "chat", target=TARGET, check=False)
    strip(OUT / "chat/model.so")

    cases = []
    for chat in CHATS:
        messages = [{"role": role, "content": content} for role, content in chat]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        case = {"chat": chat, "prompt": prompt}
        for name, penalty in (("tokens", 1.0), ("penalized", 1.5)):
            made = model.generate(
                torch.tensor([prompt]), max_new_tokens=40, repetition_penalty=penalty
            )
            case[name] = made[0, len(prompt) :].tolist()
        cases.append({**case, "text": tokenizer.decode(case["tokens"], skip_special_tokens=True)})
    (OUT / "greedy.json").write_text(json.dumps(cases) + "\n")


if __name__ == "__main__":
    main()
