"""An agent that needs two tools, one after the other. With the argument `chat` it uses chat completions.

baton serve ibm-granite/granite-4.0-350m
pip install openai-agents && python examples/agent.py
"""

import asyncio
import os
import sys

from agents import (
    Agent,
    ModelSettings,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI


@function_tool
def find_city(person: str) -> str:
    """Find the city where a person lives."""
    print(f"find_city({person})")
    return {"Ada": "Oslo"}.get(person, "unknown")


@function_tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    print(f"get_weather({city})")
    return {"Oslo": "Snow, -7 degrees"}.get(city, "unknown")


async def main() -> None:
    # The SDK would otherwise send a trace of each run to OpenAI.
    set_tracing_disabled(True)
    url = os.environ.get("BATON_URL", "http://localhost:8000")
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key=os.environ.get("BATON_API_KEY", "none")) as client:
        api = OpenAIChatCompletionsModel if sys.argv[1:] == ["chat"] else OpenAIResponsesModel
        agent = Agent(
            name="Forecaster",
            model=api((await client.models.list()).data[0].id, client),
            model_settings=ModelSettings(temperature=0, max_tokens=64, parallel_tool_calls=False),
            tools=[find_city, get_weather],
        )
        result = await Runner.run(agent, "Find the city where Ada lives, then get the weather in that city.")
    print(result.final_output)


asyncio.run(main())
