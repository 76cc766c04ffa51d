"""lm-eval's `local-completions` scores each sample as its own transformers back end does."""

import json

import pytest

from support.servers import ROUTERS, running

pytestmark = [pytest.mark.stage("integration"), pytest.mark.timeout(900)]

CLIENT = "lm-eval"
# The shared opening fills several pages, so that all but the first samples meet a cached prefix.
QUESTIONS = [
    f"Do these sums in your head, one after the other.\n{a} + {b} =" for a in range(2, 8) for b in (3, 41, 500)
]
NEW_TOKENS = 24
STOPS = ["M", "a+", "-)!"]  # which this model writes now and then

# sglang-router refuses token ids, and does not label replies with logprobs as JSON, which concurrent requests need.
CLIENT_OPTIONS = {"gateway": {"num_concurrent": 3}, "sglang-router": {"tokenized_requests": False}}

TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": STOPS, "max_gen_toks": NEW_TOKENS, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def document(oracle, number, question):
    """A random model would score nothing, so half of the answers are its own."""
    reply = oracle.greedy(oracle.tokenizer.encode(question), NEW_TOKENS)
    first, text = (oracle.tokenizer.decode(tokens, skip_special_tokens=True) for tokens in (reply[:1], reply))
    return {
        "question": question,
        "choices": [first or "?", " 5", " hello there", " café"],
        "right": number % 2,
        "answer": "no" if number % 2 else min((text.partition(stop)[0] for stop in STOPS), key=len),
    }


@pytest.fixture(scope="module")
def evaluate(tool, shared_pair, tmp_path_factory):
    """Gives the function that runs both tasks on a back end, and returns the samples of each."""
    tasks = tmp_path_factory.mktemp("tasks")
    documents = [document(shared_pair.oracle, *item) for item in enumerate(QUESTIONS)]
    (data := tasks / "sums.jsonl").write_text("\n".join(map(json.dumps, documents)))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    common |= {"doc_to_text": "question", "target_delimiter": ""}
    for name, task in TASKS.items():
        (tasks / f"{name}.yaml").write_text(json.dumps({"task": name, **common, **task}))

    def run(back_end, batch_size, **options):
        home = tmp_path_factory.mktemp(back_end)
        model = ["--model", back_end, "--model_args", ",".join(f"{name}={value}" for name, value in options.items())]
        work = ["--tasks", ",".join(TASKS), "--include_path", tasks, "--batch_size", batch_size, "--device", "cpu"]
        tool.run("lm-eval", "run", *model, *work, "--log_samples", "--output_path", "results", home=home)
        return {name: samples(home, name) for name in TASKS}

    return run


def samples(folder, task):
    (path,) = folder.rglob(f"samples_{task}_*.jsonl")
    return sorted(map(json.loads, path.read_bytes().splitlines()), key=lambda sample: sample["doc_id"])


def likelihoods(results):
    return [float(value) for sample in results["choose"] for value, _ in sample["filtered_resps"]]


def verdicts(results):
    return {
        "is_greedy": [is_greedy for sample in results["choose"] for _, is_greedy in sample["filtered_resps"]],
        "text": [text for sample in results["write"] for text in sample["filtered_resps"]],
        "acc": [sample["acc"] for sample in results["choose"]],
        "exact_match": [sample["exact_match"] for sample in results["write"]],
    }


@pytest.fixture(scope="module")
def expected(evaluate, shared_pair):
    results = evaluate("hf", 1, pretrained=shared_pair.model, dtype="float32")
    assert all(len(set(values)) > 1 for values in verdicts(results).values()), "the tasks tell no samples apart"
    return results


@pytest.mark.parametrize("name", ROUTERS)
def test_every_sample_scores_as_with_transformers(evaluate, expected, pair, name):
    with running(ROUTERS[name]([pair.prefill], [pair.decode])) as router:
        options = {"model": "tiny", "base_url": f"{router.url}/v1/completions", "tokenizer": pair.model}
        results = evaluate("local-completions", 4, max_retries=1, **options, **CLIENT_OPTIONS[name])
    assert likelihoods(results) == pytest.approx(likelihoods(expected), abs=1e-3)
    assert verdicts(results) == verdicts(expected)
