"""Measure how many schemas of a corpus are accepted, and validate answers sampled under them.

    python crates/text/tests/check_schemas.py --sample 2000 jsonschemabench/data

Each folder in the corpus is a set of .json files. The sampling is a test of the text crate, which `cargo test` builds.
Exits with 1 if an answer is invalid or meets a dead end.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import jsonschema
from referencing.exceptions import Unresolvable

SAMPLER = "cargo test -q --workspace --test suite --"


def number(text: str) -> Decimal | int | float:
    """Exact, so that 0.07 is a multiple of 0.01. An exponent may be too large for that."""
    if "e" in text.lower() and len(re.split("[eE]", text)[1].lstrip("+-")) > 2:
        return float(text)
    return Decimal(text)


def as_in_javascript(pattern: str, text: str, search: Any = re.search) -> Any:
    r"""There, `\d` and `\w` are ASCII, and `$` does not match before a last new line."""
    parts = re.findall(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|.", pattern, re.DOTALL)
    spelled = {"$": r"\Z", r"\s": r"(?u:\s)", r"\S": r"(?u:\S)"}
    return search("".join(spelled.get(part, part) for part in parts), text, re.ASCII)


def faults(schema_text: str, answers: list[dict[str, Any]], counts: Counter[str]) -> Iterator[str]:
    schema = json.loads(schema_text, parse_float=number)
    validator = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)(schema)
    for answer in answers:
        if "Err" in answer:
            counts["dead ends"] += 1
            yield f"dead end: {answer['Err']}"
        elif answer["Ok"] is None:
            counts["unfinished"] += 1
        else:
            try:
                error = next(validator.iter_errors(json.loads(answer["Ok"], parse_float=number)), None)
            except (re.error, ArithmeticError, TypeError, AttributeError, RecursionError, Unresolvable) as failure:
                # The package cannot read the schema, or cannot compare the number.
                counts[f"not checked ({type(failure).__name__})"] += 1
                continue
            counts["invalid" if error else "valid"] += 1
            if error:
                yield f"invalid at {error.json_path}: {error.message[:300]}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--sample", type=int, help="how many schemas to draw [default: all]")
    parser.add_argument("--answers", type=int, default=9, help="how many answers to sample under each")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--sampler", default=SAMPLER, help="the command that runs the text crate's tests")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the schemas and the answers")
    args = parser.parse_args()
    files = sorted(args.corpus.glob("*/*.json"))
    files = random.Random(args.seed).sample(files, args.sample or len(files))
    schemas = [json.dumps(json.loads(file.read_bytes())) for file in files]

    with tempfile.TemporaryDirectory() as temporary:
        folder = (args.keep or Path(temporary)).resolve()
        paths = {"BATON_TEST_SCHEMAS": folder / "schemas.jsonl", "BATON_TEST_ANSWERS": folder / "answers.jsonl"}
        paths["BATON_TEST_SCHEMAS"].write_text("\n".join(schemas))
        environment = os.environ | {name: str(path) for name, path in paths.items()}
        environment["BATON_TEST_ANSWER_COUNT"] = str(args.answers)
        subprocess.run([*args.sampler.split(), "--ignored", "corpus::"], env=environment, check=True)
        results = [json.loads(line) for line in paths["BATON_TEST_ANSWERS"].read_bytes().splitlines()]

    re.search = as_in_javascript  # type: ignore[assignment]
    totals, accepted, counts = Counter[str](), Counter[str](), Counter[str]()
    for file, schema, result in zip(files, schemas, results, strict=True):
        totals[file.parent.name] += 1
        accepted[file.parent.name] += "Ok" in result["grammar"]
        if "Err" in result["grammar"]:
            print(f"{file}: refused: {result['grammar']['Err']}")
        for fault in list(faults(schema, result["answers"], counts))[:1]:
            print(f"{file}: {fault!r}")
    for name, total in sorted(totals.items()):
        print(f"{name:20} {accepted[name]:5} of {total:5} {accepted[name] / total:7.1%}")
    print(f"accepted: {accepted.total() / totals.total():.1%} of {totals.total()}; answers: {dict(counts)}")
    return 1 if counts["invalid"] or counts["dead ends"] else 0


if __name__ == "__main__":
    sys.exit(main())
