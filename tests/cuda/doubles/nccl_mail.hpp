#pragma once

#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <system_error>
#include <utility>

#include <tessera/comm/launcher.hpp>

namespace doubles {

/// Letters between the ranks of one communicator: in memory among threads, and in files under mpirun.
class Mail {
 public:
  static bool crosses_processes() { return tessera::detail::find_launcher().variable != nullptr; }

  static std::string new_address() {
    static std::atomic<int> count = 0;
    return "nccl-double-" + std::to_string(getpid()) + "-" + std::to_string(++count);
  }

  Mail(std::string address, int rank) : address_(std::move(address)), rank_(rank) {
    if (files_) std::filesystem::create_directories(folder(rank_));
  }

  void post(int to, const std::string& subject, std::string letter) const {
    const std::string name = name_of(rank_, to, subject);
    if (files_) {
      std::ofstream(name + ".part", std::ios::binary) << letter;
      return std::filesystem::rename(name + ".part", name);
    }
    const std::scoped_lock lock(box().mutex);
    box().letters[name] = std::move(letter);
  }

  std::optional<std::string> take(int from, const std::string& subject) const {
    const std::string name = name_of(from, rank_, subject);
    if (files_) {
      std::ifstream file(name, std::ios::binary | std::ios::ate);
      if (!file) return std::nullopt;
      std::string letter(static_cast<std::size_t>(file.tellg()), '\0');
      file.seekg(0).read(letter.data(), std::ssize(letter));
      std::filesystem::remove(name);
      return letter;
    }
    const std::scoped_lock lock(box().mutex);
    auto found = box().letters.extract(name);
    return found ? std::optional(std::move(found.mapped())) : std::nullopt;
  }

  /// Takes back this rank's unread letters: peers read its buffers, which end with its communicator.
  void withdraw() const {
    std::error_code ignored;
    if (files_) std::filesystem::remove_all(folder(rank_), ignored);
    const std::scoped_lock lock(box().mutex);
    std::erase_if(box().letters, [&](const auto& entry) { return entry.first.starts_with(folder(rank_)); });
  }

 private:
  struct Box {
    std::mutex mutex;
    std::map<std::string, std::string> letters;
  };

  static Box& box() {
    static auto* const only = new Box;
    return *only;
  }

  std::string folder(int rank) const { return root_ + address_ + "-" + std::to_string(rank) + "/"; }
  std::string name_of(int from, int to, const std::string& subject) const {
    return folder(from) + std::to_string(to) + "-" + subject;
  }

  bool files_ = crosses_processes();
  std::string root_ = files_ ? std::filesystem::temp_directory_path().string() + "/" : "";
  std::string address_;
  int rank_;
};

}  // namespace doubles
