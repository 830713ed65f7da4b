#pragma once

#include <filesystem>
#include <string>

#include <tessera/io/files/open_file.hpp>

namespace tessera::io {

/// The whole of a regular file, such as a model's config.json. The `Error` for any other path names it and the cause.
inline std::string read_text(const std::filesystem::path& path) {
  const detail::OpenFile file(path);
  return file.read_text(0, file.size());
}

}  // namespace tessera::io
