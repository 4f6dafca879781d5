"""The prefix cache's reader. The input is a list of changes to its files."""

import hashlib
import mmap
import struct

from xxhash import xxh3_128_digest

from ntx.errors import NtxError
from ntx.runtime.prefix_files import BLOCK, KEY_BYTES, Piece, PrefixFiles
from tests.fuzz.targets import Target

_SIZES = (100, BLOCK - 44, BLOCK)  # the second fills its block
_PIECES = {bytes([size % 251]) * KEY_BYTES: hashlib.shake_128(b"%d" % size).digest(size) for size in _SIZES}
_CHANGE = struct.Struct("<BBHB")  # what is done, to which file, where, and with which byte


def _change(kind, path, sound, other, at, byte):
    content = bytearray(path.read_bytes() if path.is_file() else b"")
    at %= len(content) + 1
    path.unlink(missing_ok=True)
    match kind % 7:
        case 0:
            content[at : at + 1] = [byte]
        case 1:
            del content[at:]
        case 2:
            content[at:at] = [byte]
        case 3:
            content = other.read_bytes() if other.is_file() else b""
        case 4:  # whole, but of another version or prefix
            content = bytearray(sound)  # no reader could tell earlier damage under a new checksum
            content[-44 + at % 28 : -43 + at % 28] = [byte]
            content[-16:] = xxh3_128_digest(content[:-16])
        case 5:
            return path.symlink_to(other)
    return path.write_bytes(content)


def prefixes(folder):
    memory = memoryview(mmap.mmap(-1, 4 * BLOCK))
    home = memoryview(mmap.mmap(-1, BLOCK))
    files = PrefixFiles(folder, 1 << 20, memory, BLOCK)
    for key, piece in _PIECES.items():
        files.write(key, len(piece), lambda room, piece=piece: room.__setitem__(slice(None), piece))
    files.close()
    sound = {path: path.read_bytes() for path in (folder / f"{key.hex()}.prefix" for key in _PIECES)}
    paths = list(sound)

    def parse(data):
        for path, content in sound.items():
            path.unlink(missing_ok=True)
            path.write_bytes(content)
        for kind, which, at, byte in _CHANGE.iter_unpack(data[: len(data) - len(data) % _CHANGE.size][:100]):
            path = paths[which % len(paths)]
            _change(kind, path, sound[path], paths[byte % len(paths)], at, byte)
        is_whole = [
            not path.is_symlink() and path.read_bytes().startswith(content) for path, content in sound.items()
        ]
        files = PrefixFiles(folder, 1 << 20, memory, BLOCK)
        try:
            homes = [None, None, home if len(data) % 2 else None]
            pieces = [Piece(key, len(_PIECES[key]), at) for key, at in zip(_PIECES, homes, strict=True)]
            read = [bytes(at) for at in files.read(pieces)]
        finally:
            files.close()
        assert read == list(_PIECES.values())[: [*is_whole, False].index(False)]
        if not all(is_whole):
            raise NtxError("a miss")

    untouched, written_anew = (
        _CHANGE.pack(6, 0, 0, 0) * 3,
        _CHANGE.pack(0, 0, 0, 1) + _CHANGE.pack(4, 0, 10, 0),
    )
    return Target(parse, [untouched, written_anew], [_CHANGE.pack(kind, 1, 5, 2) for kind in range(6)])
