"""GGUF files as llama.cpp's own converter writes them, so that ntx is not the judge of their layout."""

import subprocess
import sys
from pathlib import Path

from tests.support.cache import cached_path, content_digest, digest
from tests.support.llama_cpp import SOURCE_PACKAGE, source_files

# The converter knows a vocabulary by the hash of a sample's ids, which no tiny one has.
_CONVERT = """
import sys
import convert_hf_to_gguf
from conversion.base import TextModel

pre = sys.argv.pop(1)
TextModel.get_vocab_base_pre = lambda self, tokenizer: pre
convert_hf_to_gguf.main()
"""


def converted_by_llama_cpp(checkpoint_folder, pre: str, outtype: str = "f32", *flags) -> Path:
    """`pre` becomes tokenizer.ggml.pre. Cached by the checkpoint's content. Tests must not change it."""
    folder = Path(checkpoint_folder).resolve()

    def build(target):
        # A process for each, since the converter's tables of names leak from one family to the next.
        result = subprocess.run(
            [sys.executable, "-c", _CONVERT, pre, folder, "--outtype", outtype, "--outfile", target, *flags],
            cwd=source_files(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, f"convert_hf_to_gguf.py failed:\n{result.stderr[-3000:]}"

    files = sorted(path for path in folder.iterdir() if path.is_file())
    key = digest(SOURCE_PACKAGE, pre, *map(content_digest, [Path(__file__), *files]))
    # A folder for each, or ntx would find a head or a table that another test has left beside the model.
    name = f"{folder.name}-{outtype}{''.join(flags)}"
    return cached_path(f"llama-converter/{name}/{name}.gguf", key, build)
