"""The right answer, from transformers."""

import functools
import random

import pytest
import torch
import transformers


@functools.cache
def oracle_for(folder, kind=None):
    return (kind or Oracle)(folder)


def random_prompt(length, seed=0, vocab_size=256):
    generator = random.Random(f"{length}/{seed}")
    return [generator.randrange(vocab_size) for _ in range(length)]


def as_reply(prompt, result):
    """A reply of `/generate` as (prompt, tokens, logprobs)."""
    return prompt, result["output_ids"], [value for value, _, _ in result["meta_info"]["output_token_logprobs"]]


class Oracle:
    def __init__(self, folder):
        is_causal = type(transformers.AutoConfig.from_pretrained(folder)) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        auto_model = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
        self.model, report = auto_model.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
        assert not report["missing_keys"], "transformers left these at their random start"
        # AutoTokenizer would put its own idea of the pre-tokenizer in place of the one in tokenizer.json.
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)

    @torch.inference_mode()
    def logits(self, prompt, reply):
        """One row for each token of the reply."""
        return self.model(torch.tensor([[*prompt, *reply[:-1]]])).logits[0, len(prompt) - 1 :]

    def greedy(self, prompt, new_tokens):
        return self.model.generate(torch.tensor([prompt]), max_new_tokens=new_tokens, do_sample=False)[
            0, len(prompt) :
        ].tolist()

    def check_greedy(self, prompt, reply, logprobs, tolerance=2e-4):
        """Each token is the likeliest after those before it, and has the right logprob. Only a near-tie may differ."""
        expected = self.logits(prompt, reply).log_softmax(-1)
        chosen = expected[range(len(reply)), reply]
        assert (expected.amax(-1) - chosen).max() <= tolerance, f"{reply} is not {expected.argmax(-1).tolist()}"
        assert logprobs == pytest.approx(chosen.tolist(), abs=tolerance), f"{logprobs} are not {chosen.tolist()}"

    def check_sampled(self, prompt, reply, logprobs, tolerance=2e-4):
        assert max(self.errors(prompt, reply, logprobs)) <= tolerance

    def errors(self, prompt, reply, logprobs):
        expected = self.logits(prompt, reply).log_softmax(-1)[range(len(reply)), reply]
        return (expected - torch.tensor(logprobs)).abs().nan_to_num(torch.inf).tolist()

    def check_result(self, prompt, result, new_tokens, tolerance=2e-4):
        """The same for a reply of `/generate`."""
        assert len(result["output_ids"]) == new_tokens
        entries = result["meta_info"]["output_token_logprobs"]
        assert [token for _, token, _ in entries] == result["output_ids"]
        self.check_greedy(prompt, result["output_ids"], [value for value, _, _ in entries], tolerance)
