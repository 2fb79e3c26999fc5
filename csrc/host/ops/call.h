// Putting a call together from an op's arguments.
#pragma once
#include <cmath>

#include "host/launch/attention.h"
#include "host/launch/sparse.h"
#include "host/ops/tensors.h"

namespace sageattn {

inline int checked_target(int64_t target) {
  require(target_exists(target), "unknown target");
  return target;
}

inline Variant checked_variant(int64_t target, int64_t recipe) {
  const Variant variant = {checked_target(target), recipe};
  require(variant.exists(), "unknown recipe");
  return variant;
}

inline void check_options(int64_t left, int64_t right, double scale) {
  require(std::isfinite(scale), "the scale must be finite");
  require(0 <= left && left <= kMaxCount && 0 <= right && right <= kMaxCount, "bad window");
}

inline int64_t size_of(const TorchTensor& tensor, int dim) {
  require(tensor.dim() == 4, "tensors must have four dimensions");
  return tensor.size(dim);
}

// One call, checked as it is put together.
class Call {
 public:
  // `like_q` is q or the output. Only K's heads and rows are known here: it may be packed already.
  Call(const TorchTensor& like_q, int64_t kv_heads, int64_t keys, const MaybeTensor& mask,
       int64_t offsets, bool keeps_queries, Variant variant, int key_shift = 0)
      : tensors_(like_q), variant_(variant) {
    require(like_q.dim() == 4 && (!mask || mask->dim() == 4), "tensors must have four dimensions");
    const auto q = like_q.sizes();
    const auto of_mask = [&](int dim) { return mask ? mask->size(dim) : 0; };
    sizes_ = {q[0],       q[1],       q[2],       q[3],    kv_heads,     keys,
              of_mask(0), of_mask(1), of_mask(2), offsets, keeps_queries};
    check_sizes(sizes_);
    if (keeps_queries) require_quantized();
    params_.q.rows = q[2], params_.k.rows = keys;
    if (mask) params_.mask = tensors_.mask(*mask, sizes_, key_shift);
  }

  // One whose q and k are at hand.
  Call(const TorchTensor& q, const TorchTensor& k, const MaybeTensor& mask, Variant variant,
       int64_t offsets = 0, bool keeps_queries = false, int key_shift = 0)
      : Call(q, size_of(k, 1), size_of(k, 2), mask, offsets, keeps_queries, variant, key_shift) {}

  const Sizes& sizes() const { return sizes_; }

  void read_queries(const TorchTensor& q) { params_.q = input(q, sizes_.heads, sizes_.queries); }
  void read_keys(const TorchTensor& k, const TorchTensor& v) {
    params_.k = input(k, sizes_.kv_heads, sizes_.keys);
    params_.v = input(v, sizes_.kv_heads, sizes_.keys);
  }
  void read_offsets(const TorchTensor& of_queries, const TorchTensor& of_keys) {
    require(sizes_.offsets > 0, "a packed batch needs at least one offset");
    params_.query_offsets = tensors_.flat<int32_t>(of_queries, ScalarType::Int, sizes_.offsets);
    params_.key_offsets = tensors_.flat<int32_t>(of_keys, ScalarType::Int, sizes_.offsets);
  }
  // In place of read_keys().
  void read_cache(const TorchTensor& k, const TorchTensor& v, const MaybeTensor& table,
                  const TorchTensor& lengths) {
    require(format().is_exact, "pages are for the exact recipes");
    const Pages& pages = params_.pages = tensors_.pages(k, table, sizes_.batch);
    params_.key_counts = tensors_.flat<int32_t>(lengths, ScalarType::Int, sizes_.batch);
    params_.k = input(k, pages.count, sizes_.kv_heads, pages.keys);
    params_.v = input(v, pages.count, sizes_.kv_heads, pages.keys);
    params_.k.rows = sizes_.keys;
  }
  void write_results(const TorchTensor& out, const MaybeTensor& lse) {
    params_.out = tensors_.rows(out, sizes_.batch, sizes_.heads, sizes_.queries, sizes_.head_dim);
    const int64_t rows = sizes_.batch * sizes_.heads * sizes_.queries;
    if (lse) params_.lse = tensors_.flat<float>(*lse, ScalarType::Float, rows);
  }
  void count_work_in(const TorchTensor& zero) {
    params_.items_claimed = tensors_.flat<int32_t>(zero, ScalarType::Int, 1);
  }

  // Bytes of [part, item, those of an item's sums]. Their shape says how to split the last items.
  void split_keys_into(const MaybeTensor& partials) {
    if (!partials) return;
    require(format().is_persistent && partials->dim() == 3, "these items cannot be split");
    const int64_t parts = partials->size(0), items = partials->size(1);
    require(parts > 0 && items > 0 && is_countable({parts, items}) && parts * items <= INT16_MAX,
            "too many parts, or none");
    params_.split = {bytes(*partials, parts * items * format().partial_bytes), int32_t(items),
                     int32_t(parts)};
  }

  // Bools that start as false, for each head of each sample.
  void report_trips_in(const MaybeTensor& heads) {
    if (!heads) return;
    params_.guard.heads =
        tensors_.flat<uint8_t>(*heads, ScalarType::Bool, sizes_.samples() * sizes_.heads);
  }

  void read_stored_variance(const MaybeTensor& of_heads) {
    require(!of_heads || !sizes_.offsets, "a packed batch has no stored keys");
    params_.stored_variance = by_head<float>(of_heads, ScalarType::Float, sizes_.heads, 1);
  }

