"""A model of two layers with a tokenizer and a chat template, made in a moment."""

from ntx.model.synth import Dimensions, write_random_model


def small_chat_model(folder, name="small"):
    path = folder / f"{name}.gguf"
    write_random_model(name, Dimensions(2, 256, 512, 4, 2, 64, 1024), path, "q8_0")
    return path
