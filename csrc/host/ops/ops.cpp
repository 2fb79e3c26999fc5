// The native ops, on torch's stable ABI. Python allocates every tensor, so that running out of
// memory is torch's ordinary error.
#include <torch/csrc/stable/library.h>

#include <cmath>
#include <cstdio>

#include "host/ops/byte_cache_ops.h"
#include "host/ops/call.h"
#include "host/ops/decode_ops.h"

namespace sageattn {
namespace {

int64_t scratch_bytes(int64_t batch, int64_t heads, int64_t queries, int64_t head_dim,
                      int64_t kv_heads, int64_t keys, int64_t mask_batch, int64_t mask_heads,
                      int64_t mask_rows, int64_t offsets, bool keeps_queries, int64_t target,
                      int64_t recipe) {
  const Sizes sizes = {batch,      heads,      queries,   head_dim, kv_heads,     keys,
                       mask_batch, mask_heads, mask_rows, offsets,  keeps_queries};
  check_sizes(sizes);
  return ScratchLayout(format_of(checked_variant(target, recipe), head_dim), sizes).end;
}

void attend(TorchTensor q, TorchTensor k, TorchTensor v, MaybeTensor mask,
            MaybeTensor query_offsets, MaybeTensor key_offsets, TorchTensor out, MaybeTensor lse,
            TorchTensor scratch, int64_t target, int64_t recipe, bool is_causal, int64_t left,
            int64_t right, double scale, MaybeTensor tripped, bool has_few_keys,
            MaybeTensor stored_variance, MaybeTensor partials) {
  require(query_offsets.has_value() == key_offsets.has_value(), "offsets come in pairs");
  Call call(q, k, mask, checked_variant(target, recipe),
            query_offsets ? query_offsets->numel() : 0);
  call.read_queries(q);
  call.read_keys(k, v);
  if (query_offsets) call.read_offsets(*query_offsets, *key_offsets);
  call.read_stored_variance(stored_variance);
  call.write_results(out, lse);
  call.report_trips_in(tripped);
  call.split_keys_into(partials);
  call.launch(kPrepareKeys | (has_few_keys ? kAttendFewKeys : kAttend), scratch, is_causal, left,
              right, scale);
}

void quantize(TorchTensor q, TorchTensor k, TorchTensor v, MaybeTensor mask, TorchTensor packed,
              bool keeps_queries, int64_t target, int64_t recipe, bool is_causal, int64_t left,
              int64_t right, double scale, MaybeTensor tripped) {
  Call call(q, k, mask, checked_variant(target, recipe), 0, keeps_queries);
  call.read_queries(q);
  call.read_keys(k, v);
  call.report_trips_in(tripped);
  call.launch(kPrepareKeys | kPackQueries, packed, is_causal, left, right, scale);
}

void attend_quantized(MaybeTensor q, TorchTensor packed, int64_t kv_heads, int64_t keys,
                      MaybeTensor mask, TorchTensor out, MaybeTensor lse, TorchTensor counter,
                      int64_t target, int64_t recipe, bool is_causal, int64_t left, int64_t right,
                      double scale, MaybeTensor tripped, bool has_few_keys, MaybeTensor partials) {
  Call call(out, kv_heads, keys, mask, 0, !q, checked_variant(target, recipe));
  if (q) call.read_queries(*q);
  call.write_results(out, lse);
  call.count_work_in(counter);
  call.report_trips_in(tripped);
  call.split_keys_into(partials);
  call.launch(has_few_keys ? kAttendFewKeys : kAttend, packed, is_causal, left, right, scale);
}

int64_t block_queries(int64_t target, int64_t recipe, int64_t head_dim) {
  return format_of(checked_variant(target, recipe), head_dim).block_queries;
}

int64_t partial_bytes(int64_t target, int64_t recipe, int64_t head_dim) {
  return format_of(checked_variant(target, recipe), head_dim).partial_bytes;
}

int64_t driver_version(int64_t target, int64_t gpu) {
  require(0 <= gpu && gpu <= INT8_MAX, "no such GPU");
  return Gpu::at(vendor_of(checked_target(target)), gpu).driver_version();
}

int64_t regroup_bytes(TorchTensor q, TorchTensor k) {
  return Call(q, k, {}, {Variant::kPtx, 0}).regroup_bytes();  // any variant gives the same
}

void regroup(TorchTensor q, TorchTensor query_order, TorchTensor query_spans, TorchTensor k,
             TorchTensor key_order, TorchTensor key_spans, MaybeTensor diffuse_heads,
             TorchTensor scratch, int64_t target, int64_t recipe) {
  Call call(q, k, {}, checked_variant(target, recipe));
  call.read_grouping(0, q, query_order, query_spans);
  call.read_grouping(1, k, key_order, key_spans);
  call.use_diffuse_heads(diffuse_heads);
  call.regroup(scratch);
}

int64_t selection_bytes(TorchTensor q, TorchTensor k, int64_t probes, int64_t target,
                        int64_t recipe) {
  return Call(q, k, {}, checked_variant(target, recipe)).selection_bytes(probes);
}

void attend_selected(TorchTensor q, TorchTensor k, TorchTensor v, MaybeTensor mask,
                     MaybeTensor rule, int64_t probes, TorchTensor tiers, TorchTensor head_plans,
                     MaybeTensor query_order, MaybeTensor key_order, MaybeTensor pinned_queries,
                     MaybeTensor pinned_keys, MaybeTensor diffuse_heads, TorchTensor out,
                     MaybeTensor lse, TorchTensor chosen, TorchTensor scratch, int64_t target,
                     int64_t recipe, bool is_causal, int64_t left, int64_t right, double scale,
                     MaybeTensor tripped, MaybeTensor stored_variance) {
  Call call(q, k, mask, checked_variant(target, recipe));
  call.read_queries(q);
  call.read_keys(k, v);
  call.read_stored_variance(stored_variance);
  call.read_orders(query_order, key_order);
  call.read_pins(pinned_queries, pinned_keys);
  call.use_diffuse_heads(diffuse_heads);
  call.select_blocks(rule, probes, tiers, head_plans, chosen, scratch);
  call.write_results(out, lse);
  call.report_trips_in(tripped);
  call.launch(kPrepareKeys | kAttend, scratch, is_causal, left, right, scale);
}

void attend_blocks(TorchTensor q, TorchTensor k, TorchTensor v, TorchTensor blocks,
                   int64_t block_keys, TorchTensor out, MaybeTensor lse, TorchTensor scratch,
                   int64_t target, int64_t recipe, bool is_causal, int64_t left, int64_t right,
                   double scale, MaybeTensor tripped) {
  require(block_keys == 1 || block_keys == 64, "a column stands for 1 key or 64");
  const int key_shift = std::ilogb(block_keys);
  Call call(q, k, blocks, checked_variant(target, recipe), 0, false, key_shift);
  call.read_queries(q);
  call.read_keys(k, v);
  call.write_results(out, lse);
  call.report_trips_in(tripped);
  call.launch(kPrepareKeys | kAttend, scratch, is_causal, left, right, scale);
}

// Our exceptions must not cross into torch, which may have another C++ runtime. The inner function
// unwinds our frames and keeps the text; the outer one owns nothing when torch throws through it.
using Boxed = void (*)(StableIValue*, uint64_t, uint64_t);
using Message = char[512];

[[gnu::noinline]] bool succeeds(Boxed op, StableIValue* stack, uint64_t inputs, uint64_t outputs,
                                Message& message) {
  try {
    op(stack, inputs, outputs);
    return true;
  } catch (const std::exception& error) {
    std::snprintf(message, sizeof(message), "sageattn: %s", error.what());
    return false;
  }
}

template <Boxed kOp>
void guarded(StableIValue* stack, uint64_t inputs, uint64_t outputs) {
  Message message;
  if (!succeeds(kOp, stack, inputs, outputs, message)) {
    aoti_torch_check(false, __func__, __FILE__, __LINE__, message);
  }
}

}  // namespace

#define OPTIONS "int target, int recipe, bool is_causal, int left, int right, float scale"
#define GUARDED OPTIONS ", Tensor(t!)? tripped=None"
#define SPLIT ", Tensor(p!)? partials=None"
#define CACHE "Tensor rows, Tensor scales, Tensor occupancy, int sinks, int target, "
STABLE_TORCH_LIBRARY(sageattn, library) {
  library.def(
      "_scratch_bytes(int batch, int heads, int queries, int head_dim, int kv_heads, int keys, "
      "int mask_batch, int mask_heads, int mask_rows, int offsets, bool keeps_queries, "
      "int target, int recipe) -> int");
  library.def(
      "_attend(Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? query_offsets, "
      "Tensor? key_offsets, Tensor(a!) out, Tensor(b!)? lse, Tensor(c!) scratch, " GUARDED
      ", bool has_few_keys=False, Tensor? stored_variance=None" SPLIT ") -> ()");
  library.def(
      "_quantize(Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor(a!) packed, "
      "bool keeps_queries, " GUARDED ") -> ()");
  library.def(
      "_attend_quantized(Tensor? q, Tensor packed, int kv_heads, int keys, Tensor? mask, "
      "Tensor(a!) out, Tensor(b!)? lse, Tensor(c!) counter, " GUARDED
      ", bool has_few_keys=False" SPLIT ") -> ()");
  library.def("_block_queries(int target, int recipe, int head_dim) -> int");
  library.def("_partial_bytes(int target, int recipe, int head_dim) -> int");
  library.def("_driver_version(int target, int gpu) -> int");
  library.def("_regroup_bytes(Tensor q, Tensor k) -> int");
  library.def(
      "_regroup(Tensor q, Tensor(a!) query_order, Tensor query_spans, Tensor k, "
      "Tensor(b!) key_order, Tensor key_spans, Tensor(c!)? diffuse_heads, Tensor(d!) scratch, "
      "int target, int recipe) -> ()");
  library.def(
      "_selection_bytes(Tensor q, Tensor k, int probes, int target, int recipe) -> "
      "int");
  library.def(
      "_attend_selected(Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? rule, int probes, "
      "Tensor(e!) tiers, Tensor(f!) head_plans, Tensor? query_order, Tensor? "
      "key_order, "
      "Tensor? pinned_queries, Tensor? pinned_keys, Tensor? diffuse_heads, Tensor(a!) out, "
      "Tensor(b!)? lse, Tensor(c!) chosen, Tensor(d!) scratch, " GUARDED
      ", Tensor? stored_variance=None) -> ()");
  library.def(
      "_attend_blocks(Tensor q, Tensor k, Tensor v, Tensor blocks, int block_keys, "
      "Tensor(a!) out, Tensor(b!)? lse, Tensor(c!) scratch, " GUARDED ") -> ()");
  library.def(
      "_attend_pages(Tensor q, Tensor k, Tensor v, Tensor? table, Tensor lengths, "
      "Tensor(a!) out, Tensor(b!)? lse, Tensor(c!) scratch, " OPTIONS SPLIT ") -> ()");
  library.def(
      "_decode(Tensor q, Tensor k, Tensor v, Tensor? table, Tensor lengths, Tensor(a!) out, "
      "Tensor(b!)? lse, Tensor(c!)? scratch, int target, int splits, int left, int right, "
      "float scale) -> ()");
  library.def(
      "_merge(Tensor? first_out, Tensor? first_lse, Tensor? outs, Tensor lses, "
      "Tensor(a!)? merged_out, Tensor(b!) merged_lse, int target) -> ()");
  library.def(
      "_mend_rows(Tensor bias, Tensor q, Tensor k, Tensor v, Tensor(a!) mended_out, "
      "Tensor(b!)? mended_lse, int target) -> ()");
  library.def(
      "_edit_cache(Tensor(a!) rows, Tensor(b!) scales, Tensor(c!) occupancy, int sinks, "
      "int target, int edit, Tensor? k, Tensor? v, int count, Tensor? counts) -> ()");
  library.def("_widen_cache(" CACHE "Tensor(a!) k, Tensor(b!) v) -> ()");
  library.def("_survey_cache(" CACHE "Tensor q, Tensor v, Tensor(a!) survey, float scale) -> ()");
  library.def("_decode_bytes(" CACHE
              "Tensor q, Tensor? mask, Tensor(a!) decoded, Tensor(b!) lse, Tensor(c!)? scratch, "
              "int splits, int left, int right, float scale) -> ()");
  library.def("_vouch(" CACHE
              "Tensor q, Tensor? decoded, Tensor? survey, Tensor? counts, Tensor(a!) vouched_out, "
              "Tensor(b!)? vouched_lse, Tensor(c!)? unserved, int least_length, int most_length, "
              "int left, int right, float scale) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(sageattn, CompositeExplicitAutograd, library) {
  library.impl("_scratch_bytes", guarded<TORCH_BOX(&scratch_bytes)>);
  library.impl("_block_queries", guarded<TORCH_BOX(&block_queries)>);
  library.impl("_partial_bytes", guarded<TORCH_BOX(&partial_bytes)>);
  library.impl("_driver_version", guarded<TORCH_BOX(&driver_version)>);
  library.impl("_regroup_bytes", guarded<TORCH_BOX(&regroup_bytes)>);
  library.impl("_selection_bytes", guarded<TORCH_BOX(&selection_bytes)>);
}

STABLE_TORCH_LIBRARY_IMPL(sageattn, CUDA, library) {
  library.impl("_attend", guarded<TORCH_BOX(&attend)>);
  library.impl("_quantize", guarded<TORCH_BOX(&quantize)>);
  library.impl("_attend_quantized", guarded<TORCH_BOX(&attend_quantized)>);
  library.impl("_regroup", guarded<TORCH_BOX(&regroup)>);
  library.impl("_attend_selected", guarded<TORCH_BOX(&attend_selected)>);
  library.impl("_attend_blocks", guarded<TORCH_BOX(&attend_blocks)>);
  library.impl("_attend_pages", guarded<TORCH_BOX(&attend_pages)>);
  library.impl("_decode", guarded<TORCH_BOX(&decode)>);
  library.impl("_merge", guarded<TORCH_BOX(&merge)>);
  library.impl("_mend_rows", guarded<TORCH_BOX(&mend_rows)>);
  library.impl("_edit_cache", guarded<TORCH_BOX(&edit_cache)>);
  library.impl("_widen_cache", guarded<TORCH_BOX(&widen_cache)>);
  library.impl("_survey_cache", guarded<TORCH_BOX(&survey_cache)>);
  library.impl("_decode_bytes", guarded<TORCH_BOX(&decode_bytes)>);
  library.impl("_vouch", guarded<TORCH_BOX(&vouch)>);
}

}  // namespace sageattn
