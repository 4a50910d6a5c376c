#include "ops/embedding/layout.h"

#include "base/arithmetic.h"

namespace opsmith {
namespace ops::embedding {
namespace {

void check_batch(const Check& check, const EmbeddingBatch& batch, Pooling pooling) {
  check.index_vector("indices", batch.indices);
  check.index_vector("offsets", batch.offsets);
  check.that(batch.offsets.size(0) > 0,
             "offsets must not be empty: it ends with the number of ids");
  if (batch.per_sample_weights.present() && pooling != Pooling::none) {
    check.shape("per_sample_weights", batch.per_sample_weights, batch.indices.shape());
    check.dtype("per_sample_weights", batch.per_sample_weights, DType::float32);
  }
}

// Segments without their place in the output.
std::vector<Segment> find_segments(const Check& check, const Shapes& tables,
                                   const EmbeddingBatch& batch, const EmbeddingOptions& options,
                                   int64_t features) {
  const int64_t bags = batch.offsets.size(0) - 1;
  const bool variable = !batch.batch_sizes.empty();
  check.that(variable || bags % features == 0,
             "offsets must have features * batch size + 1 entries, got {} for {} features",
             bags + 1, features);
  check.that(std::ssize(batch.batch_sizes) % features == 0,
             "batch_sizes must have features * ranks entries, got {} for {} features",
             batch.batch_sizes.size(), features);
  const int64_t ranks = variable ? std::ssize(batch.batch_sizes) / features : 1;

  std::vector<Segment> segments;
  segments.reserve(features * ranks);
  int64_t bag = 0;
  for (int64_t feature = 0; feature < features; ++feature) {
    const int64_t table =
        options.feature_tables.empty() ? feature : options.feature_tables[feature];
    check.that(below(table, std::ssize(tables)),
               "feature_tables[{}] is {}, but there are {} tables", feature, table, tables.size());
    const int64_t feature_start = bag;
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const int64_t size = variable ? batch.batch_sizes[feature * ranks + rank] : bags / features;
      check.that(below(size, bags - bag + 1),
                 "the batch size of feature {} on rank {} is {}, but offsets has {} bags left",
                 feature, rank, size, bags - bag);
      segments.push_back({feature, table, bag, size, bag - feature_start, 0});
      bag += size;
    }
  }
  check.that(bag == bags, "batch_sizes add up to {}, but offsets has {} bags", bag, bags);
  return segments;
}

}  // namespace

Layout::Layout(const Check& check, const Shapes& tables, const EmbeddingBatch& batch,
               const EmbeddingOptions& options)
    : features(options.feature_tables.empty() ? std::ssize(tables)
                                              : std::ssize(options.feature_tables)) {
  check_batch(check, batch, options.pooling);
  segments = find_segments(check, tables, batch, options, features);
  const auto width = [&](const Segment& segment) { return tables[segment.table].width; };

  if (options.pooling == Pooling::none) {
    for (const Segment& segment : segments) {
      check.that(width(segment) == width(segments[0]),
                 "without pooling all features need one width, but {} has {} and {} has {}",
                 TableLabel{tables, segments[0].table}, width(segments[0]),
                 TableLabel{tables, segment.table}, width(segment));
    }
    output_shape = {batch.indices.size(0), width(segments[0])};
    return;
  }
  const bool flat = !batch.batch_sizes.empty();
  const int64_t ranks = std::ssize(segments) / features;
  int64_t position = 0;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    for (int64_t feature = 0; feature < features; ++feature) {
      Segment& segment = segments[feature * ranks + rank];
      segment.output_start = position;
      position += width(segment) * (flat ? segment.bags : 1);
    }
  }
  output_shape = flat ? Dims{position} : Dims{segments[0].bags, position};
}

void Layout::check_output(const Check& check, const ConstView& out) const {
  check.shape("out", out, output_shape);
  check.kernel_float("out", out);
  check.contiguous_rows("out", out);
}

void Layout::check_gradient(const Check& check, const ConstView& gradient) const {
  check.shape("gradient", gradient, output_shape);
  check.kernel_float("gradient", gradient);
}

void Layout::check_feature_flags(const Check& check, const ConstView& feature_requires_grad) const {
  if (!feature_requires_grad.present()) return;
  check.shape("feature_requires_grad", feature_requires_grad, {features});
  check.index_dtype("feature_requires_grad", feature_requires_grad);
}

Rows segment_rows(const Shapes& tables, const Segment& segment, const ConstView& output) {
  const int64_t width = tables[segment.table].width;
  const int64_t size = size_of(output.dtype());
  // An empty output may have no address to count from.
  const int64_t start = output.elements() == 0 ? 0 : segment.output_start * size;
  return {const_cast<std::byte*>(output.as<std::byte>()) + start, segment.bags, width,
          (output.rank() == 1 ? width : output.stride(0)) * size, output.dtype()};
}

}  // namespace ops::embedding

std::string_view name_of(Pooling pooling) {
  return pooling == Pooling::sum ? "sum" : pooling == Pooling::mean ? "mean" : "none";
}

Dims embedding_output_shape(std::span<const EmbeddingTable> tables, const EmbeddingBatch& batch,
                            const EmbeddingOptions& options) {
  const Check check("embedding_forward");
  ops::embedding::check_weights(check, tables, options);
  return ops::embedding::Layout(check, ops::embedding::shapes_of(tables), batch, options)
      .output_shape;
}

}  // namespace opsmith
