#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <string>
#include <system_error>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/data/image/listing.hpp>

// A label is a class folder's place among the others, so a validation folder that lacks a class shifts the later ones.

namespace tessera::detail {

inline std::string lowercase_name(const std::filesystem::path& folder) {
  std::string name = folder.filename().string();
  for (char& letter : name)
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  return name;
}

/// None if the folder cannot be listed, which is an error only for those who read it.
inline std::vector<std::string> classes_in(const std::filesystem::path& folder) try {
  std::vector<std::string> left_out;
  return FolderListing(folder, true, left_out).folders;
} catch (const Error&) {
  return {};
}

/// Fails if `root` is named as a validation or test set, and the training folders beside it that share any of its
/// `classes` all give one of them another label.
inline void check_against_training(const std::filesystem::path& root, const std::vector<std::string>& classes) {
  std::error_code error;
  const std::filesystem::path own = absolute(root / "", error).lexically_normal().parent_path();
  const std::string name = lowercase_name(own);
  if (!name.starts_with("val") && !name.starts_with("test") && !name.starts_with("eval")) return;
  std::string conflict;
  for (std::filesystem::directory_iterator beside(own.parent_path(), error), end; !error && beside != end;
       beside.increment(error)) {
    if (!lowercase_name(beside->path()).starts_with("train")) continue;
    const std::vector<std::string> theirs = classes_in(beside->path());
    bool shares = false;
    bool agrees = true;
    for (std::size_t label = 0; label < classes.size() && agrees; ++label) {
      const auto found = std::lower_bound(theirs.begin(), theirs.end(), classes[label]);
      if (found == theirs.end() || *found != classes[label]) continue;
      const auto other = static_cast<std::size_t>(found - theirs.begin());
      shares = true;
      agrees = other == label;
      if (!agrees)
        conflict = text("\"", *found, "\" would be label ", label, " in ", own.string(), " but is ", other, " in ",
                        beside->path().string());
    }
    if (shares && agrees) return;
  }
  require(conflict.empty(), "ImageFolder: ", conflict,
          ". Pass {.classes = training.classes()}, or give both the same class folders, which may be empty");
}

}  // namespace tessera::detail
