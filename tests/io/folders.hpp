#pragma once

#include <doctest/doctest.h>

#include <cstdint>
#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include <data/fixtures.hpp>
#include <support/transports.hpp>
#include <tessera/io/transfer/all_ranks.hpp>

namespace tessera::test::io_folders {

using Path = std::filesystem::path;
using Names = std::set<std::string>;

/// What tests/io/python_check.py writes or checks.
inline const Path files = Path(TESSERA_TEST_DIR) / "io" / "files";

/// Gives all ranks rank 0's folder, be they threads or processes.
inline void in_folder(int ranks, detail::FunctionRef<void(World&, const Path&)> body) {
  const TemporaryFolder own;
  on_ranks(ranks, [&](World& world) {
    const detail::AllRanks all("in_folder");
    std::vector<std::int64_t> letters;
    for (const unsigned char letter : own.path.native()) letters.push_back(world.rank() == 0 ? letter : 0);
    all.maximise(letters);
    body(world, std::string(letters.begin(), letters.end()));
    all.maximise(letters);  // So that the folder outlives every rank's use.
  });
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
