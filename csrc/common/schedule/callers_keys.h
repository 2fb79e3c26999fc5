// Where an exact mainloop finds one KV head's keys and values: in a batch, a packed one or pages.
#pragma once
#include "common/schedule/blocks.h"
#include "common/schedule/live_keys.h"
#include "common/schedule/pages.h"

namespace sageattn {

// It lives in shared memory.
struct CallersKeys {
  CallersKeys() = default;
  DEVICE CallersKeys(const Params& params, const Work& work)
      : batch(work.batch),
        head(work.kv_head - work.batch * params.kv_heads),
        span(sequence_of(params, batch).keys),
        live(params, batch, head) {}

  DEVICE int page(const Params& params, int key) const {
    return page_of(params.pages, batch, key, span.count);
  }
  // Rows of k or v that hold the aligned 16 keys around `key`.
  DEVICE Rows rows_around(const Params& params, const Tensor& tensor, int key) const {
    if (!params.key_counts) return {tensor, batch, head, span};
    return page_rows(params.pages, tensor, page(params, key), head, key, span.count);
  }

  int batch, head;
  Span span;
  LiveKeys live;
};

}  // namespace sageattn
