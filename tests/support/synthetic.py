"""Small random models with a tokenizer and a chat template, made in a moment."""

from dataclasses import replace

from ntx.model.synth import Dimensions, write_random_model

from ntx.convert.synth import blueprint_of, write_random
from ntx.families.description import known_families


def small_chat_model(folder, name="small"):
    path = folder / f"{name}.gguf"
    write_random_model(name, Dimensions(2, 256, 512, 4, 2, 64, 1024), path, "q8_0")
    return path


def write_tiny(folder, name, quant):
    """The tiny model of the family `name`, unless the folder has it already."""
    family, path = known_families()[name], folder / f"{name}-{quant}.gguf"
    if not path.exists():
        write_random(blueprint_of("tiny", family, family.tiny), path, quant)
    return path


def write_without_choices(path, name, settings=()):
    """A family's tiny model that takes every expert and every key, so that rounding can turn no choice."""
    family = known_families()[name]
    experts = min(family.tiny.sizes.experts, 2)
    sizes = replace(family.tiny.sizes, experts=experts, active_experts=experts)
    blueprint = blueprint_of(
        "tiny", family, family.tiny._replace(sizes=sizes, settings={**family.tiny.settings, **dict(settings)})
    )
    blueprint.keys.update({key: 512 for key in blueprint.keys if key.endswith(".indexer.top_k")})
    write_random(blueprint, path, "F16")
    return path
