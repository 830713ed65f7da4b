#include <doctest/doctest.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include <io/folders.hpp>
#include <support/device.hpp>
#include <tessera/io/safetensors.hpp>
#include <tessera/nn/linear.hpp>
#include <tessera/tensor/read.hpp>

namespace tessera::test::io_safetensors {
namespace {

using namespace io_folders;
using detail::Dims;
using detail::NamedVariable;
using detail::text;
using Floats = std::vector<float>;

template <class T, int N, class S = Broadcast>
using Dense = Tensor<Device, T, Contiguous<N>, S>;

Floats shard_of(const detail::Array& array) { return detail::download_shard<Device, float>(array); }
Floats shard_of(const AnyTensor auto& x) { return shard_of(detail::array_of(x)); }

/// Tensors of 0, 1, 2, ... in every layout: on all ranks, some in reverse, a mesh, and with boundaries of their own.
std::vector<NamedVariable> every_layout(World& world, const Dims& shape, std::size_t keep_every) {
  std::vector<int> reversed(static_cast<std::size_t>(std::max(1, world.size() - 1)));
  std::iota(reversed.rbegin(), reversed.rend(), world.size() > 1 ? 1 : 0);
  const std::vector<AxisSbp> kinds{sbp::broadcast, sbp::split(0), sbp::split(1), sbp::split(2)};
  std::vector<detail::Distribution> all;
  for (const AxisSbp first : kinds) {
    all.emplace_back(shape, mesh_of(world.placement()), MeshSbp{{first}, 1});
    all.emplace_back(shape, mesh_of(world.placement(reversed)), MeshSbp{{first}, 1});
    for (std::size_t k = 0; world.size() == 4 && k < kinds.size(); ++k)
      all.emplace_back(shape, mesh_of(world.mesh(2, 2)), MeshSbp{{first, kinds[k]}, 2});
  }
  if (world.size() == 3)
    all.emplace_back(shape, mesh_of(world.placement()), Split<1>::value)
        .set_boundaries(1, {0, 0, shape[1] / 2, shape[1]});

  std::vector<NamedVariable> list;
  for (std::size_t i = 0; i < 2 * all.size(); i += keep_every) {
    const Dims* order = i % 2 == 0 ? &detail::order_of<Contiguous<3>> : &detail::order_of<ChannelsLast<3>>;
    const detail::ArrayPtr array = detail::make_array({&detail::elements_of<Device, float>, order, all[i / 2]});
    if (array->count() > 0) detail::generate<Device, float>(*array, detail::Identity{});
    list.push_back({text("t", i), detail::make_variable(array)});
  }
  return list;
}

void check_every_layout(World& world, const Path& path, const Dims& shape, std::size_t keep_every = 1) {
  const std::vector<NamedVariable> list = every_layout(world, shape, keep_every);
  const detail::AllRanks all("save");
  detail::SavePlan(all, path, list, {}).save();
  if (world.rank() == 0) {  // Without the reader, whose mistakes could mirror the writer's.
    Floats counting(static_cast<std::size_t>(shape.product()));
    std::iota(counting.begin(), counting.end(), 0);
    const std::string one(reinterpret_cast<const char*>(counting.data()), 4 * counting.size());
    const std::string content = bytes_in(path);
    for (std::size_t i = 1; i <= list.size(); ++i)
      CHECK(content.compare(content.size() - i * one.size(), one.size(), one) == 0);
  }
  std::vector<NamedVariable> loaded;
  loaded.reserve(list.size());
  for (const auto& [name, variable] : list)
    loaded.push_back({name, detail::make_variable(detail::zero_array(variable->array->layout))});
  detail::load_listed([&] { return io::Reader(path); }, loaded, {});
  for (std::size_t i = 0; i < list.size(); ++i)
    CHECK((shard_of(*loaded[i].variable->array) == shard_of(*list[i].variable->array)));
}

TEST_CASE("safetensors: every layout gives the same bytes, and loads from them") {
  for (const int ranks : {1, 2, 3, 4}) {
    in_folder(ranks, [](World& world, const Path& folder) {
      for (const Dims& shape : {Dims{2, 5, 7}, Dims{5, 3, 400}, Dims{3, 0, 2}})
        check_every_layout(world, folder / "new" / "folders" / "x.safetensors", shape);
      if (world.size() == 3) check_every_layout(world, folder / "large", {2, 1025, 1024}, 5);  // Several pieces a row.
    });
  }
}

/// The tensors of python_check.py, in the dtypes that we have.
struct Assorted {
  explicit Assorted(const Placement<1>& all)
      : image(zeros<decltype(image)>(all, {2, 3, 2, 2})),
        f64(zeros<decltype(f64)>(all, {3})),
        f16(zeros<decltype(f16)>(all, {3})),
        bf16(zeros<decltype(bf16)>(all, {3})),
        i32(zeros<decltype(i32)>(all, {3})),
        u8(zeros<decltype(u8)>(all, {3})),
        flags(zeros<decltype(flags)>(all, {3})),
        scalar(zeros<decltype(scalar)>(all, {})),
        empty(zeros<decltype(empty)>(all, {0, 3})) {}

