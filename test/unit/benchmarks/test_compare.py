import json

import pytest
from aiohttp import web

from baton.compare import main
from unit.benchmarks.scripted import Scripted

# A reply is a list of steps, each a mapping of tokens to logprobs in which the first is chosen.
USUAL = [{1: -0.5, 2: -2.0}, {3: -1.0, 4: -1.1}, {5: -0.2, 6: -3.0}]


def serving(steps, **changes):
    """As SGLang answers through sglang-router."""
    tops = [[[logprob, token, None] for token, logprob in step.items()] for step in steps]
    info = {"prompt_tokens": 4, "output_token_logprobs": [top[0] for top in tops], "output_top_logprobs": tops}
    body = json.dumps({"text": "", "meta_info": info | {"input_token_logprobs": [[None, 9, None]]} | changes})
    return Scripted(lambda request: web.Response(body=body.encode(), content_type="application/octet-stream"))


@pytest.fixture
def against_usual(tmp_path):
    prompts, output = tmp_path / "prompts.jsonl", tmp_path / "results.json"
    prompts.write_text('"two\\nlines"\n')

    def run(other, *flags):
        with serving(USUAL).listening() as first, other.listening() as second:
            status = main([first, second, "--prompts", str(prompts), "--json", str(output), *flags])
        return status, json.loads(output.read_text()) if output.exists() else None

    return run


def test_drift_is_measured_on_the_common_prefix_only(against_usual, capsys):
    other = serving([{1: -0.52, 2: -2.0}, {4: -1.0, 3: -1.05}, {5: -9.0}])
    status, results = against_usual(other, "--api-key", "one", "--second-api-key", "two")
    assert (status, results["compared_tokens"], results["max_drift"]) == (0, 1, pytest.approx(0.02))
    expected = {"position": 1, "tokens": [3, 4], "margin": pytest.approx(0.1), "is_near_tie": True}
    assert results["prompts"][0]["divergence"] == expected
    assert [(key, body["text"]) for _, key, body in other.requests] == [("Bearer two", "two\nlines")]
    assert "near-tie at token 1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("other", "flags", "status"),
    [
        (serving(USUAL), ["--threshold", "0", "--mean-threshold", "0"], 0),
        (serving(USUAL, prompt_tokens=5), [], 1),
        (serving([*USUAL[:2], {5: -0.5}]), ["--mean-threshold", "1"], 1),
        (serving([*USUAL[:2], {5: -0.5}]), ["--threshold", "0.31"], 1),
        (serving([*USUAL[:2], {5: -0.5}]), ["--threshold", "0.31", "--mean-threshold", "0.11"], 0),
        (serving([USUAL[0], {4: -1.0, 3: -1.3}]), [], 1),  # a tie on the first server alone
        (serving([{2: -0.5, 1: -0.51}]), [], 1),  # on the second alone
        (serving([USUAL[0], {4: -1.0, 3: None}]), [], 1),
        (serving([USUAL[0], {7: -1.0, 3: -1.0}]), [], 1),  # the first never thought of 7
        (serving([USUAL[0], {4: -1.0, 3: -1.0}], output_top_logprobs=None), [], 1),
        (serving(USUAL[:2]), [], 1),
    ],
)
def test_the_verdict(against_usual, other, flags, status):
    found, results = against_usual(other, *flags)
    assert (found, results["agree"]) == (status, status == 0)


@pytest.mark.parametrize(
    ("other", "said"),
    [
        (Scripted(lambda body: web.Response(status=404)), "status 404"),
        (Scripted(lambda body: web.Response(text="hello")), "no usable logprobs"),
        (serving([{1: None}]), "no usable logprobs"),
        (serving([]), "no whole reply"),
        (serving(USUAL, finish_reason={"type": "abort"}), "no whole reply"),
    ],
)
def test_a_server_that_fails_gets_no_verdict(against_usual, other, said, capsys):
    assert against_usual(other) == (2, None)
    assert said in capsys.readouterr().err
