#pragma once

#include <doctest/doctest.h>
#include <unistd.h>

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include <support/transports.hpp>
#include <tessera/io/all_ranks.hpp>

namespace tessera::test::io_folders {

using Path = std::filesystem::path;
using Names = std::set<std::string>;

/// What tests/io/python_check.py writes or checks.
inline const Path files = Path(TESSERA_TEST_DIR) / "io" / "files";

inline Path folder_of(std::int64_t process) {
  return std::filesystem::temp_directory_path() / detail::text("tessera-io-", process);
}

/// An empty folder for the length of a test.
struct Folder {
  Folder() {
    remove_all(path);
    create_directories(path);
  }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() { remove_all(path); }

  Path path = folder_of(getpid());
};

/// Gives all ranks one folder, be they threads or processes.
inline void in_folder(int ranks, detail::FunctionRef<void(World&, const Path&)> body) {
  const Folder own;
  on_ranks(ranks, [&](World& world) {
    const detail::AllRanks all("in_folder");
    std::vector<std::int64_t> process{getpid()};
    all.maximise(process);
    body(world, folder_of(process[0]));
    all.maximise(process);
  });
}

inline std::string content_of(const Path& path) {
  std::ostringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  return content.str();
}

inline Path written(const Path& path, const std::string& content) {
  std::ofstream(path, std::ios::binary) << content;
  return path;
}

inline Names names_in(const Path& folder) {
  Names names;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) names.insert(entry.path().filename());
  return names;
}

/// `work` must throw a message with each of `parts`.
inline void check_refused(detail::FunctionRef<void()> work, const std::vector<std::string>& parts) {
  const std::string message = detail::failure_of(work).value_or("no error");
  for (const std::string& part : parts) CHECK_MESSAGE(message.find(part) != std::string::npos, part, " in: ", message);
}

}  // namespace tessera::test::io_folders
