"""Records in retrieval.json what sentence-transformers computes with an embedding model and a cross-encoder.

Usage: python retrieval.py
"""

import json
from pathlib import Path

from sentence_transformers import CrossEncoder, SentenceTransformer

QUERY = "How does a lighthouse warn ships?"
DOCUMENTS = [
    "Bread rises because yeast turns sugar into gas.",
    "A lighthouse warns ships of rocks with a strong, turning beam, and in fog with a horn.",
    "Le caf\u00e9 pr\u00e8s du phare ouvre \u00e0 7 h. \u706f\u53f0 \U0001f6a2",
    "Sailors once steered by the stars, and feared the coast at night.",
    # This is longer than either model takes, so it is truncated.
    "The keeper climbed the tower to light the lamp. " * 60,
]

if __name__ == "__main__":
    embeddings = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode([QUERY, *DOCUMENTS])
    scores = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2").predict([(QUERY, text) for text in DOCUMENTS])
    recorded = {
        "query": QUERY,
        "documents": DOCUMENTS,
        "embeddings": [[round(value, 4) for value in row] for row in embeddings.tolist()],
        "scores": [round(score, 4) for score in scores.tolist()],
    }
    Path(__file__).with_name("retrieval.json").write_text(json.dumps(recorded, separators=(",", ":")) + "\n")
