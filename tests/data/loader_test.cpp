#include <doctest/doctest.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <filesystem>
#include <map>
#include <numeric>
#include <set>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <tessera/data/idx_dataset.hpp>
#include <tessera/data/image_folder.hpp>
#include <tessera/data/loader.hpp>
#include <tessera/data/transforms.hpp>
#include <tessera/tensor/read.hpp>
#include <tessera/tensor/to_global.hpp>

#include "data/fixtures.hpp"
#include "support/transports.hpp"

namespace tessera::test::data_loader {
namespace {

using Integers = std::vector<std::int64_t>;
template <class S = Split<0>>
using Rows = Tensor<Cpu, std::int64_t, Contiguous<2>, S>;
using Images = Tensor<Cpu, float, ChannelsLast<4>, Split<0>>;

template <class X>
auto whole(const X& x) {
  return to_vector(to_global<Broadcast>(x));
}

/// Sample i is the input {i, a random number} with the label i.
struct Counting {
  std::int64_t count = 0;
  std::set<std::int64_t> bad{};
  mutable std::atomic<int> reads = 0;

  [[nodiscard]] std::int64_t size() const { return count; }
  std::pair<Integers, std::int64_t> read(std::int64_t index, data::Random& random) const {
    ++reads;
    if (bad.contains(index)) throw data::BadSample(detail::text("no good: ", index));
    return {{index, random.below(std::int64_t{1} << 40U)}, index};
  }
};

static_assert(data::Dataset<Counting> && data::Dataset<std::vector<int>> && !data::Dataset<std::set<int>>);
static_assert(std::input_iterator<data::Loader<int>::Iterator>);

using Epoch = std::vector<Integers>;

/// The inputs of at most `most` batches.
Epoch run(data::Loader<data::Batch<Rows<>, WithFormat<Rows<>, Contiguous<1>>>>& loader, std::size_t most = 1000) {
  Epoch batches;
  for (const auto& [inputs, labels] : loader) {
    batches.push_back(whole(inputs));
    const Integers indices = whole(labels);
    for (std::size_t i = 0; i < indices.size(); ++i) CHECK(batches.back().at(2 * i) == indices[i]);
    if (batches.size() == most) break;
  }
  return batches;
}

/// From index to random number, and the order of the indices.
std::pair<std::map<std::int64_t, std::int64_t>, Integers> contents(const Epoch& epoch) {
  std::pair<std::map<std::int64_t, std::int64_t>, Integers> found;
  for (const Integers& batch : epoch)
    for (std::size_t i = 0; i < batch.size(); i += 2) found.first[found.second.emplace_back(batch[i])] = batch[i + 1];
  return found;
}

/// Two shuffled epochs of `Counting`, worked out without a loader.
std::pair<Epoch, Epoch> predicted(std::int64_t count, std::int64_t batch, std::uint64_t seed) {
  const auto epoch = [&](int number) {
    Epoch batches;
    for (std::int64_t position = 0; position < count; ++position) {
      if (position % batch == 0) batches.emplace_back();
      const std::int64_t index = detail::shuffled_index(position, count, seed, number);
      batches.back().push_back(index);
      batches.back().push_back(data::Random(seed, number, index).below(std::int64_t{1} << 40U));
    }
    return batches;
  };
  return {epoch(0), epoch(1)};
}

TEST_CASE("the shuffle is a permutation, and favours no order") {
  for (const std::int64_t count : {1, 2, 63, 64, 65, 1000}) {
    std::set<std::int64_t> seen;
    for (std::int64_t i = 0; i < count; ++i) seen.insert(detail::shuffled_index(i, count, 1, 2));
    CHECK((std::ssize(seen) == count && *seen.begin() == 0 && *seen.rbegin() == count - 1));
  }
  std::map<Integers, int> orders;
  for (int epoch = 0; epoch < 2400; ++epoch)
    ++orders[{detail::shuffled_index(0, 4, 0, epoch), detail::shuffled_index(1, 4, 0, epoch),
              detail::shuffled_index(2, 4, 0, epoch)}];
  double chi_square = 0;
  for (const auto& [order, times] : orders) chi_square += (times - 100) * (times - 100) / 100.0;
  CHECK(orders.size() == 24);
  CHECK(chi_square < 49.7);  // One in 1,000 for 23 degrees of freedom.
}

TEST_CASE("order and augmentation are new each epoch, and depend on neither ranks nor workers") {
  const auto epochs = predicted(23, 5, 7);
  CHECK(contents(epochs.first).second != contents(epochs.second).second);
  for (const auto& [index, drawn] : contents(epochs.first).first) CHECK(drawn != contents(epochs.second).first[index]);
  CHECK(epochs.first != predicted(23, 5, 8).first);

  const auto body = [&](World& world) {
    for (const int workers : {0, 2, 9}) {
      const Counting numbers{23};
      auto loader = data::loader<Rows<>>(numbers, world.placement(), {.batch = 5, .shuffle = true, .workers = workers});
      CHECK(loader.size() == 5);
      CHECK(run(loader) == epochs.first);
      const auto share = [&](int batch) {
        return detail::balanced_part({0, batch}, world.size(), world.rank()).size();
      };
      CHECK(numbers.reads == 4 * share(5) + share(3));
      CHECK(loader.epoch() == 1);
      CHECK(run(loader) == epochs.second);
    }
    const Counting numbers{23};
    auto in_order = data::loader<Rows<>>(numbers, world.placement(), {.batch = 10, .drop_last = true, .seed = 7});
    const auto [drawn, order] = contents(run(in_order));
    CHECK((in_order.size() == 2 && order.size() == 20 && std::is_sorted(order.begin(), order.end())));
    CHECK(drawn.at(13) == contents(epochs.first).first.at(13));
  };
  for (const int ranks : {1, 2, 3, 7}) on_ranks(ranks, body, {.seed = 7, .threads = 1});
}

TEST_CASE("it resumes anywhere on other ranks, and reads nothing that it skips") {
  const auto epochs = predicted(23, 5, 7);
  for (const std::int64_t taken : {2, 5}) {
    const std::map<std::string, std::int64_t> state{{"epoch", 0},
                                                    {"position", std::min<std::int64_t>(5 * taken, 23)},
                                                    {"samples", 23},
                                                    {"seed", 7},
                                                    {"shuffle", 1}};
    const Epoch rest(epochs.first.begin() + taken, epochs.first.end());
    on_ranks(2, [&](World& world) {
      const Counting numbers{23};
      auto loader = data::loader<Rows<>>(numbers, world.placement(), {.batch = 5, .shuffle = true, .seed = 7});
      run(loader, static_cast<std::size_t>(taken));
      CHECK(loader.state_dict() == state);
      CHECK(run(loader) == rest);
      run(loader, 1);
      loader.load_state_dict(state);
      CHECK(run(loader) == rest);
    });
    on_ranks(3, [&](World& world) {
      const Counting numbers{23};
      auto loader = data::loader<Rows<>>(numbers, world.placement(), {.batch = 5, .shuffle = true, .workers = 3});
      loader.load_state_dict(state);
      CHECK(run(loader) == rest);
      CHECK(numbers.reads == (taken == 5 ? 0 : world.rank() < 2 ? 5 : 3));
      CHECK(run(loader) == epochs.second);
    });
  }
}

TEST_CASE("workers read ahead, as far as asked") {
  on_ranks(1, [](World& world) {
    const Counting numbers{std::int64_t{1} << 40U};
    {
      auto loader = data::loader<Rows<>>(numbers, world.placement(), {.batch = 4, .shuffle = true, .prefetch = 3});
      run(loader, 1);
      while (numbers.reads < 16) std::this_thread::yield();
    }
    CHECK(numbers.reads == 16);
  });
}

TEST_CASE("three samples, one classed right, are an accuracy of 1/3 on any number of ranks") {
  on_ranks({2, 7}, [](World& world) {
    using Guesses = Tensor<Cpu, std::int64_t, Contiguous<1>, Split<0>>;
    int right = 0, seen = 0;
    for (const auto& batch : data::loader<Guesses>(std::vector<std::pair<int, int>>{{1, 1}, {0, 2}, {0, 1}},
                                                   world.placement(), {.batch = 32})) {
      const Integers guesses = whole(batch.inputs), labels = whole(batch.labels);
      for (std::size_t i = 0; i < labels.size(); ++i, ++seen) right += guesses[i] == labels[i] ? 1 : 0;
    }
    CHECK((right == 1 && seen == 3));
  });
}

TEST_CASE("meshes, placements with outsiders, Local tensors and own collation") {
  on_ranks(4, [](World& world) {
    const Counting numbers{5, {1}};
    const data::LoaderOptions options{.batch = 5, .skip_bad = true};
    const auto rank = static_cast<std::size_t>(world.rank());
    const auto grid = *data::loader<Rows<Nd<Split<0>, Broadcast>>>(numbers, world.mesh(2, 2), options).begin();
    CHECK(to_vector(to_global<Nd<Broadcast, Broadcast>>(grid.labels)) == Integers{0, 2, 3, 4});
    CHECK(numbers.reads == (rank < 2 ? 3 : 2));

    const auto part = *data::loader<Rows<>>(numbers, world.placement({3, 1}), options).begin();
    CHECK(part.inputs.shape() == Shape<2>{4, 2});
    CHECK(to_vector(to_global<Broadcast>(part.labels, world.placement())) == Integers{0, 2, 3, 4});

    const std::vector<Integers> shares{{}, {3, 4}, {}, {0, 2}};
    const auto own = *data::loader<Rows<Local>>(numbers, world.placement({3, 1}), options).begin();
    CHECK(own.inputs.shape() == Shape<2>{shares[rank].size(), 2});
    CHECK(to_vector(own.labels) == shares[rank]);

    const auto labels_of = [](const std::vector<std::pair<Integers, std::int64_t>>& samples) {
      Integers labels(samples.size());
      std::transform(samples.begin(), samples.end(), labels.begin(), [](const auto& each) { return each.second; });
      return labels;
    };
    CHECK(*data::loader(numbers, world.placement({3, 1}), options, labels_of).begin() == shares[rank]);
  });
}

TEST_CASE("a bad sample is an error on all ranks, or is skipped and reported") {
  on_ranks({1, 3}, [](World& world) {
    const Counting numbers{11, {4, 5, 6, 7, 8}};
    auto strict = data::loader<Rows<>>(numbers, world.placement(), {.batch = 3, .workers = 2});
    for (int attempt = 0; attempt < 2; ++attempt) CHECK_REFUSED("loader: sample 4: no good: 4", run(strict));
    CHECK(strict.state_dict().at("position") == 3);

    auto lenient = data::loader<Rows<>>(numbers, world.placement(), {.batch = 3, .skip_bad = true});
    for (int epoch = 0; epoch < 2; ++epoch) {
      const Epoch batches = run(lenient);
      CHECK(batches.size() == 3);
      CHECK(contents(batches).second == Integers{0, 1, 2, 3, 9, 10});
      REQUIRE(lenient.skipped().size() == 5);
      CHECK((lenient.skipped()[4].index == 8 && lenient.skipped()[4].reason == "no good: 8"));
    }
    const Counting hopeless{2, {0, 1}};
    CHECK_REFUSED("all 2 samples are bad",
                  data::loader<Rows<>>(hopeless, world.placement(), {.skip_bad = true}).begin());
  });
}

TEST_CASE("misuse is an error on all ranks") {
  on_ranks(2, [](World& world) {
    const auto all = world.placement();
    const Counting numbers{4}, uneven{4 + world.rank()}, none{0};
    const auto first = [&](const Counting& from, const data::LoaderOptions& options) {
      return data::loader<Rows<>>(from, all, options).begin() != std::default_sentinel;
    };
    CHECK(!first(none, {}));
    CHECK_REFUSED(".batch is 0", first(numbers, {.batch = 0}));
    CHECK_REFUSED(".workers is -1", first(numbers, {.workers = -1}));
    CHECK_REFUSED(".prefetch is 0", first(numbers, {.prefetch = 0}));
    CHECK_REFUSED("leaves no batch of 5 among 4", first(numbers, {.batch = 5, .drop_last = true}));
    CHECK_REFUSED("rank 1 is at 0 of 5 samples", first(uneven, {}));
    CHECK_REFUSED("ranks disagree", first(numbers, {.shuffle = world.rank() == 0}));

    auto loader = data::loader<Rows<>>(numbers, all);
    const auto load = [&](std::int64_t position, std::int64_t samples) {
      loader.load_state_dict({{"epoch", 1}, {"position", position}, {"samples", samples}, {"seed", 0}, {"shuffle", 0}});
    };
    CHECK_REFUSED("saved with 9 samples, but the data set has 4", load(0, 9));
    CHECK_REFUSED("no position 5", load(5, 4));
    CHECK_REFUSED("saved with .shuffle on",
                  loader.load_state_dict(data::loader<Rows<>>(numbers, all, {.shuffle = true}).state_dict()));
    CHECK_REFUSED("lacks \"epoch\"", loader.load_state_dict({}));
    CHECK(loader.epoch() == 0);

    const std::vector<std::pair<std::vector<double>, int>> ragged{{{1}, 0}, {{1, 2}, 0}, {{1}, 0}, {{0.5}, 0}};
    const auto stack = [&](std::int64_t batch, std::int64_t position) {
      auto lists = data::loader<Rows<>>(ragged, all, {.batch = batch, .workers = 0, .skip_bad = true});
      lists.load_state_dict({{"epoch", 0}, {"position", position}, {"samples", 4}, {"seed", 0}, {"shuffle", 0}});
      lists.begin();
    };
    CHECK_REFUSED("sample 1: it is [2], but another of its batch is [1]", stack(3, 0));
    CHECK_REFUSED("[[1], []] on one rank and [[2], []] on another", stack(2, 0));
    CHECK_REFUSED("0.5 is not a value of int64_t", stack(2, 2));
  });
}

/// A device whose memory is reached only by `upload`, as far as the loader knows.
struct Elsewhere : Cpu {
  static inline std::atomic<std::int64_t> uploaded = 0;