  [[nodiscard]] io::Tensors listed() const {
    return {{"u8", u8},   {"f16", f16},    {"image", image},   {"f64", f64},          {"bf16", bf16},
            {"i32", i32}, {"bool", flags}, {"scalar", scalar}, {"\"émpty\"\n", empty}};
  }

  Tensor<Device, float, ChannelsLast<4>, Split<1>> image;
  Dense<double, 1> f64;
  Dense<Half, 1, Split<0>> f16;
  Dense<BFloat16, 1> bf16;
  Dense<std::int32_t, 1> i32;
  Dense<std::uint8_t, 1> u8;
  Dense<bool, 1> flags;
  Dense<std::int64_t, 0> scalar;
  Dense<float, 2, Split<0>> empty;
};

TEST_CASE("safetensors: we read Python's files, and write the ones that Python has checked") {
  in_folder(3, [](World& world, const Path& folder) {
    for (const Path& path : {files / "theirs.safetensors", files / "theirs"}) {
      const Assorted all(world.placement({2, 0, 1}));
      io::load(path, all.listed(), {.skip = {"foreign.*"}});
      CHECK(shard_of(all.image) == shard_of(arange<decltype(all.image)>(all.image.placement(), all.image.shape())));
      CHECK(to_vector(all.f64) == std::vector{0.1, -2.0, 1e300});
      CHECK(to_vector(all.flags) == std::vector{true, false, true});
      CHECK(item(all.scalar) == (std::int64_t{1} << 60) + 1);

      io::save(folder / "ours.safetensors", all.listed(), {.metadata = {{"note", "a \"quote\""}}});
      CHECK(bytes_in(folder / "ours.safetensors") == bytes_in(files / "ours.safetensors"));
      const Path indexed = folder / path.filename();
      io::save(indexed / "model.safetensors.index.json", all.listed(), {.max_shard_bytes = 100});
      CHECK(names_in(indexed) == names_in(files / "ours"));
      for (const std::string& name : names_in(indexed))
        CHECK(bytes_in(indexed / name) == bytes_in(files / "ours" / name));
    }
    io::save(folder / "nothing", {});
    io::load(folder / "nothing", {});
    CHECK(io::Reader(folder / "nothing").size() == 0);
    CHECK(io::Reader(folder / "ours.safetensors").metadata().at("note") == "a \"quote\"");
  });
}

TEST_CASE("safetensors: dtypes convert, unless values would be lost") {
  on_ranks(2, [](World& world) {
    const io::Reader file(files / "theirs.safetensors");
    using Reals = Dense<float, 1, Local>;
    using Integers = Dense<std::int32_t, 1, Local>;
    for (const char* name : {"f16", "bf16"}) CHECK(to_vector(io::read<Reals>(file[name])) == Floats{0.5, -2, 3});
    for (const char* name : {"i32", "foreign.i8", "foreign.i16"}) {
      CHECK(to_vector(io::read<Reals>(file[name])) == Floats{1, -2, 3});
      CHECK(to_vector(io::read<Integers>(file[name])) == std::vector{1, -2, 3});
    }
    for (const char* name : {"u8", "foreign.u16", "foreign.u32", "foreign.u64"})
      CHECK(to_vector(io::read<Integers>(file[name])) == std::vector{1, 2, 255});
    CHECK(to_vector(io::read<Dense<Half, 1, Local>>(file["f64"].slice(0, 0, 2)))[0] == Half(0.1));
    CHECK(shard_of(io::read<Dense<float, 1, PartialSum>>(world.placement(), file["u8"]))[0] ==
          (world.rank() == 0 ? 1 : 0));
    check_refused([&] { io::read<Integers>(file["f16"]); }, {"is F16 in the file, which does not convert to int32_t"});
    check_refused([&] { io::read<Reals>(file["foreign.f8"]); }, {"F8_E4M3"});
    check_refused([&] { io::read<Reals>(file["image"]); }, {"[2, 3, 2, 2]", "1 axes"});

    // Only rank 0 meets the -2, and only after `first` would have been read.
    const auto first = zeros<Dense<float, 1>>(world.placement(), {3});
    const auto bytes = zeros<Dense<std::uint8_t, 1, Split<0>>>(world.placement(), {3});
    const io::LoadOptions two{.rename = {{"f16", "a"}, {"i32", "z"}}, .skip = {"b*", "f*", "i*", "s*", "u*", "\"*"}};
    check_refused([&] { io::load(file, {{"a", first}, {"z", bytes}}, two); },
                  {"io::load on rank 0: \"i32\" has I32 values that do not fit uint8_t"});
    CHECK(shard_of(first) == Floats{0, 0, 0});
  });
}

struct Pair : nn::Module<Device> {
  explicit Pair(const Placement<1>& all, int outputs = 3) : first(all, 3, 3), second(all, 3, outputs) {}