  void read_orders(const MaybeTensor& of_queries, const MaybeTensor& of_keys) {
    params_.query_order =
        by_head<int32_t>(of_queries, ScalarType::Int, sizes_.heads, sizes_.queries);
    params_.key_order = by_head<int32_t>(of_keys, ScalarType::Int, sizes_.kv_heads, sizes_.keys);
  }
  // Bools for each KV head, which regrouping writes and a selection reads.
  void use_diffuse_heads(const MaybeTensor& heads) {
    params_.diffuse_heads = by_head<uint8_t>(heads, ScalarType::Bool, sizes_.kv_heads, 1);
  }
  void read_pins(const MaybeTensor& of_queries, const MaybeTensor& of_keys) {
    const int64_t blocks = ceil_div(sizes_.queries, format().block_queries);
    Selection& selection = params_.selection;
    selection.pinned_queries = by_head<uint8_t>(of_queries, ScalarType::Bool, sizes_.heads, blocks);
    selection.pinned_keys =
        by_head<uint8_t>(of_keys, ScalarType::Bool, sizes_.kv_heads, sizes_.key_tiles());
  }
  // What a selection adds to the call's scratch memory: its tail tiles, and its own parts after
  // all.
  int64_t selection_bytes(int64_t probes) const {
    require_quantized();
    Sizes with_tails = sizes_;
    with_tails.has_tails = true;
    const int64_t of_tails =
        ScratchLayout(format(), with_tails).end - ScratchLayout(format(), sizes_).end;
    return of_tails + SelectionLayout(format(), sizes_, probes).end;
  }
  // With no rules, the tiers and the heads' plans are those of an earlier call.
  void select_blocks(const MaybeTensor& rules, int64_t probes, const TorchTensor& tiers,
                     const TorchTensor& head_plans, const TorchTensor& chosen,
                     const TorchTensor& scratch) {
    require_quantized();
    sizes_.has_tails = true;
    const int64_t first = ScratchLayout(format(), sizes_).end;
    const SelectionLayout layout(format(), sizes_, probes);
    const int64_t blocks = layout.query_blocks * sizes_.key_tiles();
    Selection& selection = params_.selection;
    if (rules) selection.rules = tensors_.flat<Rule>(*rules, ScalarType::Float, 3 * sizes_.heads);
    selection.reuses_plan = !rules, selection.probes = probes;
    selection.tiers = by_head<uint8_t>(tiers, ScalarType::Byte, sizes_.heads, blocks);
    selection.head_plans = by_head<HeadPlan>(head_plans, ScalarType::Float, sizes_.heads, 4);
    selection.chosen = by_head<Choice>(chosen, ScalarType::Byte, sizes_.heads, blocks);
    place_selection(format(), layout, bytes(scratch, first + layout.end) + first, selection);
  }

  // `side` is 0 for Q and 1 for K.
  void read_grouping(int side, const TorchTensor& rows, const TorchTensor& order,
                     const TorchTensor& spans) {
    const int64_t heads = side ? sizes_.kv_heads : sizes_.heads,
                  count = side ? sizes_.keys : sizes_.queries;
    (side ? params_.k : params_.q) = input(rows, heads, count);
    Grouping& grouping = params_.groupings[side];
    grouping.order = by_head<int32_t>(order, ScalarType::Int, heads, count);
    grouping.spans = by_head<Span>(spans, ScalarType::Int, heads, 2);
  }
  int64_t regroup_bytes() const { return RegroupLayout(format().dim, sizes_).end; }
  void regroup(const TorchTensor& scratch) {
    require_quantized();
    launch_regrouping(tensors_.gpu(), variant_, sizes_, params_, bytes(scratch, regroup_bytes()));
  }

  void launch(int tasks, const TorchTensor& scratch, bool is_causal, int64_t left, int64_t right,
              double scale) {
    check_options(left, right, scale);
    if (!is_whole_call(tasks)) require_quantized();
    const ScratchLayout layout(format(), sizes_);
    params_.is_causal = is_causal, params_.window_left = left, params_.window_right = right;
    launch_attention(tensors_.gpu(), variant_, sizes_, tasks, scale, params_,
                     bytes(scratch, is_whole_call(tasks) ? layout.end : layout.guard_blocks));
  }

 private:
  const Format& format() const { return format_of(variant_, sizes_.head_dim); }
  void require_quantized() const {
    require(!format().is_exact, "this step is for quantized recipes");
  }
  uint8_t* bytes(const TorchTensor& scratch, int64_t count) const {
    return tensors_.flat<uint8_t>(scratch, ScalarType::Byte, count, kScratchAlignment);
  }
  template <class T>
  T* by_head(const MaybeTensor& tensor, ScalarType dtype, int64_t heads, int64_t elements) const {
    return tensor ? tensors_.flat<T>(*tensor, dtype, sizes_.batch * heads * elements) : nullptr;
  }

  Tensor input(const TorchTensor& tensor, int64_t heads, int64_t rows) const {
    return input(tensor, sizes_.batch, heads, rows);
  }
  Tensor input(const TorchTensor& tensor, int64_t batch, int64_t heads, int64_t rows) const {
    const Tensor described = tensors_.rows(tensor, batch, heads, rows, sizes_.head_dim);
    const Number type = described.is_bfloat16 ? Number::kBfloat16 : Number::kFloat16;
    require(!format().is_exact || format().value_type == type, "unsupported dtype");
    return described;
  }

  Tensors tensors_;
  Variant variant_;
  Sizes sizes_;
  Params params_ = {};
};

}  // namespace sageattn
