#pragma once

#include <filesystem>
#include <string_view>

#include <tessera/core/step_watch.hpp>
#include <tessera/io/files/replacement.hpp>
#include <tessera/io/transfer/all_ranks.hpp>

namespace tessera::io {

/// Replaces a file, such as a model's config.json, as `save` does: every rank calls it, rank 0 writes, and until it
/// returns the path holds what it held before.
inline void write_text(const std::filesystem::path& path, std::string_view content) {
  detail::refuse_in_captured_step("write_text");
  const detail::AllRanks all("io::write_text");
  all.run([&] {
    if (all.communicator().rank() != 0) return;
    detail::ReplacementFile file(path);
    file.write(content.data(), content.size());
    file.commit();
  });
}

}  // namespace tessera::io
