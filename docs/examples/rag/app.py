"""A small RAG app: it retrieves the passages that share most words with a question, and answers."""

import re
from pathlib import Path

from evals_workers.models import ask

PASSAGES = Path(__file__).with_name("handbook.txt").read_text(encoding="utf-8").splitlines()


def list_words(text: str) -> set[str]:
    return set(re.findall(r"\w{4,}", text.lower()))


def retrieve_passages(question: str, count: int) -> list[str]:
    words = list_words(question)
    return sorted(PASSAGES, key=lambda passage: -len(words & list_words(passage)))[:count]


async def answer_question(input: str, *, provider: str, model: str, passage_count: int = 2):
    passages = retrieve_passages(input, passage_count)
    prompt = "\n".join(["Answer from these passages only.", *passages, f"Question: {input}"])
    reply = await ask(prompt, provider=provider, model=model)
    return {"answer": reply.text, "contexts": passages}
