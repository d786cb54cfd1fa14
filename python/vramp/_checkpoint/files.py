"""Opening checkpoint files as mapped tensors, whose bytes stay unread, and tracing those back."""

import os
import struct
import sys
import zipfile
from contextlib import ExitStack
from dataclasses import dataclass
from mmap import MAP_PRIVATE
from pathlib import Path
from typing import Any, BinaryIO

import torch

from vramp import _native

_SAFETENSORS_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
# The header before each record of a zip file: its signature, and the lengths of what follows it.
_RECORD_HEADER = struct.Struct("<4s22xHH")
_ZIP_SIGNATURE = b"PK\x03\x04"
_PICKLE_SIGNATURE = b"\x80"
_BIG = torch.serialization.LoadEndianness.BIG


@dataclass
class _Place:
    # Holding it keeps its addresses from being used for anything else.
    storage: torch.UntypedStorage
    path: str
    offset: int


class Files(ExitStack):
    """The open files of one checkpoint."""

    def __init__(self) -> None:
        super().__init__()
        self._places: dict[int, _Place] = {}
        self._stamps: list[tuple[BinaryIO, tuple[int, int]]] = []

    def read(self, path: Path) -> Any:
        file = self.enter_context(path.open("rb"))
        self._stamps.append((file, _stamp(file)))
        start = os.pread(file.fileno(), 9, 0)
        try:
            if start.startswith(_ZIP_SIGNATURE):
                return self._read_zip(file)
            if start[8:] == b"{":
                return self._read_safetensors(file)
            if start.startswith(_PICKLE_SIGNATURE):
                return _read_unmapped(file)
        except MemoryError:
            raise
        except zipfile.BadZipFile as error:
            raise ValueError(f"{path.name} is cut off or damaged ({error})") from None
        except Exception as error:
            # An unpickler can raise nearly anything on a damaged file.
            cause = str(error) or type(error).__name__
            raise ValueError(f"{path.name} is cut off, damaged or unsafe: {cause}") from error
        raise ValueError(
            f"{path.name} is neither a torch.save file nor safetensors "
            f"({f'it starts with {start!r}' if start else 'it is empty'})"
        )

    def locate(self, tensor: torch.Tensor) -> tuple[str, int] | None:
        """A path and the offset there of the tensor's first element, if a file has its bytes."""
        start = tensor.untyped_storage().data_ptr()
        place = self._places.get(start)
        return (place.path, place.offset + tensor.data_ptr() - start) if place else None

    def have_changed(self) -> bool:
        return any(_stamp(file) != stamp for file, stamp in self._stamps)

    def _note(self, storage: torch.UntypedStorage, file: BinaryIO, offset: int) -> None:
        if storage.nbytes():
            self._places[storage.data_ptr()] = _Place(storage, _alias(file), offset)

    def _read_safetensors(self, file: BinaryIO) -> dict[str, torch.Tensor]:
        entries = _native.safetensors_entries(_alias(file))
        whole = torch.UntypedStorage.from_file(_alias(file), False, _stamp(file)[0])
        tensors = {}
        for name, dtype, shape, offset, size in entries:
            if dtype not in _SAFETENSORS_DTYPES:
                raise ValueError(f"{name!r} has the dtype {dtype}, which load_into can't read")
            storage = whole[offset : offset + size]
            self._note(storage, file, offset)
            empty = torch.empty(0, dtype=_SAFETENSORS_DTYPES[dtype], device="cpu")
            tensors[name] = empty.set_(storage, 0, shape)  # type: ignore[call-overload]
        return tensors

    def _read_zip(self, file: BinaryIO) -> Any:
        records = _raw_records(file)
        if records is None:
            return _read_unmapped(file)
        storages = {}

        def keep(storage: torch.UntypedStorage, _location: str) -> torch.UntypedStorage:
            if storage.nbytes():
                storages[storage.data_ptr()] = storage
            return storage

        with torch.serialization.set_default_mmap_options(MAP_PRIVATE):
            contents = torch.load(_alias(file), keep, weights_only=True, mmap=True)  # type: ignore[arg-type]

        # Each storage is a slice of one mapping of the file, so they lie just as the records do.
        # torch does not compare their lengths, and would read on into the next record.
        base = min(storages) - records[0][0] if storages and records else 0
        if records != sorted((at - base, storage.nbytes()) for at, storage in storages.items()):
            raise ValueError("its tensors and their data have different lengths")
        for address, storage in storages.items():
            self._note(storage, file, address - base)
        return contents


def _raw_records(file: BinaryIO) -> list[tuple[int, int]] | None:
    """Each storage's offset and length, or None if the bytes there are not the values."""
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        return None
    is_big = torch.serialization.get_default_load_endianness() is _BIG
    records, byte_order = [], b"big" if is_big else b"little"
    for member in members:
        name = member.filename.partition("/")[2]
        header = os.pread(file.fileno(), _RECORD_HEADER.size, member.header_offset)
        signature, *lengths = _RECORD_HEADER.unpack(header)
        if signature != _ZIP_SIGNATURE:
            raise zipfile.BadZipFile(f"the record {name} is not where it should be")
        offset = member.header_offset + _RECORD_HEADER.size + sum(lengths)
        if name == "byteorder":
            # Not through zipfile, which insists on the checksums that torch.save may leave out.
            byte_order = os.pread(file.fileno(), min(member.file_size, 8), offset)
        elif name.startswith("data/") and member.file_size:
            records.append((offset, member.file_size))
    return sorted(records) if byte_order == sys.byteorder.encode() else None


def _read_unmapped(file: BinaryIO) -> Any:
    return torch.load(_alias(file), "cpu", weights_only=True, mmap=False)


def _alias(file: BinaryIO) -> str:
    """A path that names this very file, even after a newer one has been renamed over it."""
    return f"/proc/self/fd/{file.fileno()}"


def _stamp(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns
