"""Presets with fewer layers, for a host that cannot hold them whole."""

from dataclasses import replace

from ntx.convert.blueprint import Blueprint
from ntx.convert.synth import blueprint_of, presets


def cut_blueprint(model: str, layers: int) -> Blueprint:
    """A preset with so many of its first layers, or with 0 all of them."""
    family, preset = presets()[model]
    whole, kept = preset.sizes.layers, layers or preset.sizes.layers

    def cut(value: object) -> object:
        """A list by layer may go on with the drafting head's."""
        if isinstance(value, list) and len(value) in (whole, whole + 1):
            return value[:kept] + value[whole:]
        return value

    settings = {key: cut(value) for key, value in preset.settings.items()}
    if isinstance(blocks := settings.get("block_count"), int):
        settings["block_count"] = blocks - whole + kept
    shorter = preset._replace(sizes=replace(preset.sizes, layers=kept), settings=settings)
    return blueprint_of(f"synthetic-{model}", family, shorter)
