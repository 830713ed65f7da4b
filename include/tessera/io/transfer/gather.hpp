#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <tessera/array/array.hpp>
#include <tessera/core/format.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/io/transfer/all_ranks.hpp>
#include <tessera/io/transfer/pieces.hpp>

namespace tessera::detail {

/// Brings tensors to rank 0's host memory, a piece at a time. Of replicas it takes the first, as `eval()` does.
class PieceGatherer {
 public:
  explicit PieceGatherer(const AllRanks& all) : all_(&all), rank_(all.communicator().rank()) {}

  /// Every rank calls it. On rank 0, `take` gets the bytes of the whole tensor, in row-major order.
  void gather(const Array& array, FunctionRef<void(std::span<const std::byte>)> take) {
    const Distribution& where = array.distribution();
    std::vector<Part> parts;
    for (int position = 0; where.mesh && position < where.mesh->size(); ++position) {
      const Coordinate coordinate = where.mesh->coordinate_at(position);
      if (where.mesh->index_along(coordinate, broadcast_axes(where.sbp)) == 0)
        parts.push_back({where.mesh->rank_at(position), where.box_at(coordinate)});
    }
    if (!where.mesh) parts.push_back({0, array.box});
    const bool travels = parts.size() > 1 || parts[0].rank != 0;
    if (!travels && rank_ != 0) return;

    for_each_piece(Box::whole(where.shape), row_major_order(where.shape.size()), [&](const Box& piece) {
      if (rank_ != 0) return send(array, parts, piece);
      assemble(array, parts, piece, travels);
      take(piece_);
    });
  }

 private:
  struct Part {
    int rank;
    Box box;
  };

  static constexpr const Elements& bytes = elements_of<Cpu, std::uint8_t>;

  /// The shape of a dense box whose elements are single bytes.
  static Dims in_bytes(Dims shape, const Elements& elements) {
    if (shape.size() == 0) shape.push_back(1);
    shape[shape.size() - 1] *= static_cast<std::int64_t>(elements.size);
    return shape;
  }

  void exchange(const Array& array, std::span<const Transfer> transfers) const {
    Call call{Collective::gather, all_->op(), &bytes, array.shape()};
    call.root = 0;
    all_->communicator().exchange(all_->group(), call, transfers);
  }

  void send(const Array& array, const std::vector<Part>& parts, const Box& piece) {
    std::vector<Transfer> transfers(all_->group().size());
    for (const Part& part : parts) {
      const std::optional<Box> box = part.rank == rank_ ? intersect(part.box, piece) : std::nullopt;
      if (!box) continue;
      packed_.resize(array.elements().bytes(box->shape.product()));
      array.elements().download(box->shape, {packed_.data(), row_major_strides(box->shape)},
                                {array.data_at(*box), array.strides});
      transfers[0] = {packed_.data(), std::ssize(packed_)};
    }
    exchange(array, transfers);
  }

  void assemble(const Array& array, const std::vector<Part>& parts, const Box& piece, bool travels) {
    const Elements& elements = array.elements();
    const Dims strides = row_major_strides(piece.shape);
    const auto place_of = [&](const Box& box) {
      return elements.advance(piece_.data(), dot(box.offset, strides) - dot(piece.offset, strides));
    };
    piece_.resize(elements.bytes(piece.shape.product()));
    if (travels) packed_.resize(piece_.size());

    std::vector<Transfer> transfers(travels ? all_->group().size() : 0);
    std::vector<std::pair<Box, const void*>> arrivals;
    std::byte* next = packed_.data();
    for (const Part& part : parts) {
      const std::optional<Box> box = intersect(part.box, piece);
      if (!box) continue;
      if (part.rank == 0) {
        elements.download(box->shape, {place_of(*box), strides}, {array.data_at(*box), array.strides});
        continue;
      }
      const auto count = static_cast<std::int64_t>(elements.bytes(box->shape.product()));
      transfers[static_cast<std::size_t>(part.rank)] = {.receive = next, .receive_count = count};
      arrivals.emplace_back(*box, std::exchange(next, next + count));
    }
    if (travels) exchange(array, transfers);
    for (const auto& [box, data] : arrivals) {
      const Dims shape = in_bytes(box.shape, elements);
      bytes.copy(shape, {place_of(box), row_major_strides(in_bytes(piece.shape, elements))},
                 {data, row_major_strides(shape)});
    }
  }

  const AllRanks* all_;
  int rank_;
  std::vector<std::byte> piece_;
  std::vector<std::byte> packed_;
};

}  // namespace tessera::detail