  void describe(nn::Members<Device>& members) const override {
    members.child("first", first);
    members.child("second", second);
  }

  nn::Linear<Device, float> first;
  nn::Linear<Device, float> second;
};

TEST_CASE("safetensors: one error lists all that does not match, and options mend it") {
  in_folder(2, [](World& world, const Path& folder) {
    const Pair saved(world.placement(), 5);
    const Path path = folder / "model.safetensors";
    io::save(path, {{"first.weight", saved.first.weight}, {"net.0.b", *saved.first.bias}, {"second", saved.second}});
    const Pair model(world.placement());
    const Floats before = shard_of(model.first.weight);
    const Floats head = shard_of(model.second.weight);
    check_refused([&] { io::load(path, model); }, {"io::load: ", "missing: first.bias\n", "extra: net.0.b\n",
                                                   "second.bias is [5] in the file, but [3] here",
                                                   "second.weight is [5, 3] in the file, but [3, 3] here"});
    check_refused([&] { io::load(path, model, {.rename = {{"*.weight", "w"}}}); }, {"w is the new name of two"});
    check_refused([&] { io::load(path, model, {.rename = {{"a", "*"}}}); }, {"more stars"});
    CHECK(shard_of(model.first.weight) == before);

    io::load(folder, model, {.rename = {{"net.*.*", "*.*ias"}, {"0.*", "first.*"}}, .skip = {"second.*"}});
    CHECK(shard_of(model.first.weight) == shard_of(saved.first.weight));
    CHECK(shard_of(*model.first.bias) == shard_of(*saved.first.bias));
    CHECK(shard_of(model.second.weight) == head);
  });
  for (const char* name : {"a.b", "a.b.b", "a..b.x.b"}) CHECK(detail::match_stars("a*.b", name));
  for (const char* name : {"ab", "xa.b", "a.bx", ""}) CHECK(!detail::match_stars("a*.b", name));
  CHECK(!detail::match_stars("ab*ba", "aba"));
}

TEST_CASE("safetensors: one tensor under two names loads from both or either, and stays tied") {
  in_folder(2, [](World& world, const Path& folder) {
    Pair saved(world.placement());
    io::save(folder / "untied", saved);
    saved.second.weight = saved.first.weight;
    io::save(folder / "tied", saved);
    CHECK(io::Reader(folder / "tied").size() == 4);
    for (const char* left_out : {"", "first.weight", "second.weight"}) {
      Pair model(world.placement());
      model.second.weight = model.first.weight;
      io::Reader file(folder / "tied");
      if (file.contains(left_out)) file.take(left_out);
      io::load(file, model);
      CHECK(shard_of(model.second.weight) == shard_of(saved.first.weight));
      CHECK(model.parameters().size() == 3);
      check_refused([&] { io::load(folder / "untied", model); }, {"differ in the file, but are one tensor here"});
    }
  });
}

/// What this thread has had from read calls so far, or 0 on a system that does not say.
std::int64_t bytes_read() {
  std::string label;
  std::int64_t bytes = 0;
  std::ifstream("/proc/thread-self/io") >> label >> bytes;
  return bytes;
}

TEST_CASE("safetensors: slices and transposes, of which each rank reads only its part") {
  in_folder(2, [](World& world, const Path& folder) {
    io::save(folder / "packed", {{"qkv", arange<Dense<float, 2>>(world.placement(), {200, 1200})}});
    // [rearrange]
    io::Reader file(folder / "packed");
    const io::StoredTensor packed = file.take("qkv").transpose();  // [200, 1200] in the file.
    file.put("k", packed.slice(0, 400, -400).slice(-1, 1));
    // [rearrange]
    const auto k = zeros<Dense<float, 2, Split<0>>>(world.placement(), {400, 199});
    const std::int64_t before = bytes_read();
    io::load(file, {{"k", k}});
    CHECK(bytes_read() - before <= 4 * 200 * 199 + 1000);
    Floats expected;
    for (int row = 200 * world.rank(); row < 200 * (world.rank() + 1); ++row)
      for (int column = 0; column < 199; ++column)
        expected.push_back(static_cast<float>(1200 * (column + 1) + 400 + row));
    CHECK((shard_of(k) == expected));
    CHECK(packed.slice(1, 300, 2).shape() == std::vector<std::int64_t>{1200, 0});
    check_refused([&] { (void)packed.transpose(0, 2); }, {"\"qkv\" is [1200, 200], which has no axis 2"});
    check_refused([&] { (void)file["qkv"]; }, {"none of its 1 tensors is named \"qkv\""});
  });
}

TEST_CASE("safetensors: a fault on one rank is an error on all") {
  in_folder(3, [](World& world, const Path& folder) {
    const auto x = ones<Dense<float, 1, Split<0>>>(world.placement(), {4});
    const Path path = folder / "x";
    io::save(path, {{"x", x}});
    io::save(folder / "other", {{"x", x}}, {.metadata = {{"step", "2"}}});
    const auto on_rank_1 = [&](const char* name) { return world.rank() == 1 ? folder / name : path; };
    check_refused([&] { io::load(on_rank_1("absent"), {{"x", x}}); },
                  {"io::load on rank 1: ", "absent: cannot open it"});
    check_refused([&] { io::load(on_rank_1("other"), {{"x", x}}); }, {"the ranks opened different files"});
    check_refused([&] { io::save(path, {{world.rank() == 1 ? "y" : "x", x}}); }, {"the ranks differ in the names"});
    check_refused([&] { io::save(folder, {{"x", x}}); }, {"io::save on rank 0: ", "is not a regular file"});
    check_refused([&] { io::save(path / "y", {{"x", x}}); }, {"Not a directory"});
    check_refused([&] { io::save(path, {{"x", x}, {"x", x}}); }, {"the name \"x\" is taken"});
    check_refused([&] { io::save(path, {{"__metadata__", x}}); }, {"is taken"});
    check_refused([&] { io::save(path, x); }, {"a tensor has no name"});
    check_refused([&] { io::save(path, {{"\xff", x}}); }, {"is not UTF-8"});
    check_refused([&] { io::save(path, {{"x", ones<Dense<float, 1, Local>>({1})}}); }, {"\"x\" is Local"});
    check_refused([&] { io::save(path, {{"x", x}}, {.max_shard_bytes = 1}); }, {"needs an index"});
    CHECK(names_in(folder) == Names{"x", "other"});
    io::load(path, {{"x", x}});
  });
  check_refused([] { io::save("unused", {}); }, {"called outside launch()"});
}

std::string file_of(const std::string& json, const std::string& data = "") {
  const std::uint64_t length = json.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + json + data;
}

std::string entry(const std::string& name, const char* dtype, const char* shape, const char* offsets) {
  return text("\"", name, R"(":{"dtype":")", dtype, R"(","shape":)", shape, R"(,"data_offsets":)", offsets, "}");
}

TEST_CASE("safetensors: a cut-off or malformed file is refused with the reason") {
  const TemporaryFolder folder;
  const auto refused = [&](const char* name, const std::string& content, const std::string& reason) {
    put_bytes(folder.path / name, content);
    check_refused([&] { (void)io::Reader(folder.path / name); }, {folder.path.native(), reason});
  };
  const std::string whole = bytes_in(files / "ours.safetensors");
  for (std::size_t size = 0; size < whole.size(); size += 7) refused("x", whole.substr(0, size), "cut off");
  refused("x", whole + '\0', "1 bytes follow the last tensor");
  refused("x", std::string(8, '\xff'), "not a safetensors file");
  refused("x", "PK\3\4 a torch.save file", "a zip or pickle file");
  refused("x", "version of a large file", "Git LFS pointer");

  const std::string a = entry("a", "U8", "[2]", "[0,2]");
  for (const auto& [members, reason] : std::vector<std::pair<std::string, std::string>>{
           {a + ",", "is not JSON"},
           {a + std::string("}\0", 2), "zero byte"},
           {entry("\xff", "U8", "[2]", "[0,2]"), "is not JSON"},
           {text(a, ",", entry("\\u0061", "U8", "[0]", "[2,2]")), "the key \"a\" twice"},
           {R"("a":[])", "not a JSON object"},
           {R"("a":{"dtype":"U8","shape":[2]})", "needs a dtype, a shape and two data_offsets"},
           {R"("a":{"dtype":{"dtype":"U8"}})", "unknown dtype"},
           {R"("a":{"x":)" + std::string(100000, '['), "nested over 64 deep"},
           {R"("a":{"x":1e999})", "is not JSON"},
           {R"("__metadata__":{"a":1})", "does not map texts to texts"},
           {entry("a", "U7", "[2]", "[0,2]"), "unknown dtype \"U7\""},
           {entry("a", "U8", "[-2]", "[0,2]"), "the shape of \"a\" is not a list of integers"},
           {entry("a", "U8", "[2.0]", "[0,2]"), "not a list of integers"},
           {entry("a", "U8", "[[2]]", "[0,2]"), "not a list of integers"},
           {entry("a", "U8", "[2]", "[0,18446744073709551615]"), "the data_offsets of \"a\" is not"},
           {entry("a", "U8", "[2]", "[0,2,2]"), "two data_offsets"},
           {entry("a", "U8", "[2]", "[2,0]"), "but has -2 bytes"},
           {entry("a", "F16", "[2]", "[0,2]"), "is F16 [2], but has 2 bytes"},
           {entry("a", "F4", "[5]", "[0,2]"), "is F4 [5]"},
           {entry("a", "U8", "[0,4294967296,4294967296]", "[0,0]"), "too many elements"},
           {entry("a", "U8", "[1]", "[1,2]"), "starts at byte 1 of the data, but what is before it ends at 0"},
           {text(a, ",", entry("b", "U8", "[1]", "[1,2]")), "\"b\" starts at byte 1"},
       })
    refused("x", file_of(text("{", members, "}"), "xy"), reason);
  refused("x", file_of("[]"), "not a JSON object");
  refused("x", file_of(""), "is not JSON");

  put_bytes(folder.path / "x", file_of("{" + a + "}", "xy"));
  refused("i.json", R"({"weight_map":{"a":"../x"}})", "not the name of a file beside it");
  refused("i.json", R"({"weight_map":{"a":{"b":"x"}}})", "not the name of a file beside it");
  refused("i.json", R"({"weight_map":{"a":"x\u0000"}})", "\"a\"");
  refused("i.json", R"({"weight_map":{"a":".."}})", "not a regular file");
  refused("i.json", R"({"weight_map":{"a":"gone"}})", "gone: cannot open it");
  refused("i.json", R"({"weight_map":{"b":"x"}})", "puts \"b\" in x, which lacks it");
  refused("i.json", R"({"weights":{}})", "has no weight_map");
  check_refused([&] { (void)io::Reader(folder.path); }, {"a folder with neither"});
  REQUIRE(mkfifo((folder.path / "pipe").c_str(), 0600) == 0);
  check_refused([&] { (void)io::Reader(folder.path / "pipe"); }, {"not a regular file"});
}

TEST_CASE("safetensors: what the format allows but we never write is read") {
  const TemporaryFolder folder;
  const std::string json =
      text(R"(  {"__metadata__":null,)", entry("f", "F32", "[]", "[3,7]"), ",", entry("e", "F64", "[0]", "[3,3]"), ",",
           entry("nine", "U8", "[1,1,1,1,1,1,1,1,1]", "[2,3]"), ",", entry("b", "BOOL", "[2]", "[0,2]"), "}\n");
  put_bytes(folder.path / "x", file_of(json, std::string("\7\0n\0\0\x80\x3f", 7)));
  const io::Reader file(folder.path / "x");
  CHECK(file["nine"].shape().size() == 9);
  CHECK(item(io::read<Dense<float, 0, Local>>(file["f"])) == 1);
  CHECK(to_vector(io::read<Dense<bool, 1, Local>>(file["b"])) == std::vector{true, false});
  std::filesystem::resize_file(folder.path / "x", 8);
  check_refused([&] { io::read<Dense<float, 0, Local>>(file["f"]); }, {"cut off since it was opened"});
}

}  // namespace
}  // namespace tessera::test::io_safetensors
