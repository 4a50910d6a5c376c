#pragma once

// The fixed-point kernels of TensorFlow Lite Micro's audio front end, bit for bit. A complex number
// is a last axis of two int16, and stores to int16 wrap. Any strides work.

#include <cstdint>

#include "opsmith/context.h"
#include "opsmith/view.h"

namespace opsmith {

/// One forward radix-4 pass, in place and scaled by 1/4, over each row of `data` [batch, 4 m, 2].
/// Number j of quarter p is multiplied by `twiddles` [p * j * stride].
void bfly4(const Context& context, View data, ConstView twiddles, int64_t stride);

/// Turns each row of `data` [batch, M + 1, 2], which starts with the transform of M pairs of
/// samples, into their M + 1 bins. M is even.
void fftr(const Context& context, View data);

/// Both together: from int16 `samples` [batch, 2 M] to `bins` [batch, M + 1, 2], which are about
/// the transform over 2 M. M is a power of 4, from 4 on.
void fixed_point_rfft(const Context& context, ConstView samples, View bins);

/// Overlapping triangular filters. uint8 `widths` [rows + 1], which may be zero, cut each row of
/// `x` [batch, n] into bands. `weights` is [n, 2], and `out` [batch, rows]. Row r sums x times the
/// second weight over band r, and times the first over band r + 1. `x`, `weights` and `out` are
/// unsigned, but held as int32, int16 and int64.
void filterbank_accumulate(const Context& context, ConstView x, ConstView widths, ConstView weights,
                           View out);

struct MelOptions {
  int64_t sample_rate = 16000;
  int64_t window = 400;  ///< In samples, at most 32768.
  int64_t step = 160;
  int64_t channels = 32;
  double low = 125;  ///< In hertz.
  double high = 7500;
};

/// How many whole windows there are.
int64_t mel_frames(int64_t samples, const MelOptions& options = {});

/// From int16 `samples` [batch, time] to int64 `energies` [batch, frames, channels]. Each frame
/// gets a Hann window, is shifted left to fill 16 bits, and is padded to the next length that
/// `fixed_point_rfft` takes. int32 `shifts` [batch, frames] says how far.
void mel_filterbank(const Context& context, ConstView samples, View energies, View shifts,
                    const MelOptions& options = {});

}  // namespace opsmith
