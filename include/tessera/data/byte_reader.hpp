#pragma once

#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include <tessera/core/error.hpp>

namespace tessera::detail {

/// The bytes of a file, unpacked if it starts as gzip does. Unlike zlib's `gzread`, it lets no trailing garbage pass.
class ByteReader {
 public:
  /// Every error starts with `what`.
  ByteReader(const std::string& path, std::string what)
      : what_(std::move(what)), buffer_(1 << 16), file_(std::fopen(path.c_str(), "rb")) {
    if (!file_) fail_from_errno("cannot open it");
    refill();
    gzipped_ = stream_.avail_in >= 2 && buffer_[0] == gzip_first_byte && buffer_[1] == 0x8b;
    if (gzipped_) require(inflateInit2(&stream_, 16 + MAX_WBITS) == Z_OK, what_, "zlib could not start");
  }
  ByteReader(const ByteReader&) = delete;
  ByteReader& operator=(const ByteReader&) = delete;
  ~ByteReader() {
    if (gzipped_) inflateEnd(&stream_);
  }

  /// Returns how many bytes it read: fewer than `count` only at the end, by which point all checksums have matched.
  std::size_t read(std::uint8_t* to, std::size_t count) {
    std::size_t done = 0;
    while (done < count) {
      if (!refill()) {
        require(!gzipped_ || member_ended_, what_, "cut off: the gzip data stops after ", consumed_,
                " bytes. Fetch it again");
        break;
      }
      const auto room = static_cast<uInt>(std::min<std::size_t>(count - done, 1 << 30));
      done += gzipped_ ? unpack(to + done, room) : copy(to + done, room);
    }
    return done;
  }

 private:
  static constexpr std::uint8_t gzip_first_byte = 0x1f;

  struct Close {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  [[noreturn]] void fail_from_errno(const char* action) const {
    fail(what_, action, ": ", std::generic_category().message(errno));
  }

  /// Whether any input is left.
  bool refill() {
    if (stream_.avail_in > 0) return true;
    stream_.next_in = buffer_.data();
    stream_.avail_in = static_cast<uInt>(std::fread(buffer_.data(), 1, buffer_.size(), file_.get()));
    if (std::ferror(file_.get()) != 0) fail_from_errno("cannot read it");
    consumed_ += stream_.avail_in;
    return stream_.avail_in > 0;
  }

  uInt copy(std::uint8_t* to, uInt room) {
    const uInt count = std::min(room, stream_.avail_in);
    std::copy_n(stream_.next_in, count, to);
    stream_.next_in += count;
    stream_.avail_in -= count;
    return count;
  }

  /// A gzip file is one or more members, each with its own checksum.
  uInt unpack(std::uint8_t* to, uInt room) {
    if (member_ended_) {
      require(*stream_.next_in == gzip_first_byte, what_, "there are bytes after the gzip data, which ends at byte ",
              consumed_ - stream_.avail_in);
      require(inflateReset(&stream_) == Z_OK, what_, "zlib could not restart");
    }
    stream_.next_out = to;
    stream_.avail_out = room;
    const int status = inflate(&stream_, Z_NO_FLUSH);
    member_ended_ = status == Z_STREAM_END;
    require(status != Z_MEM_ERROR, what_, "there is no memory to unpack it");
    if (status != Z_OK && !member_ended_)
      fail(what_, "the gzip data is corrupt: ", stream_.msg != nullptr ? stream_.msg : zError(status), ", by byte ",
           consumed_ - stream_.avail_in, ". Fetch it again");
    return room - stream_.avail_out;
  }

  std::string what_;
  std::vector<std::uint8_t> buffer_;
  std::unique_ptr<std::FILE, Close> file_;
  z_stream stream_{};  ///< Its input cursor serves plain files too.
  std::size_t consumed_ = 0;
  bool gzipped_ = false;
  bool member_ended_ = false;
};

}  // namespace tessera::detail
