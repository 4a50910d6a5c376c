"""`opsmith bench signal`: batched transforms beside MKL and pocketfft, and the mel filterbank."""

import itertools

import scipy.fft
import torch

from opsmith import audio, fft
from opsmith.bench import harness
from opsmith.bench.report import Row, Table

_LENGTHS = (64, 128, 256, 512, 1000, 1024, 2048, 4096, 4099, 8192, 16384, 32768, 65536)
_POINTS, _BATCHES = 1 << 19, 4
_KINDS = {
    "complex64": ("fft", torch.complex64),
    "complex128": ("fft", torch.complex128),
    "float32": ("rfft", torch.float32),
    "float64": ("rfft", torch.float64),
}


def _row(kind: str, length: int, settings: harness.Settings) -> Row:
    name, dtype = _KINDS[kind]
    ours, mkl, pocket = (getattr(module, name) for module in (fft, torch.fft, scipy.fft))
    batches = torch.randn(_BATCHES, _POINTS // length, length, dtype=dtype).unbind()
    arrays = [x.numpy() for x in batches]
    calls: list[harness.Call] = [
        lambda n: ours(batches[n % _BATCHES]),
        lambda n: mkl(batches[n % _BATCHES]),
        lambda n: pocket(arrays[n % _BATCHES], workers=settings.threads),
    ]
    for peer, call in zip(("torch.fft", "scipy.fft"), calls[1:], strict=True):
        harness.require_same(peer, ours(batches[0]), torch.as_tensor(call(0)), 1e-3)
    own, *peers = harness.median_seconds(calls, settings.seconds / 2, [harness.others_asleep] * 3)
    return {
        "signal": kind,
        "length": str(length),
        "ns a point": 1e9 * own / batches[0].numel(),
        "x torch.fft": peers[0] / own,
        "x scipy.fft": peers[1] / own,
    }


def _mel(seconds: float) -> Row:
    sounds = torch.randint(-9000, 9000, (_BATCHES, 8, 160000), dtype=torch.int16).unbind()
    frames = audio.mel_filterbank(sounds[0]).shifts.numel()
    (own,) = harness.median_seconds([lambda n: audio.mel_filterbank(sounds[n % _BATCHES])], seconds)
    return {"workload": "mel", "us a frame": 1e6 * own / frames, "x real time": 80 / own}


def run(settings: harness.Settings) -> list[Table]:
    table = Table(
        f"Batches of {_POINTS} points.",
        charted={"x torch.fft": "FFT / torch.fft", "x scipy.fft": "FFT / scipy.fft"},
    )
    mel = Table("The fixed-point mel filterbank, on 80 seconds at 16 kHz.")
    chosen = settings.select({**_KINDS, "mel": None})
    for kind, length in itertools.product(_KINDS, _LENGTHS):
        if kind in chosen:
            harness.progress(f"{kind} {length}")
            table.rows.append(_row(kind, length, settings))
    table.add_geometric_mean()
    if "mel" in chosen:
        mel.rows.append(_mel(settings.seconds))
    return [table, mel]
