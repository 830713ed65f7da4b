#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include <tessera/array/array.hpp>
#include <tessera/core/format.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/memory/storage.hpp>
#include <tessera/io/files/staging_folder.hpp>
#include <tessera/io/transfer/pieces.hpp>
#include <tessera/io/transfer/replica_parts.hpp>

namespace tessera::detail {

/// Where a tensor lies in the files of a save.
struct SavedPlace {
  std::size_t file = 0;
  std::int64_t start = 0;  ///< In bytes.
};

/// The box of `array` that this rank writes to a shared disk, if any. Replicas that are `equal` divide the work, and of
/// others the first does it.
inline std::optional<Box> box_to_write(const Array& array, bool equal) {
  const Distribution& where = array.distribution();
  if (array.count() == 0) return std::nullopt;
  const ReplicaParts parts(where, row_major_order(where.shape.size()));
  if (equal && parts.is_divided()) return parts.own();
  if (where.mesh && !where.mesh->is_first_along(broadcast_axes(where.sbp))) return std::nullopt;
  return array.box;
}

/// A copy in host memory of a box of a tensor, which any thread can write to its place.
class CopiedBox {
 public:
  CopiedBox(const Array& array, const Box& box, const SavedPlace& place)
      : box_(box),
        shape_(array.shape()),
        width_(static_cast<std::int64_t>(array.elements().size)),
        place_(place),
        bytes_(std::make_unique<Storage>(&Cpu::allocator, array.elements().bytes(box.shape.product()))) {
    array.elements().download(box.shape, {bytes_->data(), row_major_strides(box.shape)},
                              {array.data_at(box), array.strides});
  }

  /// Each run of the box that is one run in the file too is one write. The copy is freed.
  void write(StagedWriter& writer) {
    int outer = box_.shape.size();
    std::int64_t run = 1;
    for (bool whole = true; whole && outer > 0;) {
      run *= box_.shape[--outer];
      whole = box_.shape[outer] == shape_[outer];
    }
    const Dims strides = row_major_strides(shape_);
    const auto* from = static_cast<const std::byte*>(bytes_->data());
    for (std::int64_t i = 0; i < box_.shape.product() / run; ++i, from += run * width_) {
      std::int64_t index = dot(box_.offset, strides);
      for (std::int64_t axis = outer - 1, rest = i; axis >= 0; rest /= box_.shape[axis--])
        index += rest % box_.shape[axis] * strides[axis];
      writer.write(place_.file, place_.start + index * width_, {from, static_cast<std::size_t>(run * width_)});
    }
    bytes_.reset();
  }

 private:
  Box box_;
  Dims shape_;
  std::int64_t width_;
  SavedPlace place_;
  std::unique_ptr<Storage> bytes_;
};

}  // namespace tessera::detail
