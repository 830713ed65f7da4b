#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/data/image/file.hpp>

// Finds the images in a tree of folders. What it cannot look at is an error, since that may be a class or a sample.

namespace tessera::detail {

enum class EntryKind : std::uint8_t { folder, image, other, unknown };

/// What the extension says of a file, which spares opening it. Formats that we cannot decode count as images: such a
/// photo must be an error, not left out. The others are the notes that data sets keep beside each photo.
inline EntryKind kind_by_extension(std::string_view name) {
  constexpr std::array<std::string_view, 17> images{".jpg",  ".jpeg", ".jpe", ".jfif", ".jif",  ".png",
                                                    ".webp", ".bmp",  ".gif", ".tif",  ".tiff", ".heic",
                                                    ".heif", ".avif", ".jxl", ".ppm",  ".pgm"};
  constexpr std::array<std::string_view, 7> notes{".txt", ".json", ".xml", ".xmp", ".csv", ".npy", ".mat"};
  std::string extension(name.substr(std::min(name.rfind('.'), name.size())));
  for (char& letter : extension)
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  if (std::find(images.begin(), images.end(), extension) != images.end()) return EntryKind::image;
  return std::find(notes.begin(), notes.end(), extension) != notes.end() ? EntryKind::other : EntryKind::unknown;
}

/// Never `unknown`. Files in the root belong to no class, so there they are all `other`.
inline EntryKind kind_of_entry(const std::filesystem::directory_entry& entry, std::string_view name, bool in_root) {
  // macOS archives and Synology disks keep something beside each photo, and the top of an ext4 disk has the last.
  if (name.starts_with('.') || name == "__MACOSX" || name == "@eaDir" || name == "lost+found") return EntryKind::other;
  std::error_code error;
  if (entry.is_directory(error)) return EntryKind::folder;
  // A dangling link with an image's name keeps its place, and reading it is the error.
  if (const EntryKind named = kind_by_extension(name); named != EntryKind::unknown)
    return in_root ? EntryKind::other : named;
  if (error)
    fail("ImageFolder: cannot follow ", entry.path().string(), ", which may be ", in_root ? "a class" : "photos", ": ",
         error.message(), ". Restore what it links to, or remove it");
  if (in_root || !entry.is_regular_file(error)) return EntryKind::other;
  try {
    return image_format(ImageFile(entry.path()).start()) == ImageFormat::unknown ? EntryKind::other : EntryKind::image;
  } catch (const Error& fault) {
    fail("ImageFolder: ", entry.path().string(), " may be a photo, but ", fault.what());
  }
}

/// The names in one folder, sorted by their bytes. It adds the paths of all else to `left_out`.
struct FolderListing {
  std::vector<std::string> folders;
  std::vector<std::string> images;

  FolderListing(const std::filesystem::path& folder, bool is_root, std::vector<std::string>& left_out) {
    std::error_code error;
    for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
         entry.increment(error)) {
      std::string name = entry->path().filename().string();
      const EntryKind kind = kind_of_entry(*entry, name, is_root);
      if (kind == EntryKind::other) {
        left_out.push_back(entry->path().string());
      } else {
        (kind == EntryKind::folder ? folders : images).push_back(std::move(name));
      }
    }
    require(!error, "ImageFolder: cannot list ", folder.string(), ": ", error.message());
    std::sort(folders.begin(), folders.end());
    std::sort(images.begin(), images.end());
  }
};

inline std::filesystem::path real_folder(const std::filesystem::path& folder) {
  std::error_code error;
  std::filesystem::path real = std::filesystem::canonical(folder, error);
  require(!error, "ImageFolder: cannot list ", folder.string(), ": ", error.message());
  return real;
}

/// Adds the images in and below `folder`, by folder. Links are followed, except to one of the real folders `above`, or
/// to a folder that holds one.
inline void find_images(const std::filesystem::path& folder, std::vector<std::filesystem::path> above,
                        std::map<std::string, std::vector<std::string>>& found, std::vector<std::string>& left_out) {
  const std::filesystem::path real = real_folder(folder);
  for (const std::filesystem::path& ancestor : above) {
    if (std::mismatch(real.begin(), real.end(), ancestor.begin(), ancestor.end()).first != real.end()) continue;
    left_out.push_back(folder.string());
    return;
  }
  above.push_back(real);
  FolderListing listing(folder, false, left_out);
  found[folder.string()] = std::move(listing.images);
  for (const std::string& name : listing.folders) find_images(folder / name, above, found, left_out);
}

}  // namespace tessera::detail
