"""One parser under libFuzzer: NAME, a scratch folder, then libFuzzer's own arguments."""

import random
import sys
from pathlib import Path

import atheris

import ntx  # noqa: F401 (while an editable install's finder still comes first)
from tests.fuzz.mutation import mutate
from tests.fuzz.targets import load_target


def main(name, scratch, *arguments):
    # Atheris sees no coverage through an editable install's loader. Python's own finders are the classes.
    sys.meta_path.sort(key=lambda finder: not isinstance(finder, type))
    with atheris.instrument_imports(include=["ntx"]):
        target = load_target(name, Path(scratch))
    if Path(corpus := arguments[-1]).is_dir():
        for number, seed in enumerate(target.seeds):
            Path(corpus, f"seed-{number}").write_bytes(seed)

    def mutator(data, max_size, seed):
        changed = mutate(target, data, random.Random(seed), lambda data: atheris.Mutate(data, max_size))
        return changed[:max_size]

    # Only the lines that say something: not one for each new input.
    quiet = ["-verbosity=0", "-print_funcs=0", "-print_final_stats=1"]
    atheris.Setup([name, *quiet, *arguments], target.attempt, custom_mutator=mutator)
    atheris.Fuzz()


main(*sys.argv[1:])
