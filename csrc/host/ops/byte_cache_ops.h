// The ops of the 8-bit cache. Each starts with the cache's tensors, and the others are in HND
// order.
#pragma once
#include <cfloat>

#include "host/launch/byte_cache.h"
#include "host/ops/decode_ops.h"

namespace sageattn {

// A cache, and the tensors that a call brings to it.
class CacheCall {
 public:
  // `rows` is uint8 [K or V, batch, head, slot, width].
  CacheCall(const TorchTensor& rows, const TorchTensor& scales, const TorchTensor& occupancy,
            int64_t sinks)
      : tensors(rows) {
    require(rows.dim() == 5 && rows.size(0) == 2, "the cache's rows are misshapen");
    const int64_t batch = rows.size(1), heads = rows.size(2), capacity = rows.size(3);
    const int64_t width = rows.size(4), slots = batch * heads * capacity;
    require(is_countable({batch, heads}) && is_countable({capacity}) && slots > 0,
            "too many heads or keys, or none");
    require(0 < width && width <= kMaxStoredDim && width == stored_width(width),
            "unsupported width");
    require(0 <= sinks && sinks < capacity, "the sinks must leave room for other keys");
    cache.keys = tensors.flat<uint8_t>(rows, ScalarType::Byte, 2 * slots * width, 16);
    cache.values = cache.keys + slots * width;
    cache.scales = tensors.flat<uint16_t>(scales, ScalarType::BFloat16, 2 * slots, 4);
    cache.occupancy = tensors.flat<Occupancy>(occupancy, ScalarType::Int, 4 * batch);
    cache.batch = batch, cache.heads = heads, cache.capacity = capacity, cache.sinks = sinks;
    cache.width = width, cache.row_lanes = 1;
    while (cache.row_lanes * kShareChannels < width) cache.row_lanes *= 2;
  }

  CacheParams with_keys(const TorchTensor& k, const TorchTensor& v) const {
    const Tensor keys = rows_of(k, cache.heads);
    return {cache, keys, tensors.rows(v, cache.batch, cache.heads, keys.rows, keys.channels),
            {},    0,    {}};
  }

  VouchParams with_queries(const TorchTensor& q, int64_t left, int64_t right, double scale) const {
    check_options(left, right, scale);
    VouchParams params = {};
    params.cache = cache, params.q = rows_of(q, size_of(q, 1)), params.query_heads = q.size(1);
    require(q.numel() > 0 && q.size(1) % cache.heads == 0,
            "q must have rows, and a multiple of the cache's heads");
    params.window_left = left, params.window_right = right;
    params.scale = std::min<double>(std::abs(scale), FLT_MAX);
    return params;
  }

  // So many elements for each head of q.
  template <class T>
  T* by_head(const MaybeTensor& tensor, ScalarType dtype, const VouchParams& params,
             int64_t elements) const {
    const int64_t heads = cache.batch * params.query_heads;
    return tensor ? tensors.flat<T>(*tensor, dtype, heads * elements) : nullptr;
  }

  CacheMask mask(const TorchTensor& mask, const VouchParams& params) const {
    const int64_t columns = size_of(mask, 3);
    require(mask.sizes().equals({cache.batch, params.query_heads, params.q.rows, columns}) &&
                is_countable({columns}) && (columns <= 1 || mask.stride(3) == 1),
            "the mask must have a row of adjacent entries for each query");
    require(mask.scalar_type() == ScalarType::Bool && columns > 0, "the mask must hold bools");
    return {static_cast<const uint8_t*>(tensors.address(mask)), mask.stride(0), mask.stride(1),
            mask.stride(2), int32_t(columns)};
  }

  const Tensors tensors;
  ByteCache cache = {};

