// The sketch of a query or a key: 16 numbers whose distances are in units of scores. Two keys are
// close if the queries score them alike, and the reverse.
//
// For keys, take a sample Q of queries, and 16 differences D between keys. With U an orthonormal
// basis for the columns of Q D^T, a key's sketch is U^T Q k: its scores, in the directions in which
// scores vary most. That is the Nystrom approximation of the queries' second moment.
#pragma once
#include "common/base/reduce.h"
#include "common/base/row_products.h"
#include "common/schedule/live_keys.h"

namespace sageattn {

using Sketch = Constants<kSketchDim>;

// Q or K of one head. A launch takes Q's heads and then K's.
struct Side {
  const Grouping& grouping;
  const Tensor& tensor;
  int heads, head;  // `head` runs over the batch too
  int part;         // of this launch's parts of the head

  static DEVICE Side of(const Params& params, bool is_keys, int head, int part = 0) {
    if (is_keys) return {params.groupings[1], params.k, params.kv_heads, head, part};
    return {params.groupings[0], params.q, params.query_heads, head, part};
  }
  static DEVICE Side of_part(const Params& params, int index, int query_parts, int key_parts) {
    const int later = index - params.batch * params.query_heads * query_parts;
    if (later >= 0) return of(params, true, later / key_parts, later % key_parts);
    return of(params, false, index / query_parts, index % query_parts);
  }

  DEVICE int kv_head(const Params& params) const { return head / (heads / params.kv_heads); }
  DEVICE int64_t first_row() const { return int64_t(head) * tensor.rows; }
  DEVICE Rows rows() const { return {tensor, head / heads, head % heads, {0, tensor.rows}}; }

