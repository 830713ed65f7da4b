#pragma once

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>
#include <utility>

/// Shows how training goes: one redrawn line on a terminal, and otherwise ten plain lines an epoch. Use it on one rank.
///
///     epoch 1/2  [=========>          ]  49%  loss 0.412  2950 images/s  0:21 left
class Progress {
 public:
  /// `total_steps` counts the steps of all `epochs`. The speed is in `unit` a second.
  explicit Progress(std::int64_t total_steps, std::int64_t epochs = 1, std::FILE* out = stdout,
                    const char* unit = "images")
      : total_(std::max<std::int64_t>(total_steps, 1)), plain_lines_(10 * epochs), out_(out), unit_(unit) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  /// Ends the line, so that an error message starts on its own.
  ~Progress() { end_line(); }

  /// Call it after each step, with `step` counting from 1 across all epochs, and the images or tokens of that step.
  void update(std::int64_t step, std::string_view label, double loss, std::int64_t items) {
    const bool plain_line_due = step * plain_lines_ / total_ > step_ * plain_lines_ / total_;
    step_ = std::clamp<std::int64_t>(step, 0, total_);
    label_ = label;
    items_ += items;
    ++updates_;
    loss_ += (loss - loss_) / static_cast<double>(std::min<std::int64_t>(updates_, 20));
    seconds_ = std::chrono::duration<double>(Clock::now() - start_).count();
    shown_ = false;
    if (terminal_ ? updates_ == 1 || seconds_ - shown_at_ >= 0.1 : plain_line_due) show();
  }

  /// Shows the last step and ends the line.
  void finish() {
    if (!shown_) show();
    end_line();
  }

 private:
  using Clock = std::chrono::steady_clock;

  static bool is_terminal(std::FILE* out) {
    const char* kind = std::getenv("TERM");
    return isatty(fileno(out)) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
  }

  template <class... Values>
  static std::string format(const char* pattern, Values... values) {
    std::array<char, 128> text{};
    std::snprintf(text.data(), text.size(), pattern, values...);
    return text.data();
  }

  static std::string clock_text(double seconds) {
    const auto whole = static_cast<long long>(seconds);
    return whole < 3600 ? format("%lld:%02lld", whole / 60, whole % 60)
                        : format("%lld:%02lld:%02lld", whole / 3600, whole / 60 % 60, whole % 60);
  }

  [[nodiscard]] std::string figures() const {
    const double left = seconds_ / static_cast<double>(updates_) * static_cast<double>(total_ - step_);
    return format("%3d%%  loss %.3f  %.0f %s/s  ", static_cast<int>(100 * step_ / total_), loss_,
                  static_cast<double>(items_) / std::max(seconds_, 1e-9), unit_) +
           (step_ < total_ ? clock_text(left) + " left" : "took " + clock_text(seconds_));
  }

  /// The bar takes the room that the figures leave. The last column stays free: writing to it would wrap the line.
  [[nodiscard]] std::string fitted_line() const {
    winsize size{};
    const std::size_t room = (ioctl(fileno(out_), TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80) - 1;
    const std::string tail = figures();
    std::string line = label_ + "  ";
    const std::size_t taken = line.size() + std::max<std::size_t>(tail.size(), 46) + 3;
    if (room >= taken + 5) {
      std::string bar(std::min<std::size_t>(room - taken, 40), ' ');
      const std::size_t filled = bar.size() * static_cast<std::size_t>(step_) / static_cast<std::size_t>(total_);
      std::fill_n(bar.begin(), filled, '=');
      if (filled < bar.size()) bar[filled] = '>';
      line += "[" + bar + "] ";
    }
    return (line + tail).substr(0, room);
  }

  void show() {
    if (terminal_) {
      std::fprintf(out_, "\r%s\x1b[K", fitted_line().c_str());
    } else {
      std::fprintf(out_, "%s  %s\n", label_.c_str(), figures().c_str());
    }
    std::fflush(out_);
    line_open_ = terminal_;
    shown_ = true;
    shown_at_ = seconds_;
  }

  void end_line() {
    if (!std::exchange(line_open_, false)) return;
    std::fputc('\n', out_);
    std::fflush(out_);
  }

  std::int64_t total_;
  std::int64_t plain_lines_;
  std::FILE* out_;
  const char* unit_;
  bool terminal_ = is_terminal(out_);
  Clock::time_point start_ = Clock::now();

  std::string label_;
  std::int64_t step_ = 0;
  std::int64_t updates_ = 0;
  std::int64_t items_ = 0;
  double loss_ = 0;  ///< The mean of the first 20 steps, and from there a moving average.
  double seconds_ = 0;

  bool shown_ = true;
  bool line_open_ = false;
  double shown_at_ = 0;
};
