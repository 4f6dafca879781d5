"""Files and folders that ntx-setup writes. What the user has typed into one is never lost."""

import hashlib
import itertools
from collections.abc import Sequence
from pathlib import PurePosixPath

from ntx_setup.changes.changes import Changes
from ntx_setup.changes.journal import Record
from ntx_setup.system import encode

BEGIN = "# BEGIN ntx-setup. Lines of your own go before or after this block.\n"
END = "# END ntx-setup\n"


def block(text: str) -> str:
    """Marks text as our part of a file that the user may add to."""
    return BEGIN + text + END


def text_before_block(text: str) -> str:
    return _parts(text)[0]


def put_file(
    changes: Changes, name: str, text: str, *, then: Sequence[str] = (), inert: bool = False
) -> bool:
    """Returns whether the file changed.

    then is the command that makes it take effect. An inert file does nothing by merely existing, so a revert
    leaves it in place if the user has edited it.
    """
    key = f"file {name}"
    current, record = changes.system.read(name), changes.recall(key)
    head, ours, tail = _parts(current or "")
    if ours == text:
        return False
    if record and current is not None and _was_edited(current, record):
        if [_digest(text)] == record["written"][-1:]:
            changes.notes.append(f"{name} has been edited since ntx-setup wrote it, and is left as it is.")
            return False
        _keep_copy(changes, name, current)
    make_folder(changes, str(PurePosixPath(name).parent))
    # Every version counts as ours, because a killed run leaves the previous one in place.
    written = [digest for digest in record.get("written", []) if digest != _digest(text)] + [_digest(text)]
    original = record["original"] if record else current
    changes.record(key, {"original": original, "written": written, "then": list(then), "inert": inert})
    changes.owe(then)
    _replace(changes, name, current, head + text + tail)
    return True


def undo_file(changes: Changes, name: str, record: Record) -> None:
    current, original = changes.system.read(name), record["original"]
    if current == original:  # the user may have removed our file, and not run the command
        changes.owe(record["then"])
        return
    if current is not None and _was_edited(current, record):
        if record["inert"] and original is None:
            changes.notes.append(f"{name} stays, because it has been edited since ntx-setup wrote it.")
            return
        _keep_copy(changes, name, current)
    head, _, tail = _parts(current or "")
    changes.owe(record["then"])
    _replace(changes, name, current, head + _parts(original or "")[1] + tail if head or tail else original)


def take_back_file(changes: Changes, name: str) -> None:
    if record := changes.recall(f"file {name}"):
        undo_file(changes, name, record)
        changes.forget(f"file {name}")


def make_folder(changes: Changes, name: str) -> None:
    path = PurePosixPath(name)
    for folder in map(str, reversed([path, *path.parents])):
        if not changes.system.exists(folder):
            changes.record(f"folder {folder}", {})
            if not changes.dry_run:
                changes.system.path(folder).mkdir()
                changes.system.path(folder).chmod(0o755)  # whatever root's umask, the service must get in


def undo_folder(changes: Changes, name: str, record: Record) -> None:
    if changes.system.exists(name) and not changes.system.names(name):
        changes.act(f"remove {name}", changes.system.path(name).rmdir)


def _replace(changes: Changes, name: str, current: str | None, text: str | None) -> None:
    if "\0" not in (current or "") + (text or ""):
        changes.show(name, current or "", text or "")
    if text is None:
        changes.act(f"remove {name}", lambda: changes.system.remove(name))
    else:
        changes.act(f"write {name}", lambda: changes.system.write(name, text))


def _parts(text: str) -> tuple[str, str, str]:
    """What comes before our block, the block, and what comes after. Without markers all of it is ours."""
    head, begin, rest = text.partition(BEGIN)
    body, end, tail = rest.partition(END)
    return (head, begin + body + end, tail) if begin and end else ("", text, "")


def _was_edited(current: str, record: Record) -> bool:
    return current != record["original"] and _digest(_parts(current)[1]) not in record["written"]


def _keep_copy(changes: Changes, name: str, text: str) -> None:
    candidates = (f"{name}.ntx-saved{number or ''}" for number in itertools.count())
    copy = next(copy for copy in candidates if changes.system.read(copy) in (None, text))
    changes.act(f"save {copy}", lambda: changes.system.write(copy, text, 0o600))
    changes.notes.append(f"Your edits to {name} are kept in {copy}.")


def _digest(text: str) -> str:
    return hashlib.sha256(encode(text)).hexdigest()
