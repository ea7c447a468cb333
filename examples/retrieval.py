"""Finds the passages nearest to a question by their embeddings, and has the server rerank those.

baton serve sentence-transformers/all-MiniLM-L6-v2
pip install openai && python examples/retrieval.py
"""

import os

from openai import OpenAI

PASSAGES = [
    "Oslo is the capital of Norway.",
    "Bread rises because yeast gives off carbon dioxide.",
    "The Moon's gravity causes the tides.",
    "An oven for bread should be very hot.",
]
QUESTION = "Why does dough grow before it is baked?"

url = os.environ.get("BATON_URL", "http://localhost:8000")
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("BATON_API_KEY", "none"))
model = client.models.list().data[0].id

question, *passages = (row.embedding for row in client.embeddings.create(model=model, input=[QUESTION, *PASSAGES]).data)
# This model's embeddings have unit length, so their dot product is their cosine.
cosines = [sum(a * b for a, b in zip(question, passage, strict=True)) for passage in passages]
nearest = [text for _, text in sorted(zip(cosines, PASSAGES, strict=True), reverse=True)[:2]]

# If the cluster also serves a cross-encoder, name it here for a better order.
ranked = client.post("/rerank", body={"model": model, "query": QUESTION, "documents": nearest}, cast_to=dict[str, list])
for result in ranked["results"]:
    print(f"{result['relevance_score']:.2f} {nearest[result['index']]}")
