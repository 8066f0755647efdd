"""A chat program's settings, in Python and the command, against Transformers."""

import asyncio
import json
import os
import subprocess
import threading

import pytest
import torch
import transformers

import packrt
import packrt_compile

from language import logits_of, make, save

TEMPLATE = """{% if tools %}{{ tools | tojson }}{% endif %}{{ mood }}
{%- for m in messages %}<|start|>{{ m.role }}
{% if m.content is string %}{{ m.content | trim }}{% elif m.content %}
{%- for part in m.content %}({{ part['text'] }}){% endfor %}{% endif %}
{{- m.tool_calls | tojson if m.tool_calls }}{{ m.tool_call_id }}<|end|>{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Été <b>"}}]
CALL = {"name": "weather", "arguments": {"town": "Nice", "days": 2}}
PROMPT = [5, 60, 7, 60]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder, theirs = tmp_path_factory.mktemp("chat"), make("llama", max_position_embeddings=512)
    (save(theirs, folder) / "chat_template.jinja").write_text(TEMPLATE)
    packrt_compile.compile(folder / "source", folder / "out", check=False)
    return packrt.LanguageModel(folder / "out"), theirs, folder


def run(generation):
    list(generation)
    return generation


def test_tools_go_round(both):
    ours, tokenizer = both[0], transformers.AutoTokenizer.from_pretrained(both[2] / "source")
    chat = [{"role": "user", "content": [{"type": "text", "text": x} for x in ("Is it ", "hot?")]}]
    said = f"<tool_call>{json.dumps(CALL)}</tool_call>"
    reply = run(ours.generate(chat, tools=TOOLS, grammar=f"start: {json.dumps(said)}"))
    [call] = reply.tool_calls
    assert call["function"] == CALL
    chat += [reply.message, {"role": "tool", "tool_call_id": call["id"], "content": "30"}]
    chat += [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "assistant", "content": "It is "},
    ]
    for continues in (False, True):
        options = {"tools": TOOLS, "continue_final_message": continues}
        want = tokenizer.apply_chat_template(
            chat, add_generation_prompt=not continues, mood="calm", **options
        )
        assert ours.encode(chat, variables={"mood": "calm"}, **options) == want["input_ids"]
    continued = ours.generate(chat[-1:], continue_final_message=True, regex="hot")
    assert run(continued).message == {"role": "assistant", "content": "It is hot"}
    assert ours.encode("Hi", tools=[{"name": "<|end|>"}]).count(1) == 1
    with pytest.raises(TypeError, match="part of the type text"):
        ours.encode([{"role": "user", "content": [{"type": "image"}]}])


def test_log_probabilities(both):
    ours, theirs, _ = both
    reply = ours.generate(PROMPT, max_tokens=12, temperature=1.5, seed=1, logprobs=3)
    pieces = list(reply)
    tokens, logprobs, top = (
        [x for p in pieces for x in getattr(p, name)]
        for name in ("tokens", "logprobs", "top_logprobs")
    )
    want = torch.tensor(logits_of(theirs, PROMPT + tokens)[len(PROMPT) - 1 : -1]).log_softmax(1)
    assert tokens == reply.tokens and [[*x] for x in top] == want.topk(3).indices.tolist()
    assert logprobs == pytest.approx(want[range(len(tokens)), tokens].tolist(), abs=1e-3)


def test_penalties_and_bias(both):
    ours, theirs, _ = both
    settings = {"frequency_penalty": 0.7, "presence_penalty": -3, "logit_bias": {1: -99, 9: 4}}
    tokens = run(ours.generate(PROMPT, max_tokens=30, **settings)).tokens
    for at, logits in enumerate(torch.tensor(logits_of(theirs, PROMPT + tokens)[3:-1])):
        counts = torch.bincount(torch.tensor(tokens[:at], dtype=int), minlength=len(logits))
        logits[[1, 9]] += torch.tensor([-99, 4])
        assert (logits - 0.7 * counts + 3 * (counts > 0)).argmax() == tokens[at]


@pytest.mark.parametrize("top_p", [1.0, 0.9])
def test_min_p(both, top_p):
    ours, theirs, _ = both
    logits = torch.tensor(logits_of(theirs, PROMPT)[-1:])
    for warper in (transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(0.3)):
        logits = warper(None, logits)
    replies = (
        ours.generate(PROMPT, max_tokens=1, min_p=0.3, top_p=top_p, seed=n) for n in range(400)
    )
    assert {run(x).tokens[0] for x in replies} == {*logits[0].isfinite().nonzero().ravel().tolist()}


def test_async_and_closing_from_another_thread(both):
    ours, started, closed = both[0], threading.Event(), threading.Event()

    async def read():
        return [piece async for piece in ours.generate(PROMPT, max_tokens=9)]

    async def several():
        return await asyncio.gather(read(), read())

    assert asyncio.run(several()) == [list(ours.generate(PROMPT, max_tokens=9))] * 2
    reply = ours.generate(PROMPT, adjust_logits=lambda *_: (started.set(), closed.wait(), None)[2])
    (reader := threading.Thread(target=list, args=[reply])).start()
    started.wait()
    reply.close()
    closed.set()
    reader.join()
    assert (len(reply.tokens), reply.finish, ours._usage()["pages"]) == (1, None, 0)


def test_a_long_chat_warns(both):
    chat = [{"role": role, "content": "x" * 50} for role in ["user", "assistant"] * 9 + ["user"]]
    with pytest.warns(UserWarning, match="oldest 14 messages"):
        assert both[0].generate(chat).dropped_messages == 14


def test_the_command(both, tmp_path):
    def generate(*words, turns=""):
        command = [os.environ["PACKRT_TEST_COMMAND"], "generate", both[2] / "out", "--json", *words]
        done = subprocess.run(command, input=turns, capture_output=True, text=True, check=True)
        return [*map(json.loads, done.stdout.splitlines())], done.stderr

    (tmp_path / "tools.json").write_text(json.dumps(TOOLS), encoding="utf-8-sig")
    schema = json.dumps({"const": CALL})
    [reply], _ = generate(
        "Hi", "--tools", tmp_path / "tools.json", "--json-schema", schema, "--logprobs=1"
    )
    assert reply["message"]["tool_calls"][0]["function"] == CALL
    assert len(reply["logprobs"]) == len(reply["tokens"])
    chat = json.dumps([{"role": "assistant", "content": "It"}])
    [reply], _ = generate("--messages", chat, "--continue", "--regex", " is", "--min-p=0.1")
    assert reply["message"]["content"] == "It is"
    replies, said = generate("--cache-tokens=100", "--max-tokens=5", turns="the dog\n" * 9)
    assert len(replies) == 9 and replies[-1]["dropped_messages"] > 0 and "left out" in said
