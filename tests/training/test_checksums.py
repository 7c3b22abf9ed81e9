"""The checksum that a device computes, whose arithmetic is the same on a CPU."""

import torch

from tuner.training import checksums
from tuner.training.checksums import ROW_BYTES, checksum_on_device


def test_every_change_shows_and_neither_chunks_nor_alignment_matter(monkeypatch):
    random = torch.Generator().manual_seed(0)
    weights = torch.randn(3 * ROW_BYTES // 4 + 5, generator=random)
    data = weights.view(torch.uint8)
    rows = data[: 3 * ROW_BYTES].view(3, -1)
    variants = [data, (-weights).view(torch.uint8), weights.roll(1).view(torch.uint8), data[:-1]]
    variants += [rows.flatten(), rows.flip(0).flatten(), torch.zeros_like(data), torch.zeros_like(data[1:])]
    for position in [0, len(data) - 1, *torch.randint(len(data), (50,), generator=random).tolist()]:
        variants.append(data.clone())
        variants[-1][position] ^= 128
    assert len(set(map(checksum_on_device, variants))) == len(variants)

    expected = checksum_on_device(data)
    monkeypatch.setattr(checksums, "CHUNK_BYTES", ROW_BYTES)
    assert checksum_on_device(torch.cat([data[:1], data])[1:]) == expected


def test_threads_give_each_tensor_its_own_checksum(monkeypatch):
    monkeypatch.setattr(checksums, "CHUNK_BYTES", 40)
    tensors = [torch.arange(float(size)) for size in (30, 0, 20, 3, 10)]
    expected = [checksums.checksum(tensor) for tensor in tensors]
    assert checksums.read_all(checksums.checksum, tensors) == expected
    assert len(set(expected)) == len(tensors)
