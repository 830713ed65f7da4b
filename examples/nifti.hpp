#pragma once

#include <nifti2_io.h>

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include <tessera/tessera.hpp>

/// A NIfTI file, compressed or not, that is read a slab at a time. Its axes x, y, z and t are a volume's width, height,
/// depth and channels.
class NiftiFile {
 public:
  explicit NiftiFile(const std::filesystem::path& path) : name_(path.string()) {
    tessera::require(is_regular_file(path), name_, " is missing. Restore it, or take it off the list of scans");
    header_.reset(nifti_image_read(name_.c_str(), 0));
    tessera::require(header_ != nullptr, name_,
                     " is no NIfTI file, or is cut off in its header. Give a whole .nii or .nii.gz");
    tessera::require(extent(5) * extent(6) * extent(7) == 1, name_, " has ", header_->ndim,
                     " axes. Give three, or four if the last counts channels");
  }

  /// [channels, depth, height, width].
  [[nodiscard]] tessera::Shape<4> shape() const { return {extent(4), extent(3), extent(2), extent(1)}; }

  /// The slices from `begin` up to `end` of every channel, with the file's scaling applied.
  [[nodiscard]] std::vector<float> read(std::int64_t begin, std::int64_t end) const {
    switch (header_->datatype) {
      case DT_UINT8: return read_as<std::uint8_t>(begin, end);
      case DT_INT8: return read_as<std::int8_t>(begin, end);
      case DT_UINT16: return read_as<std::uint16_t>(begin, end);
      case DT_INT16: return read_as<std::int16_t>(begin, end);
      case DT_UINT32: return read_as<std::uint32_t>(begin, end);
      case DT_INT32: return read_as<std::int32_t>(begin, end);
      case DT_UINT64: return read_as<std::uint64_t>(begin, end);
      case DT_INT64: return read_as<std::int64_t>(begin, end);
      case DT_FLOAT32: return read_as<float>(begin, end);
      case DT_FLOAT64: return read_as<double>(begin, end);
      default:
        throw tessera::Error(name_ + " holds " + nifti_datatype_string(header_->datatype) +
                             ". Save it as integers, float32 or float64");
    }
  }

 private:
  struct Close {
    void operator()(znzFile file) const { znzclose(file); }
    void operator()(nifti_image* header) const { nifti_image_free(header); }
  };

  [[nodiscard]] std::int64_t extent(int axis) const { return axis <= header_->ndim ? header_->dim[axis] : 1; }

  // The library's own readers would turn NaN into 0, and some pass over a file that is cut off.
  template <class Stored>
  [[nodiscard]] std::vector<float> read_as(std::int64_t begin, std::int64_t end) const {
    std::unique_ptr<znzptr, Close> file(znzopen(header_->iname, "rb", nifti_is_gzfile(header_->iname)));
    check_whole(file != nullptr);
    const bool scaled = header_->scl_slope != 0;
    const double slope = scaled ? header_->scl_slope : 1, intercept = scaled ? header_->scl_inter : 0;
    std::vector<Stored> slice(static_cast<std::size_t>(extent(1) * extent(2)));
    const std::size_t bytes = slice.size() * sizeof(Stored);
    std::vector<float> values;
    for (std::int64_t channel = 0; channel < extent(4); ++channel) {
      const std::int64_t skipped = (channel * extent(3) + begin) * static_cast<std::int64_t>(bytes);
      check_whole(znzseek(file.get(), header_->iname_offset + skipped, SEEK_SET) >= 0);
      for (std::int64_t z = begin; z < end; ++z) {
        check_whole(znzread(slice.data(), 1, bytes, file.get()) == bytes);
        if (sizeof(Stored) > 1 && header_->byteorder != nifti_short_order())
          nifti_swap_Nbytes(std::ssize(slice), sizeof(Stored), slice.data());
        for (const Stored each : slice)
          values.push_back(static_cast<float>(static_cast<double>(each) * slope + intercept));
      }
    }
    if (end < extent(3)) return values;
    check_whole(znzread(slice.data(), 1, 1, file.get()) <= 1);  // It reaches gzip's checksum.
    znzFile last = file.release();
    check_whole(znzclose(last) == 0);
    return values;
  }

  void check_whole(bool is_whole) const { tessera::require(is_whole, name_, " is cut off or damaged. Copy it again"); }

  std::string name_;
  std::unique_ptr<nifti_image, Close> header_;
};
