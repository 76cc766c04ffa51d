"""`baton.Engine`."""

import asyncio
import json
import subprocess
import sys

import psutil
import pytest

import baton
from support.oracle import oracle_for, random_prompt
from support.servers import greedy, in_parallel, wait_until


@pytest.fixture(scope="module")
def engine(checkpoint):
    with baton.Engine(checkpoint(), device="cpu", max_total_tokens=2048) as engine:
        yield engine


def test_it_generates_from_any_thread(engine, checkpoint):
    prompts = [random_prompt(length) for length in (3, 20, 50)]
    for prompt, result in zip(prompts, in_parallel(lambda p: engine.generate(**greedy(p, 6)), prompts), strict=True):
        oracle_for(checkpoint()).check_result(prompt, result, 6)


def test_streams_and_coroutines_give_the_same_text(engine):
    async def both():
        stream = await engine.async_generate("hello", params, stream=True)
        return [(await engine.async_generate("hello", params))["text"], [event["text"] async for event in stream][-1]]

    params = {"sampling_seed": 1, "max_new_tokens": 9}
    (whole, _), events = (
        engine.generate(["hello", "world"], params),
        list(engine.generate("hello", params, stream=True)),
    )
    assert [events[-1]["text"], *asyncio.run(both())] == [whole["text"]] * 3


def test_a_chat_is_transformers_reply_alone_in_a_batch_and_as_a_stream(engine, checkpoint):
    oracle, fields = oracle_for(checkpoint()), {"temperature": 0, "max_tokens": 7, "logprobs": True}
    chats = [[{"role": "user", "content": text}] for text in ("hello", "How is the weather?")]
    prompts = [oracle.tokenizer.apply_chat_template(c, add_generation_prompt=True, return_dict=False) for c in chats]
    texts = [oracle.tokenizer.decode(oracle.greedy(prompt, 7), skip_special_tokens=True) for prompt in prompts]
    replies = [*engine.chat(chats, **fields), engine.chat(chats[0], **fields)]
    replies.append(asyncio.run(engine.async_chat(chats[1], **fields)))
    assert [reply["choices"][0]["message"]["content"] for reply in replies] == texts * 2
    chunks = list(engine.chat(chats[0], stream=True, **fields))
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == texts[0]
    assert json.loads(json.dumps([replies, chunks])) == [replies, chunks]


def test_a_dropped_stream_ends_its_request(engine):
    stream = engine.generate(stream=True, **greedy([1, 2], 500, n=200))
    next(stream)
    assert not engine.flush_cache()
    del stream
    wait_until(engine.flush_cache, 2)


def test_mistakes_raise(engine, checkpoint):
    with pytest.raises(baton.RequestError, match="context length"):
        engine.generate("x", {"max_new_tokens": 600})
    children = psutil.Process().children()
    with pytest.raises(baton.StartupError, match="--context-length"):
        baton.Engine(checkpoint(), context_length=9999, device="cpu")
    assert psutil.Process().children() == children


def test_it_needs_neither_a_web_framework_nor_torch_in_the_callers_process(checkpoint):
    script = f"""
import sys
sys.modules.update(fastapi=None, starlette=None, uvicorn=None, aiohttp=None, torch=None)
import baton
engine = baton.Engine({str(checkpoint())!r}, device="cpu")
print(len(engine.generate("hello", dict(max_new_tokens=3, ignore_eos=True))["output_ids"]))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (result.stdout, result.stderr, result.returncode) == ("3\n", "", 0)
