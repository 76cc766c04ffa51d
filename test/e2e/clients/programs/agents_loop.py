"""Runs in the Agents SDK's environment: one tool loop whole, and one streamed. Prints what happened, as JSON."""

import asyncio
import json
import sys

from agents import Agent, ModelSettings, Runner, function_tool, set_tracing_disabled

cities = []


@function_tool
def weather(city: str) -> str:
    """Tells the weather."""
    cities.append(city)
    return "cold"


async def main(extra):
    set_tracing_disabled(True)
    agent = Agent("Forecaster", instructions="Be brief.", model="tiny", tools=[weather])
    agent.model_settings = ModelSettings(extra_body=extra)
    whole = await Runner.run(agent, "How is it?")
    streamed = Runner.run_streamed(agent, "And now?", auto_previous_response_id=True)
    async for _ in streamed.stream_events():
        pass
    print(json.dumps({"cities": cities, "answers": [whole.final_output, streamed.final_output]}))


asyncio.run(main(json.loads(sys.argv[1])))
