#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include <tessera/io/read_text.hpp>
#include <tessera/tessera.hpp>

#include "nifti.hpp"
#include "unet3d.hpp"

namespace unet3d {

/// The training scans of a folder as the Medical Segmentation Decathlon lays it out: dataset.json names each scan in
/// imagesTr and its label map in labelsTr, and numbers the classes from 0, the background.
class Scans {
 public:
  /// Checks the headers of all files.
  explicit Scans(const std::filesystem::path& folder) {
    const std::filesystem::path index = folder / "dataset.json";
    try {
      const auto json = nlohmann::json::parse(io::read_text(index));
      classes_ = std::ssize(json.at("labels"));
      for (std::int64_t i = 0; i < classes_; ++i)
        require(json.at("labels").contains(std::to_string(i)), index.string(), " has no label ", i,
                ". Number the classes from 0, without gaps");
      const auto path = [&](const nlohmann::json& name) {
        return (folder / name.get<std::string>()).lexically_normal();
      };
      for (const auto& entry : json.at("training"))
        files_.push_back({path(entry.at("image")), path(entry.at("label"))});
    } catch (const nlohmann::json::exception& error) {
      throw Error(kit::text(index.string(), ": ", error.what(),
                            R"(. It needs "labels", and a list "training" of objects with an "image" and a "label")"));
    }
    require(!files_.empty() && classes_ >= 2, index.string(), " lists ", files_.size(), " scans and ", classes_,
            " classes. Give at least one scan, and a class beside the background");
    channels_ = NiftiFile(files_[0].image).shape()[0];
    for (const auto& [image, labels] : files_) {
      const Shape<4> shape = NiftiFile(image).shape(), wanted{1, shape[1], shape[2], shape[3]};
      require(shape[0] == channels_, image.string(), " has ", shape[0], " channels, but the first scan has ",
              channels_);
      const Shape<4> given = NiftiFile(labels).shape();
      require(given == wanted, labels.string(), " is ", given, ", but its scan needs a label map of ", wanted,
              ", as [channels, z, y, x]. Resample one to the other");
    }
  }

  [[nodiscard]] std::size_t size() const { return files_.size(); }
  [[nodiscard]] std::int64_t channels() const { return channels_; }
  [[nodiscard]] std::int64_t classes() const { return classes_; }
  [[nodiscard]] const std::filesystem::path& path(std::size_t scan) const { return files_[scan].image; }

  /// Slab `part` of `parts` of a scan, and no more of it.
  [[nodiscard]] Batch<Local> read(std::size_t scan, int part = 0, int parts = 1) const {
    const auto& [image_path, label_path] = files_[scan];
    const NiftiFile image(image_path);
    const Shape<4> whole = image.shape();
    // The thicker slabs come first, as in a balanced split.
    const auto start = [&](std::int64_t slab) { return whole[1] / parts * slab + std::min(slab, whole[1] % parts); };
    const std::int64_t begin = start(part), end = start(part + 1);
    const std::vector<float> voxels = image.read(begin, end), labels = NiftiFile(label_path).read(begin, end);
    for (const float each : voxels)
      require(std::isfinite(each), image_path.string(), " has a voxel of ", each, ". Replace those with numbers");
    std::vector<std::int64_t> classes;
    classes.reserve(labels.size());
    for (const float each : labels) {
      const float nearest = std::round(each);  // A scaled file stores whole numbers only nearly.
      require(std::abs(each - nearest) < 0.01 && nearest >= 0 && nearest < static_cast<float>(classes_),
              label_path.string(), " has the label ", each, ", but dataset.json numbers the classes 0 to ",
              classes_ - 1);
      classes.push_back(static_cast<std::int64_t>(nearest));
    }
    return {from_values<VolumesIn<Local>>({1, channels_, end - begin, whole[2], whole[3]}, voxels),
            from_values<LabelsIn<Local>>({1, end - begin, whole[2], whole[3]}, classes)};
  }

  /// A scan as a batch of one, of which each rank reads and keeps its own slab.
  [[nodiscard]] Batch<Split<2>> read_split(std::size_t scan, const World& world) const {
    const auto [volume, labels] = read(scan, world.rank(), world.size());
    return {to_global<Split<2>>(volume, world.placement()), to_global<Split<1>>(labels, world.placement())};
  }

 private:
  struct Files {
    std::filesystem::path image, labels;
  };

  std::vector<Files> files_;
  std::int64_t channels_ = 0;
  std::int64_t classes_ = 0;
};

}  // namespace unet3d
