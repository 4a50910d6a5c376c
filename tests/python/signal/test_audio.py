import numpy as np
import pytest
import torch

from opsmith import audio

# From tflite-micro's fft_test.cc.
SAMPLES = [1151, -5944, 13311, -21448, 28327, -32256, 32255, -28328, 21447, -13312, 5943, -1152]
BINS = [
    [0, 0], [-10, 9], [-20, 0], [-9, -10], [0, 25], [-119, 119], [-887, 0], [3000, 3000],
    [0, -6401], [-3000, 3000], [886, 0], [118, 119], [0, 25], [9, -10], [19, 0], [9, 9], [0, 0],
]  # fmt: skip


def known_samples():
    samples = torch.zeros(32, dtype=torch.int16)
    samples[1:24:2] = torch.tensor(SAMPLES)
    return samples


def test_the_known_answer_whole_and_by_passes():
    assert audio.rfft(known_samples()).tolist() == BINS
    data = known_samples().view(4, 4, 2).transpose(0, 1)
    data = audio.bfly4(audio.bfly4(data, audio.twiddles(16), 4).view(16, 2), audio.twiddles(16), 1)
    assert audio.fftr(data).tolist() == BINS


def rounded(z):
    return np.floor((z.real + 16384) / 32768) + 1j * np.floor((z.imag + 16384) / 32768)


def as_complex(pairs):
    return torch.view_as_complex(pairs.double().contiguous()).numpy()


def wrapped(z):
    return torch.view_as_real(torch.from_numpy(z)).floor().long().short()


def noise(*shape):
    values = torch.randint(-32768, 32768, shape, dtype=torch.int16)
    return torch.where(torch.rand(shape) < 0.5, values, (values >> 15) ^ 32767)


@pytest.mark.parametrize("m", [1, 2, 4, 16, 37])
def test_bfly4_on_any_numbers(m):
    data, table = noise(3, 4 * m, 2), noise(6 * m, 2)
    u = rounded(8191 * as_complex(data)).reshape(3, 4, m)
    u[:, 1:] = rounded(u * as_complex(table)[2 * np.outer(range(4), range(m))])[:, 1:]
    expected = (
        np.array([[1, -1j, -1, 1j][p * q % 4] for p in range(4) for q in range(4)]).reshape(4, 4)
        @ u
    )
    assert torch.equal(audio.bfly4(data, table, 2), wrapped(expected.reshape(3, -1)))


@pytest.mark.parametrize("count", [2, 6, 100, 256])
def test_fftr_on_any_numbers(count):
    data, k = noise(count, 2), np.arange(1, count // 2 + 1)
    h, turn = rounded(16383 * as_complex(data)), 32767 * np.exp(-1j * np.pi * (k / count + 0.5))
    mirror, expected = h[count - k].conj(), np.zeros(count + 1, complex)
    t = rounded((h[k] - mirror) * (np.floor(0.5 + turn.real) + 1j * np.floor(0.5 + turn.imag)))
    expected[[0, count]] = h[0].real + h[0].imag, h[0].real - h[0].imag
    expected[k] = (h[k] + mirror + t) / 2
    expected[count - k] = (h[k] + mirror - t).conj() / 2
    assert torch.equal(audio.fftr(data), wrapped(expected))


def test_rfft_is_near_the_exact_transform():
    samples = torch.randint(-20000, 20000, (2, 5, 512), dtype=torch.int16)
    exact = torch.view_as_real(torch.fft.rfft(samples.double(), norm="forward"))
    assert (audio.rfft(samples) - exact).abs().max() < 5


def test_filterbank_accumulate():
    def run(x, widths, weights):
        given = zip((x, widths, weights), (torch.uint32, torch.uint8, torch.uint16), strict=True)
        return audio.filterbank_accumulate(*(torch.tensor(v, dtype=t) for v, t in given)).tolist()

    assert run([10, 20, 30, 40], [1, 2, 1], [[1, 2], [3, 4], [5, 6], [7, 8]]) == [230, 540]
    most = (2**32 - 1) * 65535
    assert run([[2**32 - 1] * 200], [0, 200, 0, 0], [[65535] * 2] * 200) == [[200 * most] * 2 + [0]]
    with pytest.raises(RuntimeError, match="the widths sum to 3, but x has 2 columns"):
        run([1, 2], [1, 2], [[1, 1]] * 2)


def test_the_front_end_gives_the_known_bins():
    samples = torch.tensor([0, 32767, 0, -32768] * 7, dtype=torch.int16)[:25]
    found = audio.mel_filterbank(samples, 1000, channels=2, low_hz=8, high_hz=450)
    assert found.shifts.tolist() == [0]
    assert found.energies.tolist() == [mel_energies(torch.tensor(BINS), 1000, 2, 8, 450).tolist()]


def mel_energies(bins, rate, channels, low, high):
    def mel(hertz):
        return 1127 * np.log1p(hertz / 700)

    width = rate / (2 * (bins.size(-2) - 1))
    edges, places = np.linspace(mel(low), mel(high), channels + 2), np.arange(bins.size(-2))
    triangles = [
        np.interp(mel(places * width), edges[c : c + 3], [0, 1, 0]) for c in range(channels)
    ]
    weights = np.floor(4096 * np.array(triangles) + 0.5) * (places >= int(1.5 + low / width))
    return bins.long().square().sum(-1) @ torch.from_numpy(weights).long().T


def test_the_front_end_on_loud_quiet_and_silent_frames():
    samples = (
        (torch.randn(3, 2000) * torch.tensor([[8000], [30], [0]])).clamp(-32768, 32767).short()
    )
    window = (
        4096 * (0.5 - 0.5 * torch.cos(2 * torch.pi * (torch.arange(400).double() + 0.5) / 400))
        + 0.5
    ).long()
    frames = samples.unfold(1, 400, 160) * window >> 12
    shifts = (15 - torch.frexp(frames.abs().amax(-1).double()).exponent).clamp(min=0)
    bins = audio.rfft(torch.nn.functional.pad(frames << shifts[..., None], (0, 112)).short())
    found = audio.mel_filterbank(samples, channels=80)
    assert torch.equal(found.shifts, shifts)
    assert torch.equal(found.energies, mel_energies(bins, 16000, 80, 125, 7500))
    loudness = found.magnitudes().mean((1, 2))
    assert loudness[0] / loudness[1] == pytest.approx(8000 / 30, rel=0.15)
    assert audio.mel_filterbank(samples[:, :399]).energies.shape == (3, 0, 32)
    with pytest.raises(RuntimeError, match="within half the sample rate of 8000"):
        audio.mel_filterbank(samples, 8000)
