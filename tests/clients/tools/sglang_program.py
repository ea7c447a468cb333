"""python sglang_program.py URL

Runs a program in SGLang's frontend language against a router that serves a SmolLM2 model.
"""

import re
import sys
from typing import Any

import sglang as sgl

COUNTRIES = {"France": "Paris", "Italy": "Rome"}


@sgl.function
def quiz(s: Any) -> None:
    s += "A geography quiz.\n"
    forks = s.fork(len(COUNTRIES))
    for fork, country in zip(forks, COUNTRIES, strict=True):
        fork += f"The capital of {country} is" + sgl.select("capital", choices=[" Oslo", " Paris", " Rome"])
        fork += ". It was founded in the year " + sgl.gen("year", regex=r"[0-9]{3,4}", temperature=0)
    forks.join()
    for fork, capital in zip(forks, COUNTRIES.values(), strict=True):
        assert fork["capital"] == f" {capital}" and re.fullmatch(r"[0-9]{3,4}", fork["year"]), fork.text()
        s += f"{capital}: {fork['year']}\n"
    s += "The capital of Spain is" + sgl.gen("last", max_tokens=8, stop=".", temperature=0)


def main() -> None:
    sgl.set_default_backend(sgl.RuntimeEndpoint(sys.argv[1]))
    whole = quiz.run()
    assert "Madrid" in whole["last"], whole.text()
    assert "".join(quiz.run(stream=True).text_iter()) == whole.text()
    print(whole.text())


if __name__ == "__main__":
    main()
