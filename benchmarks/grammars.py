"""What a JSON schema costs, beside the same prompts with no constraint."""

import collections
import json
from typing import Annotated, Any

import jsonschema
import typer

import tts_jax
from benchmarks import tables
from benchmarks.tables import Positive, Rows
from tts_jax.options import DEFAULT_MODEL

_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}


def _object(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def _list(items: Any, most: int) -> dict[str, Any]:
    return {"type": "array", "items": items, "maxItems": most}


TASKS = {
    "Extract the person: Maria Keller, 41, is a surgeon in Leeds, and speaks German and English.": _object(
        name=_TEXT, age=_NUMBER, occupation=_TEXT, city=_TEXT, languages=_list(_TEXT, 4)
    ),
    "Judge this review: The battery lasts for days, but the screen scratches far too easily.": _object(
        sentiment={"enum": ["positive", "negative", "mixed"]}, explanation=_TEXT
    ),
    "List three planets, each with its number of moons.": _object(
        planets=_list(_object(name=_TEXT, number_of_moons=_NUMBER), 3)
    ),
    "Give a short recipe for pancakes.": _object(title=_TEXT, ingredients=_list(_TEXT, 4), method=_TEXT),
    "A train goes 180 km in 3 hours. How far does it go in 5?": _object(reasoning=_TEXT, answer=_NUMBER),
    "Invent a novel about a lighthouse.": _object(title=_TEXT, author=_TEXT, year=_NUMBER, summary=_TEXT),
}


def measure(
    model: str = DEFAULT_MODEL,
    drafter: str = "auto",
    temperature: Annotated[list[float], typer.Option(min=0, help="Repeats.")] = [0, 0.7],
    max_tokens: Positive = 128,
) -> Rows:
    """Decoding speed, one prompt at a time. Every arm is told the keys, and the arms take turns."""
    engine = tts_jax.load(model, drafter=drafter, batch_size=1)
    arms = {
        "speculative, unconstrained": (engine, False),
        "speculative, with the schema": (engine, True),
        "plain, with the schema": (engine.replace(drafter="none"), True),
    }
    for each in temperature:
        totals = {name: collections.Counter[str]() for name in arms}
        seconds = dict.fromkeys(arms, 0.0)
        for seed, (task, schema) in enumerate(TASKS.items()):
            # Given the schema itself, a small model recites it, which is easier to draft than any answer.
            prompt = (
                f"{task}\nAnswer with a JSON object alone, with the keys {', '.join(schema['properties'])}."
            )
            for name, (own, constrains) in arms.items():
                options = {"temperature": each, "seed": seed, "max_tokens": max_tokens}
                result = own.generate(prompt, json_schema=schema if constrains else None, **options)
                ended, stats = result.finish_reason == "stop", result.stats
                valid = ended and _is_valid(result.answer, schema)
                totals[name].update(
                    tokens=stats.tokens, rounds=stats.rounds, ended=int(ended), valid=int(valid)
                )
                seconds[name] += stats.decode_seconds
        speeds = {name: totals[name]["tokens"] / seconds[name] for name in arms}
        for name, total in totals.items():
            yield {
                "temperature": each,
                "arm": name,
                "valid of finished": f"{total['valid']} of {total['ended']}",
                "tokens a round": total["tokens"] / total["rounds"],
                "tokens/s": speeds[name],
                "over unconstrained": speeds[name] / speeds["speculative, unconstrained"],
            }


def _is_valid(text: str, schema: dict[str, Any]) -> bool:
    try:
        jsonschema.validate(json.loads(text), schema)
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


if __name__ == "__main__":
    tables.run(measure)
