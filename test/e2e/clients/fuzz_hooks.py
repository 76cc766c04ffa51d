"""Runs inside schemathesis. Keeps its requests to the test's own ports and folders, and the workers able to answer."""

import contextlib
import json
import os
import re
from pathlib import Path

import requests
import schemathesis

SETUP = json.loads(os.environ["FUZZ_SETUP"])
# A field with such a name is dropped unless the test pins it, so a new one is safe from the start.
PLACE = re.compile("host|addr|port|ur[il]|path|dir|file|folder|endpoint|bootstrap")
# These may leave a worker still, slow, or unlike its peer.
UNSETTLING = re.compile("/(pause|release|update_weight|start_profile)")
TEXT = "hello there"
PROMPTS = {
    "/generate": {"text": TEXT},
    "/v1/completions": {"prompt": TEXT},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": TEXT}]},
    "/v1/responses": {"input": TEXT},
    "/v1/messages": {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 2},
}


def without_places(value):
    if isinstance(value, dict):
        return {name: without_places(item) for name, item in value.items() if not PLACE.search(str(name))}
    return list(map(without_places, value)) if isinstance(value, list) else value


def without_blanks(value):
    if isinstance(value, dict):
        return {name: without_blanks(item) for name, item in value.items() if item not in ("", [])}
    return list(map(without_blanks, value)) if isinstance(value, list) else value


def with_a_prompt(body, path):
    """Most cases vary one field and leave the rest blank, so they would be refused before that field is used."""
    if path not in PROMPTS or any(map(body.get, ("input_ids", *PROMPTS[path]))):
        return body
    return without_blanks(body) | PROMPTS[path]


@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, bytes):
        with contextlib.suppress(ValueError):
            case.body = json.loads(case.body)
    case.query, case.body = without_places(case.query), without_places(case.body)
    if isinstance(case.body, dict):
        case.body = with_a_prompt(case.body, case.path) | SETUP["pinned"].get(case.path, {})
    if case.method.upper() == "DELETE" and (case.path_parameters or {}).get("worker_id") in SETUP["kept_workers"]:
        case.path_parameters = {"worker_id": "another"}


@schemathesis.hook
def after_call(context, case, response):
    with Path(SETUP["journal"]).open("a") as journal:
        print(response.status_code, case.path, file=journal)
    if response.status_code == 200 and UNSETTLING.match(case.path):
        for url, body in SETUP["recovery"]:
            requests.post(url, json=body, timeout=60).raise_for_status()
