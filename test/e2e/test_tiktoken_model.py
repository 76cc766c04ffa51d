"""A folder with Kimi's tokenizer files, served through a hand-off behind the gateway."""

import re
import shutil

import pytest

from support.kimi_vocabulary import NAMED, SIZE, trained_tokens, write_vocabulary
from support.oracle import oracle_for
from support.servers import Gateway, Worker, running

TEMPLATE = "{{ bos_token }}{{ messages[0].content }}<|im_end|><think>"
TEXT = "The 中文 isn't  1234567\r\n"


@pytest.mark.stage("integration")
def test_text_chats_and_grammars_need_none_of_the_folders_code(checkpoint, tmp_path):
    model = checkpoint(vocab_size=SIZE, eos_token_id=NAMED["<|im_end|>"])
    folder = shutil.copytree(model, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*", "*.jinja"))
    theirs = write_vocabulary(folder, trained_tokens(), chat_template=TEMPLATE)
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('the code of the hub has run')")
    prefill, decode = Worker(folder, "prefill"), Worker(folder, "decode")
    with running(prefill, decode, Gateway([prefill], [decode])) as (_, _, gateway):
        gateway.wait_for_workers()
        sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True, "skip_special_tokens": False}
        result = gateway.generate({"text": TEXT, "sampling_params": sampling, "return_logprob": True})
        oracle_for(model).check_result(theirs.encode(TEXT), result, 8)
        assert result["text"] == theirs.decode(result["output_ids"])

        chat = {"messages": [{"role": "user", "content": TEXT}], "regex": "中文[0-9]{4}", "max_tokens": 16}
        reply = gateway.post("/v1/chat/completions", chat).json()
        assert re.fullmatch(chat["regex"], reply["choices"][0]["message"]["content"])
        prompt = theirs.encode(f"[BOS]{TEXT}<|im_end|><think>", allowed_special="all")
        assert reply["usage"]["prompt_tokens"] == len(prompt)
