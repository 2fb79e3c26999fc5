// Finding a sample's keys in a cache, whose tensors are [page, head, key, channel].
#pragma once
#include "common/base/rows.h"

namespace sageattn {

// The page that holds one of a sample's `end` keys. It is the caller's, so it may be anything.
DEVICE int page_of(const Pages& pages, int sample, int key, int end) {
  const int column = uint32_t(key) / pages.keys;
  if (key >= end || column >= pages.columns) return -1;
  return pages.table ? pages.table[sample * pages.table_stride + column] : sample;
}

// The rows of that page, numbered as the sample's keys. A page that does not exist reads as zeros.
DEVICE Rows page_rows(const Pages& pages, const Tensor& tensor, int page, int head, int key,
                      int end) {
  const bool exists = uint32_t(page) < uint32_t(pages.count);
  const int first = uint32_t(key) / pages.keys * pages.keys;
  return {tensor, page, head, {-first, exists ? minimum(end, first + pages.keys) : 0}};
}

}  // namespace sageattn