  template <class T>
  static void upload(const detail::Dims& shape, const detail::View<T*>& to, const detail::View<const T*>& from) {
    uploaded += shape.product();
    Cpu::upload(shape, to, from);
  }
};

TEST_CASE("photos arrive in any format and on any device, and a broken one is named on all ranks") {
  on_ranks({1, 3}, [](World& world) {
    const TemporaryFolder folder;
    for (int i = 0; i < 5; ++i) write_photo(folder.path / detail::text(i / 3, "/", i, ".jpg"), 30 + i, 40 - i, i);
    const data::ImageFolder photos(folder.path, data::swin_train({.size = 12}));
    std::vector<float> expected;
    for (int i = 0; i < 5; ++i) {
      data::Random random(3, 0, i);
      for (const float value : to_vector(data::to_tensor<WithSbp<Images, Local>>(photos.read(i, random).input)))
        expected.push_back(value);
    }
    const data::LoaderOptions options{.batch = 8, .workers = 2, .seed = 3};
    const auto batch = *data::loader<Images>(photos, world.placement(), options).begin();
    CHECK(batch.inputs.shape() == Shape<4>{5, 3, 12, 12});
    CHECK(whole(batch.inputs) == expected);
    CHECK(whole(batch.labels) == Integers{0, 0, 0, 1, 1});

    const std::int64_t before = Elsewhere::uploaded;
    using Far = Tensor<Elsewhere, float, Contiguous<4>, Broadcast>;
    CHECK(to_vector(data::loader<Far>(photos, world.placement(), options).begin()->inputs) == expected);
    CHECK(Elsewhere::uploaded >= before + std::ssize(expected) + 5);

    const data::ImageFolder unsized(folder.path);
    CHECK_REFUSED(".jpg: it is [3, ", data::loader<Images>(unsized, world.placement(), options).begin());
    std::filesystem::resize_file(photos.path(4), std::filesystem::file_size(photos.path(4)) / 2);
    CHECK_REFUSED("/1/4.jpg: the file is cut off", data::loader<Images>(photos, world.placement(), options).begin());
  });
}

TEST_CASE("ranks whose copies of a folder have other classes are refused") {
  on_ranks(2, [](World& world) {
    const TemporaryFolder folder;
    write_photo(folder.path / "cats/1.jpg", 4, 4);
    if (world.rank() == 1) std::filesystem::create_directory(folder.path / "birds");
    const data::ImageFolder photos(folder.path);
    CHECK_REFUSED("rank 1 has other classes()", data::loader<Images>(photos, world.placement()).begin());
  });
}

TEST_CASE("IDX files are a data set, and so are arrays") {
  using namespace std::string_literals;
  const TemporaryFolder folder;
  const std::filesystem::path images = folder.path / "images", labels = folder.path / "labels";
  put_bytes(images, "\0\0\x08\3\0\0\0\2\0\0\0\1\0\0\0\3"s + "\0\x33\xff\1\2\3"s);
  put_bytes(labels, "\0\0\x08\1\0\0\0\2\7\x09"s);
  on_ranks(2, [&](World& world) {
    using Bytes = Tensor<Cpu, std::uint8_t, ChannelsLast<4>, Split<0>>;
    const auto all = world.placement();
    const data::IdxDataset flipped(images, labels, data::random_horizontal_flip(1));
    const auto batch = *data::loader<Bytes>(flipped, all, {.batch = 2}).begin();
    CHECK(batch.inputs.shape() == Shape<4>{2, 1, 1, 3});
    CHECK(whole(batch.inputs) == std::vector<std::uint8_t>{255, 51, 0, 3, 2, 1});
    CHECK(whole(batch.labels) == Integers{7, 9});

    const data::IdxDataset normalised(images, labels, data::normalize({0.2}, {0.1}));
    CHECK(whole(data::loader<Images>(normalised, all).begin()->inputs) == std::vector<float>{-2, 0, 8});
    CHECK_REFUSED("does not fit in uint8_t", data::loader<Bytes>(normalised, all).begin());

    const std::vector<std::pair<data::IdxArray, Integers>> arrays{{{{2, 1, 3}, {1, 2, 3, 4, 5, 6}}, {8, 9}}};
    const auto stacked = *data::loader<Images, Rows<>>(arrays, all).begin();
    CHECK(whole(stacked.inputs) == std::vector<float>{1, 2, 3, 4, 5, 6});
    CHECK(whole(stacked.labels) == Integers{8, 9});
  });
  CHECK_REFUSED("Give the images first", data::IdxDataset(labels, images));
  CHECK_REFUSED("not one label for each of the 2 images", data::IdxDataset(images, images));
}

}  // namespace
}  // namespace tessera::test::data_loader