 private:
  Tensor rows_of(const TorchTensor& tensor, int64_t heads) const {
    const int64_t rows = size_of(tensor, 2), channels = tensor.size(3);
    require(is_countable({cache.batch, heads, rows}), "too many heads or rows");
    require(0 < channels && channels <= cache.width, "the head dim does not fit the cache");
    return tensors.rows(tensor, cache.batch, heads, rows, channels);
  }
};

inline void edit_cache(TorchTensor rows, TorchTensor scales, TorchTensor occupancy, int64_t sinks,
                       int64_t target, int64_t edit, MaybeTensor k, MaybeTensor v, int64_t count,
                       MaybeTensor counts) {
  require(0 <= edit && edit <= int(Edit::kDrop), "unknown edit");
  require(is_countable({count}) && k.has_value() == v.has_value(), "bad count, or k without v");
  const CacheCall call(rows, scales, occupancy, sinks);
  CacheParams params = k ? call.with_keys(*k, *v) : CacheParams();
  params.cache = call.cache, params.edit = Edit(edit), params.count = count;
  if (counts) params.counts = call.tensors.flat<int32_t>(*counts, ScalarType::Int, rows.size(1));
  launch_edit(call.tensors.gpu(), checked_target(target), params);
}

inline void widen_cache(TorchTensor rows, TorchTensor scales, TorchTensor occupancy, int64_t sinks,
                        int64_t target, TorchTensor k, TorchTensor v) {
  const CacheCall call(rows, scales, occupancy, sinks);
  launch_widening(call.tensors.gpu(), checked_target(target), call.with_keys(k, v));
}

inline void survey_cache(TorchTensor rows, TorchTensor scales, TorchTensor occupancy, int64_t sinks,
                         int64_t target, TorchTensor q, TorchTensor v, TorchTensor survey,
                         double scale) {
  const CacheCall call(rows, scales, occupancy, sinks);
  VouchParams params = call.with_queries(q, 0, 0, scale);
  params.v = call.with_keys(v, v).v;
  params.survey = call.by_head<float>(survey, ScalarType::Float, params, kFindings);
  launch_survey(call.tensors.gpu(), checked_target(target), params);
}

inline void decode_bytes(TorchTensor rows, TorchTensor scales, TorchTensor occupancy, int64_t sinks,
                         int64_t target, TorchTensor q, MaybeTensor mask, TorchTensor decoded,
                         TorchTensor lse, MaybeTensor scratch, int64_t splits, int64_t left,
                         int64_t right, double scale) {
  const CacheCall call(rows, scales, occupancy, sinks);
  const VouchParams queries = call.with_queries(q, left, right, scale);
  ByteDecodeParams params = {};
  params.cache = call.cache, params.q = queries.q;
  if (mask) params.mask = call.mask(*mask, queries);
  params.query_heads = queries.query_heads, params.kv_heads = call.cache.heads;
  decode_in_splits(call.tensors, call.cache.batch, params, decoded, lse, scratch, target, splits,
                   left, right, scale);
}

// With `decoded` it fills `out`. With a survey it only spoils the rows that fail.
inline void vouch(TorchTensor rows, TorchTensor scales, TorchTensor occupancy, int64_t sinks,
                  int64_t target, TorchTensor q, MaybeTensor decoded, MaybeTensor survey,
                  MaybeTensor counts, TorchTensor out, MaybeTensor lse, MaybeTensor unserved,
                  int64_t least_length, int64_t most_length, int64_t left, int64_t right,
                  double scale) {
  require(decoded ? lse && !survey : survey.has_value(), "give a survey, or decoded rows and lse");
  const CacheCall call(rows, scales, occupancy, sinks);
  VouchParams params = call.with_queries(q, left, right, scale);
  require(is_countable({least_length}) && is_countable({most_length}), "bad lengths");
  params.least_length = least_length, params.most_length = most_length;
  const int64_t queries = params.q.rows, floats = queries * (call.cache.width + kTallies);
  params.out = call.tensors.rows(out, q.size(0), q.size(1), queries, params.q.channels);
  params.lse = call.by_head<float>(lse, ScalarType::Float, params, queries);
  params.decoded = call.by_head<float>(decoded, ScalarType::Float, params, floats);
  params.survey = call.by_head<float>(survey, ScalarType::Float, params, kFindings);
  params.counts = call.by_head<int32_t>(counts, ScalarType::Int, params, queries);
  params.unserved = call.by_head<uint8_t>(unserved, ScalarType::Bool, params, 1);
  launch_vouching(call.tensors.gpu(), checked_target(target), params);
}

}  // namespace sageattn
