#include <doctest/doctest.h>
#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "../../examples/progress.hpp"

namespace tessera::test::examples_progress {

/// What two epochs of 100 steps write to the descriptor `to`, as read from `from`. Closes both.
std::string shown(int from, int to) {
  std::FILE* out = fdopen(to, "w");
  REQUIRE(out != nullptr);
  {
    Progress progress(200, 2, out);
    for (int step = 1; step <= 200; ++step)
      progress.update(step, step <= 100 ? "epoch 1/2" : "epoch 2/2", step == 200 ? 2.5 : 0.5, 8);
    progress.finish();
  }
  std::fclose(out);
  std::string text;
  for (char letter = 0; read(from, &letter, 1) == 1;) text += letter;
  close(from);
  return text;
}

std::string shown_on_terminal(unsigned short columns) {
  setenv("TERM", "xterm", 1);
  const int terminal = posix_openpt(O_RDWR | O_NOCTTY);
  const winsize size{24, columns, 0, 0};
  REQUIRE((terminal >= 0 && grantpt(terminal) == 0 && unlockpt(terminal) == 0));
  const int program = open(ptsname(terminal), O_WRONLY | O_NOCTTY);
  REQUIRE(ioctl(program, TIOCSWINSZ, &size) == 0);
  return shown(terminal, program);
}

TEST_CASE("a pipe gets ten plain lines an epoch, with the loss smoothed") {
  std::array<int, 2> ends{};
  REQUIRE(pipe(ends.data()) == 0);
  const std::string text = shown(ends[0], ends[1]);
  CHECK(std::count(text.begin(), text.end(), '\n') == 20);
  CHECK(text.find_first_of("\r\x1b") == std::string::npos);
  CHECK(text.starts_with("epoch 1/2    5%  loss 0.500  "));
  CHECK(text.find("\nepoch 2/2  100%  loss 0.600  ") != std::string::npos);
}

TEST_CASE("a terminal gets one line that fits its width") {
  for (const unsigned short columns : {20, 60, 80, 200}) {
    const std::string text = shown_on_terminal(columns);
    INFO(text);
    CHECK(text.find('\n') == text.size() - 1);
    CHECK(text.find("100%") != std::string::npos);
    CHECK((text.find("=====]") != std::string::npos) == (columns >= 80));
    for (std::size_t at = 0; text.find('\x1b', at) != std::string::npos; at = text.find('\r', at + 1))
      CHECK(text.find('\x1b', at) - at <= columns);
  }
}

}  // namespace tessera::test::examples_progress
