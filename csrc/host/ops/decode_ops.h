// The ops that read a KV cache, and those that merge and mend results. Tensors are in HND order.
#pragma once
#include "host/launch/decode.h"
#include "host/ops/call.h"

namespace sageattn {

// `params` has q, the heads and a cache of either kind.
inline void decode_in_splits(const Tensors& tensors, int64_t batch, ByteDecodeParams params,
                             const TorchTensor& out, const MaybeTensor& lse,
                             const MaybeTensor& scratch, int64_t target, int64_t splits,
                             int64_t left, int64_t right, double scale) {
  require(0 < splits && splits <= kMaxSplits && scratch.has_value() == (splits > 1), "bad splits");
  check_options(left, right, scale);
  params.splits = splits, params.window_left = left, params.window_right = right;
  params.results =
      tensors.states(out, lse, {batch, params.query_heads, params.q.rows}, decoded_columns(params));
  float* floats =
      scratch ? tensors.flat<float>(*scratch, ScalarType::Float, decode_floats(batch, params))
              : nullptr;
  launch_decode(tensors.gpu(), checked_target(target), batch, scale, params, floats);
}

inline void decode(TorchTensor q, TorchTensor k, TorchTensor v, MaybeTensor table,
                   TorchTensor lengths, TorchTensor out, MaybeTensor lse, MaybeTensor scratch,
                   int64_t target, int64_t splits, int64_t left, int64_t right, double scale) {
  const int64_t batch = size_of(q, 0), heads = q.size(1), queries = q.size(2), dim = q.size(3);
  const int64_t kv_heads = size_of(k, 1);
  require(is_countable({batch, heads, queries}) && batch * heads * queries > 0,
          "too many heads or rows, or none");
  require(0 < dim && dim <= kMaxDecodeDim, "unsupported head dim");
  require(kv_heads > 0 && heads % kv_heads == 0, "q's heads must be a multiple of k's");

  const Tensors tensors(q);
  ByteDecodeParams params = {};
  params.pages = tensors.pages(k, table, batch);
  params.q = tensors.rows(q, batch, heads, queries, dim);
  params.k = tensors.rows(k, params.pages.count, kv_heads, params.pages.keys, dim);
  params.v = tensors.rows(v, params.pages.count, kv_heads, params.pages.keys, dim);
  for (const Tensor& each : {params.q, params.k, params.v}) {
    require(each.is_chunked && each.is_bfloat16 == params.q.is_bfloat16,
            "q, k and v must have one dtype, and rows of whole, aligned 16 bytes");
  }
  params.lengths = tensors.flat<int32_t>(lengths, ScalarType::Int, batch);
  params.query_heads = heads, params.kv_heads = kv_heads;
  decode_in_splits(tensors, batch, params, out, lse, scratch, target, splits, left, right, scale);
}

inline void attend_pages(TorchTensor q, TorchTensor k, TorchTensor v, MaybeTensor table,
                         TorchTensor lengths, TorchTensor out, MaybeTensor lse, TorchTensor scratch,
                         int64_t target, int64_t recipe, bool is_causal, int64_t left,
                         int64_t right, double scale, MaybeTensor partials) {
  const Pages pages = Tensors(q).pages(k, table, size_of(q, 0));
  Call call(q, size_of(k, 1), pages.keys * pages.columns, {}, 0, false,
            checked_variant(target, recipe));
  call.read_queries(q);
  call.read_cache(k, v, table, lengths);
  call.split_keys_into(partials);
  call.write_results(out, lse);
  call.launch(kPrepareKeys | kAttend, scratch, is_causal, left, right, scale);
}

// Merges into `out` and `lse`, which hold the first part themselves if it is not given. `outs` and
// `lses` stack the other parts. Without outputs, only the log-sum-exp is merged.
inline void merge(MaybeTensor first_out, MaybeTensor first_lse, MaybeTensor outs, TorchTensor lses,
                  MaybeTensor out, TorchTensor lse, int64_t target) {
  const int64_t others = size_of(lses, 0), batch = lses.size(1), heads = lses.size(2),
                rows = lses.size(3), channels = out ? size_of(*out, 3) : 0;
  require(is_countable({batch, heads, rows}) && is_countable({others}) && is_countable({channels}),
          "too many parts, rows or channels");
  require(outs.has_value() == out.has_value() && first_out.has_value() == (first_lse && out),
          "every part needs an output, or none");
  if (batch * heads * rows == 0) return;

  const Tensors tensors(lse);
  MergeParams params = {};
  params.merged = tensors.states(out, lse, {batch, heads, rows}, channels);
  params.first = first_lse ? tensors.states(first_out, first_lse, {batch, heads, rows}, channels)
                           : params.merged;
  params.rest = tensors.states(outs, lses, {others, batch, heads, rows}, channels);
  params.parts = 1 + others, params.batch = batch, params.heads = heads, params.rows = rows;
  params.channels = channels;
  launch_merge(tensors.gpu(), checked_target(target), params);
}

// `out` and `lse` are SDPA's results under `bias`, whose first three sizes are 1 or those of `out`.
inline void mend_rows(TorchTensor bias, TorchTensor q, TorchTensor k, TorchTensor v,
                      TorchTensor out, MaybeTensor lse, int64_t target) {
  require(bias.dim() == 4 && v.dim() == 4 && out.dim() == 4, "tensors must have 4 dimensions");
  const auto of_bias = bias.sizes(), of_v = v.sizes(), of_out = out.sizes();
  const int64_t batch = of_out[0], heads = of_out[1], queries = of_out[2], channels = of_out[3];
  const int64_t kv_heads = of_v[1], keys = of_v[2], rows = batch * heads * queries;
  const int64_t dim = size_of(q, 3);
  require(is_countable({batch, heads, queries}) && is_countable({keys}) && is_countable({dim}) &&
              is_countable({channels}) && rows > 0 && keys > 0,
          "too many rows, keys or channels, or none");
  require(kv_heads > 0 && heads % kv_heads == 0, "the output's heads must be a multiple of v's");

  const Tensors tensors(out);
  const auto size = [&](int dim) { return of_bias[dim] == 1 ? 1 : of_out[dim]; };
  const MendParams params = {tensors.rows(bias, size(0), size(1), size(2), keys),
                             tensors.rows(q, batch, heads, queries, dim),
                             tensors.rows(k, batch, kv_heads, keys, dim),
                             tensors.rows(v, batch, kv_heads, keys, channels),
                             tensors.rows(out, batch, heads, queries, channels),
                             lse ? tensors.flat<float>(*lse, ScalarType::Float, rows) : nullptr,
                             int32_t(rows),
                             int32_t(heads),
                             int32_t(heads / kv_heads)};
  require(keys == 1 || params.bias.channel_stride == 1, "the bias must have contiguous keys");
  for (const Tensor& each : {params.bias, params.q, params.k, params.v}) {
    require(each.is_bfloat16 == params.out.is_bfloat16, "all tensors must have one dtype");
  }
  launch_mend(tensors.gpu(), checked_target(target), params);
}

}  // namespace sageattn
