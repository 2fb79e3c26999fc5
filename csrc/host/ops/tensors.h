// Checking torch's tensors, and describing them to the kernels. The checks are those that memory
// safety depends on: Python words the errors that users meet.
#pragma once
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "abi/decode_params.h"
#include "host/launch/scratch.h"

namespace sageattn {

using TorchTensor = torch::stable::Tensor;
using MaybeTensor = std::optional<TorchTensor>;
using torch::headeronly::ScalarType;

// The tensors of one call, which must be on one GPU.
class Tensors {
 public:
  explicit Tensors(const TorchTensor& any) : gpu_(any.get_device_index()) {}
  int gpu() const { return gpu_; }

  Tensor rows(const TorchTensor& tensor, int64_t batch, int64_t heads, int64_t rows,
              int64_t channels) const {
    auto* data = static_cast<uint16_t*>(address(tensor));
    require(tensor.sizes().equals({batch, heads, rows, channels}), "shapes do not match");
    const ScalarType dtype = tensor.scalar_type();
    require(dtype == ScalarType::Half || dtype == ScalarType::BFloat16, "unsupported dtype");

    const auto strides = strides_of(tensor);
    const bool is_chunked = is_aligned(data, 16) && strides[3] == 1 && channels % 8 == 0 &&
                            (strides[0] | strides[1] | strides[2]) % 8 == 0;
    return {data,       strides[0],    strides[1],        strides[2],
            strides[3], int32_t(rows), int32_t(channels), dtype == ScalarType::BFloat16,
            is_chunked};
  }

  Mask mask(const TorchTensor& tensor, const Sizes& sizes, int key_shift) const {
    Mask mask = {};
    mask.data = address(tensor);
    const int64_t columns = (sizes.keys + (1 << key_shift) - 1) >> key_shift;
    require(tensor.size(3) == columns && (columns <= 1 || tensor.stride(3) == 1),
            "the mask must have an entry for each key, side by side");
    require(tensor.size(0) > 0, "the mask's shape does not match");
    const auto strides = strides_of(tensor);
    mask.batch_stride = strides[0], mask.head_stride = strides[1], mask.row_stride = strides[2];
    mask.batch = sizes.mask_batch, mask.heads = sizes.mask_heads, mask.rows = sizes.mask_rows;
    mask.type = mask_type(tensor.scalar_type());
    mask.row_shift = sizes.mask_row_shift(), mask.is_of_blocks = key_shift > 0;
    require(
        mask.row_shift || key_shift ? mask.type == MaskType::kBool : mask.type != MaskType::kNone,
        "unsupported dtype of mask");
    require(!key_shift || mask.rows == ceil_div(sizes.queries, kMaskRows),
            "the mask's shape does not match");
    mask.entry_bytes = mask.type == MaskType::kBool ? 1 : mask.type == MaskType::kFloat32 ? 4 : 2;
    return mask;
  }

  // Of a cache with these keys, for so many samples.
  Pages pages(const TorchTensor& k, const MaybeTensor& table, int64_t samples) const {
    require(k.dim() == 4 && (!table || table->dim() == 2), "a cache or its table is misshapen");
    const int64_t count = k.size(0), keys = k.size(2), columns = table ? table->size(1) : 1;
    require(is_countable({count}) && is_countable({keys, columns}) && keys > 0,
            "too many pages or keys, or none");
    Pages pages = {nullptr, 0, int32_t(count), int32_t(columns), int32_t(keys)};
    if (!table) return pages;
    require(columns <= 1 || keys % 16 == 0, "a page must hold a multiple of 16 keys");
    require(table->scalar_type() == ScalarType::Int && table->size(0) == samples &&
                (columns <= 1 || table->stride(1) == 1),
            "the table must have a row of int32 for each sample");
    pages.table = static_cast<const int32_t*>(address(*table));
    pages.table_stride = table->stride(0);
    return pages;
  }

  // `shape` is that of `lses`: [batch, head, row], after [part] if there are several.
  States states(const MaybeTensor& outputs, const MaybeTensor& lses, std::vector<int64_t> shape,
                int64_t channels) const {
    States states = {};
    const auto locate = [&](const TorchTensor& tensor, int64_t* strides) {
      require(tensor.sizes().equals(shape), "shapes do not match");
      std::copy_n(tensor.strides().begin(), shape.size(), strides);
      return address(tensor);
    };
    const int first = 4 - shape.size();
    if (lses) {
      require(lses->scalar_type() == ScalarType::Float, "a log-sum-exp must be float32");
      states.lses = static_cast<float*>(locate(*lses, states.lse_strides + first));
    }
    if (outputs) {
      shape.push_back(channels);
      states.outputs = locate(*outputs, states.output_strides + first);
      states.type = state_type(outputs->scalar_type());
    }
    return states;
  }

  template <class T>
  T* flat(const TorchTensor& tensor, ScalarType dtype, int64_t elements,
          int alignment = alignof(T)) const {
    void* data = address(tensor);
    require(tensor.scalar_type() == dtype && tensor.is_contiguous() && tensor.numel() >= elements,
            "a buffer is too small, strided, or of the wrong dtype");
    require(is_aligned(data, alignment), "a buffer is misaligned");
    return static_cast<T*>(data);
  }

  void* address(const TorchTensor& tensor) const {
    require(tensor.is_cuda() && tensor.get_device_index() == gpu_, "tensors must be on one GPU");
    return tensor.data_ptr();
  }

 private:
  // The four strides, with 0 for a dimension of size 1.
  static std::array<int64_t, 4> strides_of(const TorchTensor& tensor) {
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    std::array<int64_t, 4> used;
    for (int dim = 0; dim < 4; ++dim) used[dim] = sizes[dim] == 1 ? 0 : strides[dim];
    return used;
  }

  static bool is_aligned(const void* pointer, int bytes) {
    return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
  }

  static MaskType mask_type(ScalarType dtype) {
    if (dtype == ScalarType::Bool) return MaskType::kBool;
    if (dtype == ScalarType::Half) return MaskType::kFloat16;
    if (dtype == ScalarType::BFloat16) return MaskType::kBfloat16;
    return dtype == ScalarType::Float ? MaskType::kFloat32 : MaskType::kNone;
  }

  static StateType state_type(ScalarType dtype) {
    if (dtype == ScalarType::Float) return StateType::kFloat32;
    require(dtype == ScalarType::Half || dtype == ScalarType::BFloat16, "unsupported dtype");
    return dtype == ScalarType::Half ? StateType::kFloat16 : StateType::kBfloat16;
  }

  int gpu_;
};

}  // namespace sageattn
