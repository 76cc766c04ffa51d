"""Runs in LiteLLM's environment: a tool call through each API, whole and streamed. Prints the calls, as JSON."""

import json
import sys

import litellm

url, extra = sys.argv[1], json.loads(sys.argv[2])
litellm.telemetry = False
messages = [{"role": "user", "content": "How is it?"}]
function = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
calls = []
for model, base in (("openai/tiny", f"{url}/v1"), ("openai/responses/tiny", f"{url}/v1"), ("anthropic/tiny", url)):
    fields = {"model": model, "api_base": base, "api_key": "none", "messages": messages, "max_tokens": 99}
    fields |= {"tools": [{"type": "function", "function": function}]}
    fields |= extra if model.startswith("anthropic") else {"extra_body": extra}
    whole = litellm.completion(**fields)
    streamed = litellm.stream_chunk_builder(list(litellm.completion(**fields, stream=True)), messages)
    calls += [reply.choices[-1].message.tool_calls[0].function for reply in (whole, streamed)]
print(json.dumps([[call.name, json.loads(call.arguments)] for call in calls]))
