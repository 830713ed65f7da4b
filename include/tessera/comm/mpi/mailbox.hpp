#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <type_traits>
#include <utility>
#include <vector>

#include <tessera/comm/call.hpp>
#include <tessera/comm/mpi/channel.hpp>

// The short messages by which ranks check each other.

namespace tessera::detail {

/// A call as it travels.
struct CallHeader {
  CallHeader() = default;
  CallHeader(const Call& call, std::uint64_t group)
      : shape(call.shape),
        layout(hash_combine(call.layout, static_cast<std::int64_t>(group))),
        members(group),
        from(call.from),
        to(call.to),
        root(call.root),
        kind(call.kind),
        op(call.op) {
    call.dtype().copy(dtype.data(), dtype.size() - 1);
    call.device().copy(device.data(), device.size() - 1);
    call.origin.copy(origin.data(), origin.size() - 1);
  }

  /// The call, which points into this header.
  [[nodiscard]] Call call() const {
    return {kind, origin.data(), nullptr, shape, op, from, to, layout, root, dtype.data(), device.data()};
  }

  Dims shape;
  std::uint64_t layout = 0;
  std::uint64_t members = 0;  ///< A hash of the group's ranks.
  std::int64_t send_count = 0;
  MeshSbp from;
  MeshSbp to;
  int root = -1;
  Collective kind = Collective::none;
  ReduceOp op = ReduceOp::sum;
  std::array<char, 10> dtype{};
  std::array<char, 8> device{};
  std::array<char, 64> origin{};
};

/// What some ranks of a large group say about their call, in a form whose size does not depend on how many they are.
struct Digest {
  std::uint64_t least = 0;  ///< Of the calls' hashes.
  std::uint64_t most = 0;
  /// Both ranks of a pair add, bit by bit, what they know about the pair. So it ends as 0 if all pairs agree.
  std::uint64_t balance = 0;
  bool native = false;  ///< Whether all of them can use MPI's own collective.

  void merge(const Digest& other) {
    *this = {std::min(least, other.least), std::max(most, other.most), balance ^ other.balance, native && other.native};
  }
  [[nodiscard]] bool agrees() const { return least == most && balance == 0; }
};

/// The start of a letter. Data may follow it.
struct alignas(16) Envelope {
  enum class Kind : std::uint8_t {
    header,
    digest,    ///< It ends before `header`.
    shutdown,  ///< The origin says how the rank left, and its counts of calls in each lane follow.
  };

  Kind kind = Kind::header;
  Lane lane = Lane::blocking;  ///< The sender's.
  std::uint64_t number = 0;    ///< Among the calls of the two ranks in that lane.
  std::uint64_t passed = 0;    ///< See `MpiChannel::passed`.
  Digest digest{};
  CallHeader header{};
};

static_assert(std::is_trivially_copyable_v<Envelope>);

/// An envelope and the data after it, in one block.
class Letter {
 public:
  /// The most data.
  static constexpr std::size_t capacity = 8192;

  Letter() = default;
  Letter(const Envelope& envelope, const void* data, std::size_t bytes)
      : size_(envelope.kind == Envelope::Kind::digest ? offsetof(Envelope, header) : sizeof(Envelope) + bytes),
        block_(new(operator new(sizeof(Envelope) + bytes)) Envelope(envelope)) {
    if (bytes > 0) std::memcpy(static_cast<void*>(block_.get() + 1), data, bytes);
  }

  explicit operator bool() const { return block_ != nullptr; }
  const Envelope* operator->() const { return block_.get(); }
  [[nodiscard]] const void* data() const { return block_.get() + 1; }

  /// The letter must outlive the message.
  void send(MpiMessages& messages, int to) const { messages.send(to, MpiChannel::letter_tag, block_.get(), size_); }

 private:
  struct Free {
    void operator()(Envelope* block) const { operator delete(block); }
  };

  std::size_t size_ = 0;
  std::unique_ptr<Envelope, Free> block_;
};

/// Takes every letter that comes, and keeps it until a call asks for it. So nothing is posted for each peer, and a rank
/// also hears of calls that it does not make. One rank's letters arrive in order.
class MpiMailbox {
 public:
  explicit MpiMailbox(MpiChannel& channel)
      : channel_(&channel), boxes_(static_cast<std::size_t>(channel.size())), sent_(boxes_.size()) {}
  MpiMailbox(const MpiMailbox&) = delete;
  MpiMailbox& operator=(const MpiMailbox&) = delete;
  ~MpiMailbox() { close(); }

