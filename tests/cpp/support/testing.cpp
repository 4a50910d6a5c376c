#include "support/testing.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "base/arithmetic.h"
#include "base/half.h"
#include "opsmith/error.h"

namespace opsmith::test {

Array::Array(DType dtype, const Dims& shape) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const int64_t bytes = shape.product() * size_of(dtype);
  const int64_t usable = round_up(bytes, page);
  void* start =
      mmap(nullptr, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  mapping_.reset(start, [=](void* mapping) { munmap(mapping, usable + page); });
  std::byte* guard = static_cast<std::byte*>(start) + usable;
  mprotect(guard, page, std::getenv("OPSMITH_READABLE_GUARDS") != nullptr ? PROT_READ : PROT_NONE);
  std::memset(start, 0xff, usable);
  View::operator=(View(static_cast<void*>(guard - bytes), dtype, shape));
}

double Array::get(int64_t i) const {
  if (dtype() == DType::uint8) return as<uint8_t>()[i];
  if (dtype() == DType::int8) return as<int8_t>()[i];
  if (dtype() == DType::int16) return as<int16_t>()[i];
  if (dtype() == DType::int32) return as<int32_t>()[i];
  if (dtype() == DType::int64) return static_cast<double>(as<int64_t>()[i]);
  if (dtype() == DType::float64) return as<double>()[i];
  return with_float_type(dtype(), [&]<class T>(T) { return to_float(as<T>()[i]); });
}

void Array::set(int64_t i, double value) const {
  if (size_of(dtype()) == 1) {
    as<uint8_t>()[i] = static_cast<uint8_t>(static_cast<int>(value));
  } else if (dtype() == DType::int16) {
    as<int16_t>()[i] = static_cast<int16_t>(value);
  } else if (dtype() == DType::int32) {
    as<int32_t>()[i] = static_cast<int32_t>(value);
  } else if (dtype() == DType::int64) {
    as<int64_t>()[i] = static_cast<int64_t>(value);
  } else if (dtype() == DType::float64) {
    as<double>()[i] = value;
  } else {
    with_float_type(dtype(),
                    [&]<class T>(T) { as<T>()[i] = from_float<T>(static_cast<float>(value)); });
  }
}

std::vector<double> Array::values() const {
  std::vector<double> values(elements());
  for (int64_t i = 0; i < elements(); ++i) values[i] = get(i);
  return values;
}

Array Array::clone() const {
  if (!present()) return {};
  Array copy(dtype(), shape());
  std::memcpy(copy.data(), data(), bytes());
  return copy;
}

bool Array::same_bits(const Array& other) const {
  return shape() == other.shape() && dtype() == other.dtype() &&
         (bytes() == 0 || std::memcmp(data(), other.data(), bytes()) == 0);
}

Array Random::uniform(DType dtype, const Dims& shape, double low, double high) {
  Array array(dtype, shape);
  for (int64_t i = 0; i < array.elements(); ++i) {
    array.set(i, low + (high - low) * static_cast<double>(engine_() >> 11) * 0x1p-53);
  }
  return array;
}

std::vector<int64_t> Random::integers(int64_t count, int64_t highest) {
  std::vector<int64_t> values(count);
  for (int64_t& value : values) value = integer(0, highest);
  return values;
}

std::vector<int64_t> offsets_of(const std::vector<int64_t>& lengths) {
  std::vector<int64_t> offsets{0};
  for (const int64_t length : lengths) offsets.push_back(offsets.back() + length);
  return offsets;
}

double unit_roundoff(DType dtype) {
  if (dtype == DType::float64) return 0x1p-53;
  return dtype == DType::float16 ? 0x1p-11 : dtype == DType::bfloat16 ? 0x1p-8 : 0x1p-24;
}

testing::AssertionResult near(const Array& actual, const std::vector<double>& expected,
                              double roundings) {
  for (int64_t i = 0; i < actual.elements(); ++i) {
    const double size = std::abs(expected[i]);
    const double allowed = 2e-5 * (1 + size) + roundings * unit_roundoff(actual.dtype()) * size;
    if (!(std::abs(actual.get(i) - expected[i]) <= allowed)) {
      return testing::AssertionFailure()
             << "element " << i << " is " << actual.get(i) << ", not " << expected[i];
    }
  }
  return testing::AssertionSuccess();
}

std::string error_of(FunctionRef<void()> call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

void for_each_trial(Isa isa, FunctionRef<void(Random&, const Context&, int64_t)> trial) {
  for (int seed = 0; seed < 106 && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Random random(seed);
    const int64_t size = seed < 100 ? random.integer(0, 40) : random.integer(20'000, 30'000);
    seed % 2 == 0 ? trial(random, OpenMpContext(3, isa), size)
                  : trial(random, BackwardsContext(64, isa), size);
  }
}

}  // namespace opsmith::test
