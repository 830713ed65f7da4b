#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include <tessera/comm/together.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/device/process.hpp>
#include <tessera/device/rank_devices.hpp>
#include <tessera/io/files/staging_folder.hpp>
#include <tessera/io/safetensors/destination.hpp>
#include <tessera/io/transfer/all_ranks.hpp>
#include <tessera/io/transfer/own_part.hpp>

namespace tessera::detail {

/// What is left of a save when training goes on. A thread writes this rank's copies, and says so in the staging folder,
/// since only the rank's own thread may communicate. Rank 0's thread commits when all have.
class BackgroundSave {
 public:
  /// The first `writers` ranks have parts to write. Only rank 0 has the `destination`.
  BackgroundSave(std::string_view op, StagingFolder staging, std::unique_ptr<SaveDestination> destination,
                 std::vector<CopiedBox> copies, int writers)
      : op_(op),
        staging_(std::move(staging)),
        destination_(std::move(destination)),
        copies_(std::move(copies)),
        writers_(writers) {
    try {
      thread_ = std::thread([this] { run(); });
    } catch (const std::system_error&) {
      run();
    }
  }
  BackgroundSave(const BackgroundSave&) = delete;
  BackgroundSave& operator=(const BackgroundSave&) = delete;
  ~BackgroundSave() { give_up(); }

  /// Every rank calls it, and all throw if the save has failed on one.
  void wait() {
    if (!reported_) {
      refuse_in_captured_step("waiting for a save");
      const AllRanks all(op_);
      all.communicator().refuse_forked_child(op_);
      if (rank_ != 0) join();
      reported_ = true;
      outcome_ = failure_of([&] { share_failure(op_, all.group(), rank_ != 0 ? failure_ : std::nullopt); });
      tell(outcome_ ? News::given_up : News::all_written);
      join();
      if (!outcome_) outcome_ = failure_of([&] { share_failure(op_, all.group(), failure_); });
    }
    if (outcome_) fail(*outcome_);
  }

  /// For the end of a rank: it does not communicate, and throws this rank's failure unless `wait` has.
  void finish(FunctionRef<void()> check_alive) {
    if (reported_ || process_.was_forked()) return;
    for (; !ended_; std::this_thread::sleep_for(std::chrono::milliseconds(1))) check_alive();
    join();
    reported_ = true;
    if (failure_) fail(*(outcome_ = text(op_, ": ", *failure_)));
  }

  void give_up() {
    if (process_.was_forked()) {  // The thread and the files are the parent's.
      if (thread_.joinable()) std::ignore = new std::thread(std::move(thread_));
      std::ignore = destination_.release();
      return;
    }
    tell(News::given_up);
    join();
  }

  [[nodiscard]] bool is_reported() const { return reported_; }

 private:
  using Clock = std::chrono::steady_clock;
  enum class News : std::uint8_t { none, all_written, given_up };

  void tell(News news) {
    {
      const std::scoped_lock lock(mutex_);
      news_ = news;
    }
    told_.notify_one();
  }

  void join() {
    if (thread_.joinable()) thread_.join();
  }

  void run() {
    const auto attempt = [&](FunctionRef<void()> step) {
      if (std::optional<std::string> failure = failure_of(step); !failure_) failure_ = std::move(failure);
    };
    attempt([&] {
      StagedWriter writer(staging_, rank_ != 0);
      for (CopiedBox& copy : copies_) {
        require(news_ != News::given_up, "a failure elsewhere has stopped it");
        copy.write(writer);
      }
      writer.finish();
    });
    copies_.clear();
    attempt([&] {
      if (rank_ == 0 && others_have_written() && !failure_) destination_->commit();
      if (rank_ != 0 && rank_ < writers_) staging_.report(rank_, !failure_);
    });
    destination_.reset();
    // The job may be killed before it looks.
    if (failure_)
      print_last_words(text("saving ", staging_.path().native(), " failed on rank ", rank_, ": ", *failure_));
    ended_ = true;
  }

  /// Waits for those that fail too, so that the removal of the folder is nobody's failure.
  bool others_have_written() {
    Clock::time_point since = Clock::now();  // Of the last report.
    std::chrono::milliseconds pause(1);
    for (int known = 0;; pause = std::min(2 * pause, std::chrono::milliseconds(200))) {
      const auto [written, failed] = staging_.reports();
      if (written + failed == writers_ - 1) return failed == 0;
      if (std::exchange(known, written + failed) != written + failed) since = Clock::now();
      require(Clock::now() - since <= std::chrono::duration<double>(timeout_), "time-out after ", timeout_,
              " s: ", writers_ - 1 - known,
              " ranks have not written their parts. If the disk is that slow, raise .timeout");
      std::unique_lock lock(mutex_);
      if (!told_.wait_for(lock, pause, [&] { return news_ != News::none; })) continue;
      require(news_ == News::all_written, "a failure elsewhere has stopped it");
      return true;
    }
  }

  std::string_view op_;
  StagingFolder staging_;
  std::unique_ptr<SaveDestination> destination_;
  std::vector<CopiedBox> copies_;
  int writers_;
  int rank_ = current<RankContext>()->rank;
  double timeout_ = current<RankContext>()->timeout;
  OwningProcess process_;
  std::optional<std::string> failure_;  // This rank's, which is the thread's to write until it ends.
  std::optional<std::string> outcome_;  // What the program has been told.
  bool reported_ = false;
  std::atomic<bool> ended_ = false;
  std::atomic<News> news_ = News::none;
  std::mutex mutex_;
  std::condition_variable told_;
  std::thread thread_;
};

/// Holds a rank's last background save, so that it ends before the rank does, whether or not the program waits for it.
class TESSERA_VISIBLE LastSave final : public DeviceRuntime {
 public:
  static void set(std::shared_ptr<BackgroundSave> save, const std::filesystem::path& path) {
    [[maybe_unused]] static const int at_exit = std::atexit([] {
      if (LastSave* last = current<LastSave>(); last != nullptr && failure_of([&] { last->synchronize(); }))
        std::_Exit(EXIT_FAILURE);
    });
    if (current<LastSave>() == nullptr) current<RankDevices>()->add(std::make_unique<LastSave>());
    current<LastSave>()->save_ = std::move(save);
    current<LastSave>()->path_ = absolute(path);
  }

  /// Whether a save that has not been waited for may replace that file.
  static bool replaces(const std::filesystem::path& file) {
    const LastSave* last = current<LastSave>();
    std::error_code either_is_missing;
    return last != nullptr && !last->save_->is_reported() && equivalent(last->path_, file, either_is_missing);
  }

  /// Every save and load starts with it, on all ranks.
  static void wait() {
    if (const LastSave* last = current<LastSave>(); last != nullptr && !last->save_->is_reported()) last->save_->wait();
  }

  ~LastSave() override {
    if (save_) save_->give_up();
  }

  void synchronize() override {
    save_->finish([] { current<RankDevices>()->check_alive(); });
  }

 private:
  std::shared_ptr<BackgroundSave> save_;
  std::filesystem::path path_;
  Current<LastSave> current_{*this};
};

}  // namespace tessera::detail
