"""Copies of GGUF files with other tensors, made by the gguf package."""

import gguf
import numpy as np


def rewritten(source, target, change):
    """`change` gives each tensor's new values, or None to leave it out."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if key != "general.architecture" and not key.startswith("GGUF."):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        if (values := change(tensor)) is not None:
            writer.add_tensor(
                tensor.name, values, raw_dtype=tensor.tensor_type if values is tensor.data else None
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def widened(source, target, but=""):
    """The same weights as F32, for which no program rounds a product's input. `but` is a type to keep."""

    def widen(tensor):
        is_packed = tensor.data.dtype in (np.uint8, np.float16) and tensor.tensor_type.name != but
        return gguf.dequantize(tensor.data, tensor.tensor_type) if is_packed else tensor.data

    return rewritten(source, target, widen)
