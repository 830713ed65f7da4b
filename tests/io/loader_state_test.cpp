#include <doctest/doctest.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include <tessera/data/loader.hpp>
#include <tessera/io/checkpoint.hpp>

#include "io/folders.hpp"

namespace tessera::test::io_loader_state {

using namespace io_folders;

struct Photos {
  Path root = "here";
  std::vector<std::string> names{"cats", "dogs"};
  std::vector<std::string> files{"1.jpg", "2.jpg", "3.jpg"};
  std::vector<int> labels{0, 0, 1};

  [[nodiscard]] std::int64_t size() const { return 3; }
  [[nodiscard]] const std::vector<std::string>& classes() const { return names; }
  [[nodiscard]] Path path(std::int64_t index) const { return root / files.at(index); }
  [[nodiscard]] int label(std::int64_t index) const { return labels.at(index); }
  std::int64_t operator[](std::int64_t index) const { return index; }
};

/// A loader's state in the files of 0.1.
struct PositionOnly {
  using State = std::map<std::string, std::int64_t>;

  [[nodiscard]] State state_dict() const { return state; }
  void load_state_dict(const State& given) { state = given; }

  State state{{"epoch", 0}, {"position", 2}, {"samples", 3}, {"seed", 0}, {"shuffle", 0}};
};

TEST_CASE("a loader resumes only on the data set that it was saved with, wherever that lies") {
  in_folder(2, [](World& world, const Path& folder) {
    const auto loader_of = [&](const Photos& photos) {
      return data::loader(photos, world.placement(), {}, [](const std::vector<std::int64_t>& share) { return share; });
    };
    const auto position = [&](const char* file, const Photos& photos, const io::LoadOptions& options = {}) {
      auto loader = loader_of(photos);
      io::Checkpoint{{"loader", loader}}.load(folder / file, options);
      return loader.state_dict().at("position");
    };
    const Photos first;
    auto saved = loader_of(first);
    saved.begin();
    io::Checkpoint{{"loader", saved}}.save(folder / "run");

    const Photos renamed{.names = {"cats", "wolves"}};
    CHECK(position("run", {.root = "elsewhere"}) == 1);
    check_refused([&] { position("run", renamed); }, {"other class names", ".skip = {\"*.data.classes\"}"});
    check_refused([&] { position("run", {.files = {"1.jpg", "2.jpg", "4.jpg"}}); }, {"other file names or labels"});
    check_refused([&] { position("run", {.labels = {0, 1, 1}}); }, {"other file names or labels"});
    CHECK(position("run", renamed, {.skip = {"*.data.classes"}}) == 1);

    PositionOnly old;
    io::Checkpoint{{"loader", old}}.save(folder / "old");
    CHECK(position("old", first) == 2);
  });
}

}  // namespace tessera::test::io_loader_state
