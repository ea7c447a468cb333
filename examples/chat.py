"""Streams two turns of a chat, and shows that the second reuses the first from the cache.

baton serve HuggingFaceTB/SmolLM2-135M-Instruct
pip install openai && python examples/chat.py
"""

import os

from openai import OpenAI
from openai.types.chat import ChatCompletionMessageParam

url = os.environ.get("BATON_URL", "http://localhost:8000")
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("BATON_API_KEY", "none"))
model = client.models.list().data[0].id

messages: list[ChatCompletionMessageParam] = []
for question in ["What is the capital of France?", "What is the capital of Italy?"]:
    print(f"> {question}")
    messages.append({"role": "user", "content": question})
    stream = client.chat.completions.create(
        model=model,
        messages=messages,
        temperature=0,
        max_completion_tokens=12,
        stream=True,
        stream_options={"include_usage": True},
    )
    answer = ""
    for chunk in stream:
        if chunk.choices and (text := chunk.choices[0].delta.content):
            answer += text
            print(text, end="", flush=True)
        if chunk.usage and (details := chunk.usage.prompt_tokens_details):
            print(f"\n({details.cached_tokens} of {chunk.usage.prompt_tokens} prompt tokens were cached)")
    messages.append({"role": "assistant", "content": answer})