  [[nodiscard]] MpiChannel& channel() const { return *channel_; }
  /// The letters that have come so far.
  [[nodiscard]] std::int64_t arrivals() const { return arrivals_; }
  /// The same for those that are no digests.
  [[nodiscard]] std::int64_t news() const { return news_; }

  void send(MpiMessages& messages, int to, const Letter& letter) {
    ++sent_[static_cast<std::size_t>(to)];
    letter.send(messages, to);
  }

  /// Lets MPI work, and says whether a letter has come.
  bool poll() {
    listen();
    int done = 0;
    MPI_Status status;
    check_mpi(MPI_Test(&request_, &done, &status), "MPI_Test");
    if (done == 0) return false;
    int size = 0;
    check_mpi(MPI_Get_count(&status, MPI_BYTE, &size), "MPI_Get_count");
    const Envelope& envelope = landing_->envelope;
    const std::size_t bytes = std::max(static_cast<std::size_t>(size), sizeof(Envelope)) - sizeof(Envelope);
    Box& box = boxes_[static_cast<std::size_t>(status.MPI_SOURCE)];
    const bool is_shutdown = envelope.kind == Envelope::Kind::shutdown;
    (is_shutdown ? box.shutdowns : box.in(counterpart(envelope.lane)))
        .emplace_back(envelope, landing_->data.data(), bytes);
    ++arrivals_;
    news_ += envelope.kind == Envelope::Kind::digest ? 0 : 1;
    listen();
    return true;
  }

  /// Empty if it has not come. `lane` is this rank's.
  Letter take(int from, Lane lane, std::uint64_t number, Envelope::Kind kind) {
    std::vector<Letter>& letters = boxes_[static_cast<std::size_t>(from)].in(lane);
    const auto found = std::find_if(letters.begin(), letters.end(),
                                    [&](const Letter& each) { return each->number == number && each->kind == kind; });
    if (found == letters.end()) return {};
    Letter letter = std::move(*found);
    letters.erase(found);
    return letter;
  }

  /// The first header of a call that `from` has made and this rank has not, or null.
  [[nodiscard]] const Letter* ahead(int from, Lane lane) {
    for (const Letter& each : boxes_[static_cast<std::size_t>(from)].in(lane))
      if (each->kind == Envelope::Kind::header && each->number >= channel_->calls(from, lane)) return &each;
    return nullptr;
  }

  /// Oldest first. A rank that has left one launch may leave the next before this one has looked.
  std::vector<Letter>& shutdowns(int from) { return boxes_[static_cast<std::size_t>(from)].shutdowns; }

  /// Drops the headers that were sent in a stall, and came when it was over. No call of `lane` may be under way.
  void forget_old(Lane lane) {
    for (int from = 0; from < channel_->size(); ++from)
      std::erase_if(boxes_[static_cast<std::size_t>(from)].in(lane),
                    [&](const Letter& each) { return each->number < channel_->calls(from, lane); });
  }

  /// Leaves no letter in flight. Collective, for when no rank sends any more.
  void drain() {
    for (const std::int64_t expected = channel_->total_for_this_rank(sent_); arrivals_ < expected;) poll();
  }

  /// Takes the posted receive back.
  void close() {
    if (request_ == MPI_REQUEST_NULL || mpi_has_ended()) return;
    check_mpi(MPI_Cancel(&request_), "MPI_Cancel");
    check_mpi(MPI_Wait(&request_, MPI_STATUS_IGNORE), "MPI_Wait");
  }

 private:
  struct Box {
    std::array<std::vector<Letter>, all_lanes.size()> lanes;
    std::vector<Letter> shutdowns;

    std::vector<Letter>& in(Lane lane) { return lanes[static_cast<std::size_t>(lane)]; }
  };

  struct Landing {
    Envelope envelope;
    std::array<std::byte, Letter::capacity> data;
  };

  void listen() {
    if (request_ != MPI_REQUEST_NULL) return;
    check_mpi(MPI_Irecv(landing_.get(), sizeof(Landing), MPI_BYTE, MPI_ANY_SOURCE, MpiChannel::letter_tag,
                        channel_->comm(), &request_),
              "MPI_Irecv");
  }

  MpiChannel* channel_;
  std::vector<Box> boxes_;          // By rank.
  std::vector<std::int64_t> sent_;  // By rank.
  std::unique_ptr<Landing> landing_ = std::make_unique<Landing>();
  MPI_Request request_ = MPI_REQUEST_NULL;
  std::int64_t arrivals_ = 0;
  std::int64_t news_ = 0;
};

}  // namespace tessera::detail