  // The spans and the order are the caller's, so they may hold anything.
  DEVICE Span span() const {
    const Span span = grouping.spans[head];
    const int first = minimum(maximum(span.first, 0), tensor.rows);
    return {first, minimum(maximum(span.count, 0), tensor.rows - first)};
  }
  DEVICE int row_at(int place) const {
    const int row = grouping.order[first_row() + minimum(place, tensor.rows - 1)];
    return minimum(maximum(row, 0), tensor.rows - 1);
  }
  DEVICE int sampled_row(int i, Span places) const {
    return row_at(places.first + sampled_rank(i, places.count));
  }
};

// Lane i gets the sum of all lanes' entry i % kSketchDim.
DEVICE float scattered_sum(Sketch x) {
  // Each exchange halves the numbers that a lane adds up, and leaves it one.
  UNROLL for (int half = kSketchDim / 2; half > 0; half /= 2) {
    const bool is_high = lane_index() & half;
    UNROLL for (int i = 0; i < kSketchDim / 2; ++i) {
      if (i >= half) continue;
      const float low = x.of[i], high = x.of[i + half];
      x.of[i] = (is_high ? high : low) + shuffle_xor(is_high ? low : high, half);
    }
  }
  return across_warp<kSketchDim>(x.of[0], Add());
}

// Each thread gets the sums of all threads' weight * x.
DEVICE Sketch sum_over_block(Sketch x, float weight) {
  UNROLL for (float& each : x.of) each *= weight;
  SHARED float of_warp[kQuantizerWarps][kSketchDim];
  SHARED Sketch sums;
  const float own = scattered_sum(x);
  if (lane_index() < kSketchDim) of_warp[thread_index() / kWarpLanes][lane_index()] = own;
  sync_block();
  if (thread_index() < kSketchDim) {
    float sum = 0;
    UNROLL for (const auto& each : of_warp) sum += each[thread_index()];
    sums.of[thread_index()] = sum;
  }
  sync_block();
  return sums;
}

// Entries that are not finite count as zero.
template <int kCount, class Locate>
DEVICE void load_finite(const Rows& rows, float (&x)[kCount][kChunkChannels], Locate position_of) {
  Chunk chunks[kCount];
  rows.load(chunks, position_of);
  rows.unpack(chunks, &x[0][0]);
  UNROLL for (auto& chunk : x) {
    UNROLL for (float& entry : chunk) entry = is_finite(entry) ? entry : 0;
  }
}

// A thread's own row times a matrix.
template <int kDim>
DEVICE Sketch project(const Rows& rows, Position row, const Sketch (&matrix)[kDim]) {
  constexpr int kHeld = 4;
  Sketch sketch;
  fill(sketch.of, 0);
  NO_UNROLL for (int first = 0; first < kDim; first += kHeld * kChunkChannels) {
    float x[kHeld][kChunkChannels];
    load_finite(rows, x,
                [&](int i) { return Position{row.row, first + i * kChunkChannels, row.head}; });
    UNROLL for (int c = 0; c < kHeld * kChunkChannels; ++c) {
      const Sketch of_channel = matrix[first + c];
      UNROLL for (int i = 0; i < kSketchDim; ++i) {
        sketch.of[i] = multiply_add(x[c / 8][c % 8], of_channel.of[i], sketch.of[i]);
      }
      pin_if_eager(sketch.of);
    }
  }
  return sketch;
}

// The kernel that finds the matrix that makes a KV head's sketches, with a thread block for each
// side. A thread holds one sampled row of the other side. The heads of a group take turns.
template <int kDim>
class Projector {
 public:
  static DEVICE void run(const Params& params) {
    const int kv_head = block_index() / 2, group = params.query_heads / params.kv_heads;
    const bool is_keys = block_index() % 2;
    const Side own = Side::of(params, is_keys, is_keys ? kv_head : kv_head * group);
    const Side other = Side::of(params, !is_keys, is_keys ? kv_head * group : kv_head);
    const int other_heads = is_keys ? group : 1;

    SHARED Shared shared;
    const int row = shared.rows[thread_index()] = other.sampled_row(thread_index(), other.span());
    find_differences(own, is_keys ? 1 : group, shared);
    sync_block();
    Sketch scores =
        project(other.rows(), {row, 0, int(thread_index() % other_heads)}, shared.differences);
    if (!is_keys) {  // softmax ignores what all keys share
      const Sketch mean = sum_over_block(scores, 1.0f / kSampleRows);
      UNROLL for (int i = 0; i < kSketchDim; ++i) scores.of[i] -= mean.of[i];
    }
    const float unexplained = orthonormalize(scores, shared.basis[thread_index()]);
    if (is_keys && params.diffuse_heads && thread_index() == 0) {
      params.diffuse_heads[kv_head] = unexplained > kDiffuseShare;
    }
    sync_block();
    multiply_by_basis(other, other_heads, shared,
                      own.grouping.projections + int64_t(kv_head) * kDim * kSketchDim);
  }

 private:
  struct Shared {
    Sketch differences[kDim], basis[kSampleRows];
    int rows[kSampleRows];
  };

  // Calls visit(first channel, column) for each chunk of a kDim by kSketchDim matrix.
  template <class Visit>
  static DEVICE void for_each_chunk(Visit visit) {
    constexpr int kChunks = kDim / kChunkChannels;
    NO_UNROLL for (int i = thread_index(); i < kChunks * kSketchDim; i += kQuantizerThreads) {
      visit(i % kChunks * kChunkChannels, i / kChunks);
    }
  }

  static DEVICE void find_differences(const Side& side, int heads, Shared& shared) {
    for_each_chunk([&](int channel, int column) {
      float x[2][kChunkChannels];
      load_finite(side.rows(), x, [&](int i) {
        const int stratum = (column * 88 + i * kSampleRows / 2 + i * 4) % kSampleRows;
        return Position{side.sampled_row(stratum, side.span()), channel, column % heads};
      });
      UNROLL for (int c = 0; c < kChunkChannels; ++c) {
        shared.differences[channel + c].of[column] = x[0][c] - x[1][c];
      }
    });
  }

  // By Gram-Schmidt. Returns the share of the last columns that those before them leave over.
  static DEVICE float orthonormalize(Sketch columns, Sketch& basis) {
    Sketch squares;
    UNROLL for (int i = 0; i < kSketchDim; ++i) squares.of[i] = columns.of[i] * columns.of[i];
    squares = sum_over_block(squares, 1);
    float before = 0, after = 0;
    UNROLL for (int i = kSketchDim - kHeldOut; i < kSketchDim; ++i) before += squares.of[i];

    NO_UNROLL for (int column = 0; column < kSketchDim; ++column) {
      const float own = columns.of[0];
      const Sketch dots = sum_over_block(columns, own);
      const float unit = dots.of[0] > kTiny ? reciprocal(dots.of[0]) : 0;
      basis.of[column] = own * square_root(unit);
      if (column >= kSketchDim - kHeldOut) after += dots.of[0];
      UNROLL for (int i = 1; i < kSketchDim; ++i) {  // and the next column comes first
        columns.of[i - 1] = multiply_add(own, -dots.of[i] * unit, columns.of[i]);
      }
    }
    return after * reciprocal(before);
  }

  // A column of the basis has length 1, so a 16th of these sums cannot overflow the rows' type.
  static DEVICE void multiply_by_basis(const Side& side, int heads, const Shared& shared,
                                       uint16_t* matrix) {
    constexpr int kHeld = 8;
    const Rows rows = side.rows();
    for_each_chunk([&](int channel, int column) {
      float sum[kChunkChannels] = {};
      NO_UNROLL for (int first = 0; first < kSampleRows; first += kHeld) {
        float x[kHeld][kChunkChannels];
        load_finite(rows, x, [&](int i) {
          return Position{shared.rows[first + i], channel, int(uint32_t(first + i) % heads)};
        });
        UNROLL for (int i = 0; i < kHeld * kChunkChannels; ++i) {
          const float weight = shared.basis[first + i / 8].of[column] * (1.0f / 16);
          sum[i % 8] = multiply_add(x[i / 8][i % 8], weight, sum[i % 8]);
        }
      }
      Chunk chunk[1];
      pack(side.tensor, sum, chunk);
      *reinterpret_cast<Chunk*>(matrix + column * kDim + channel) = *chunk;
    });
  }
};

// The kernel in which each warp sketches 16 rows.
template <int kDim, class Mma>
struct Sketcher {
  static DEVICE void run(const Params& params) {
    const Side side = Side::of_part(params, block_index(), ceil_div(params.q.rows, kTileKeys),
                                    ceil_div(params.k.rows, kTileKeys));
    const int64_t kv_head = side.kv_head(params);
    if (is_diffuse(params, kv_head)) return;
    constexpr int kStride = kRowLanes * kChunkChannels, kChunks = kDim / kStride;
    constexpr int kGroups = kSketchDim / kProductColumns;
    const int first_row = side.part * kTileKeys + thread_index() / kWarpLanes * kWarpRows;

    Chunk rows[kLaneRows][kChunks], matrix[kGroups][kChunks];
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      side.rows().load(rows[row],
                       RunPattern<1, kStride>{{first_row + lane_row(row)}, lane_channel(0)});
    }
    UNROLL for (int i = 0; i < kGroups * kChunks; ++i) {
      const int64_t column =
          kv_head * kSketchDim + i / kChunks * kProductColumns + Mma::own_b_row();
      matrix[i / kChunks][i % kChunks] = *reinterpret_cast<const Chunk*>(
          side.grouping.projections + column * kDim + lane_channel(i % kChunks));
    }
    float sketches[kGroups * kProductResults];
    if (side.tensor.is_bfloat16) {
      multiply_rows<Number::kBfloat16, Mma>(sketches, rows, matrix);
    } else {
      multiply_rows<Number::kFloat16, Mma>(sketches, rows, matrix);
    }

    UNROLL for (float& x : sketches) x = absolute(x) <= 65504 ? x : 0;
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      if (first_row + lane_row(row) >= side.tensor.rows) continue;
      PackedSketch& to = side.grouping.sketches[side.first_row() + first_row + lane_row(row)];
      UNROLL for (int n = 0; n < kSketchDim / kRowLanes; n += 2) {
        to.pairs[(first_column() + column_after_first(n)) / 2] =
            pack_float16(sketches[element(row, n)], sketches[element(row, n + 1)]);
      }
    }
  }
};

}  // namespace sageattn
