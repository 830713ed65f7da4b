#include <doctest/doctest.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <limits>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <io/folders.hpp>
#include <support/device.hpp>
#include <tessera/io/checkpoint.hpp>
#include <tessera/nn/module.hpp>
#include <tessera/optim/adam.hpp>
#include <tessera/optim/sgd.hpp>
#include <tessera/tensor/read.hpp>
#include <tessera/tensor/to_global.hpp>

namespace tessera::test::io_checkpoint {
namespace {

using namespace io_folders;
using Floats = std::vector<float>;

template <class S, class T = float>
using Matrix = test::Matrix<S, T>;

struct Cursor {
  using State = std::map<std::string, std::int64_t>;

  [[nodiscard]] State state_dict() const { return {{"position", position}, {"samples", samples}}; }
  void load_state_dict(const State& state) {
    require(state.at("samples") == samples, "another data set");
    position = state.at("position");
  }

  std::int64_t position = 0;
  std::int64_t samples = 10;
};

static_assert(io::Stateful<Cursor> && !io::Stateful<const Cursor> && !io::Stateful<int>);

/// `late` has no optimizer state until step 3, `half` has wider state than itself, and rank 0 holds none of `weight`.
template <class S>
struct Net : nn::Module<Device> {
  explicit Net(World& world)
      : weight(
            nn::parameter(arange<Matrix<S>>(world.size() > 2 ? world.placement({2, 1}) : world.placement(), {3, 2}))),
        late(nn::parameter(ones<Matrix<S>>(world.placement(), {1, 2}))),
        half(nn::parameter(ones<Matrix<Broadcast, Half>>(world.placement(), {1, 1}))) {}

  void describe(nn::Members<Device>& members) const override {
    members.parameter("weight", weight);
    members.parameter("late", late);
    members.parameter("half", half);
    members.parameter("tied", weight);
  }

  Matrix<S> weight;
  Matrix<S> late;
  Matrix<Broadcast, Half> half;
};

/// Random, or ones, whose results are exact everywhere.
template <class X>
void set_gradient(X& x, bool random) {
  using G = typename X::Gradient;
  x.set_grad(random ? rand<G>(x.placement(), x.shape()) : ones<G>(x.placement(), x.shape()));
}

template <class S>
struct Run {
  explicit Run(World& world)
      : model(world), optimizer({model.weight, model.late}, {.lr = 0.5, .momentum = 0.5, .dampening = 0.25}) {
    optimizer.add_group({model.half}, {.lr = 0.125, .momentum = 0.5, .nesterov = true});
    optimizer.set_schedule([](std::int64_t step) { return std::ldexp(1, -static_cast<int>(step)); });
  }

  void train_to(std::int64_t steps, bool random = true) {
    while (optimizer.steps() < steps) {
      set_gradient(model.weight, random);
      set_gradient(model.half, random);
      if (optimizer.steps() >= 3) set_gradient(model.late, random);
      optimizer.step();
      optimizer.zero_grad();
      optimizer.options(1).lr /= 2;
      cursor.position += 3;
      best = 0.1 * static_cast<double>(optimizer.steps());
      note = detail::text("step \"", optimizer.steps(), "\"\n");
    }
  }

  Net<S> model;
  optim::Sgd<Device> optimizer;
  Cursor cursor;
  double best = -std::numeric_limits<double>::infinity();
  std::string note;
  io::Checkpoint checkpoint{
      {"model", model}, {"optimizer", optimizer}, {"best", best}, {"note", note}, {"loader", cursor}};
};

float local_draw() { return item(rand<Matrix<Local>>({1, 1})); }

TEST_CASE("checkpoint: a resumed run ends bit for bit as an unbroken one") {
  for (const int ranks : {1, 2, 3}) {
    in_folder(ranks, [](World& world, const Path& folder) {
      Run<Split<0>> unbroken(world);
      CHECK(!unbroken.checkpoint.resume(folder / "2"));
      unbroken.train_to(2);
      for (int i = 0; i < world.rank(); ++i) local_draw();
      unbroken.checkpoint.save(folder / "2");
      unbroken.checkpoint.save(folder / "2.json", {.max_shard_bytes = 30});
      unbroken.train_to(5);
      const float draw = local_draw();
      unbroken.checkpoint.save(folder / "5");

      Run<Split<0>> fresh(world);
      // The second goes back in time: it must forget the state that came later, and the gradient in hand.
      unbroken.model.late.set_grad(unbroken.model.late);
      for (const auto& [run, name] : {std::pair(&fresh, "2"), std::pair(&unbroken, "2.json")}) {
        CHECK(run->checkpoint.resume(folder / name));
        CHECK((run->best == 0.2 && run->note == "step \"2\"\n" && run->cursor.position == 6 &&
               run->optimizer.lr() == 0.125));
        run->train_to(5);
        CHECK(local_draw() == draw);
        run->checkpoint.save(folder / "again");
        CHECK(bytes_in(folder / "again") == bytes_in(folder / "5"));
      }
    });
  }
}

TEST_CASE("checkpoint: it goes on with another seed, number of ranks and layout") {
  if (under_mpirun()) return;
  const TemporaryFolder folder;
  Floats expected;
  const auto finish = [](World& world, auto& run) {
    run.train_to(5);
    return to_vector(to_global<Broadcast>(run.model.weight, world.placement()));
  };
  launch({.ranks = 3, .seed = ~std::uint64_t{0}}, [&](World& world) {
    Run<Split<0>> run(world);
    run.train_to(2);
    if (world.rank() == 1) local_draw();
    run.checkpoint.save(folder.path / "2");
    const Floats weight = finish(world, run);
    if (world.rank() == 0) expected = weight;
  });
  on_ranks({1, 2, 4}, [&](World& world) {
    Run<Broadcast> run(world);
    run.checkpoint.load(folder.path / "2");
    CHECK(finish(world, run) == expected);
    CHECK(detail::current<detail::RankContext>()->local_draws == 1);
  });
}

TEST_CASE("checkpoint: split Adam state and master weights go on with other ranks, or whole") {
  if (under_mpirun()) return;
  const TemporaryFolder folder;
  const auto go_on = [&](int ranks, bool split, const char* name, int steps) {
    on_ranks(ranks, [&](World& world) {
      Net<Broadcast> model(world);
      optim::AdamW optimizer(model.parameters(), {.split_state = split});
      const io::Checkpoint run{{"model", model}, {"optimizer", optimizer}};
      run.resume(folder.path / name);
      for (int step = 0; step < steps; ++step) {
        set_gradient(model.weight, true);
        set_gradient(model.half, true);
        optimizer.step();
      }
      run.save(folder.path / name);
    });
  };
  go_on(1, false, "unbroken", 6);
  go_on(3, true, "moved", 2);
  go_on(2, true, "moved", 2);
  go_on(1, false, "moved", 2);
  CHECK(io::Reader(folder.path / "moved").contains("optimizer.state.model.half.master"));
  CHECK(bytes_in(folder.path / "moved") == bytes_in(folder.path / "unbroken"));
}

// Never regenerate this file: it stands for those that users have.
TEST_CASE("checkpoint: version 1 loads, and we still write all that it has") {
  in_folder(1, [](World& world, const Path& folder) {
    Run<Broadcast> run(world);
    run.train_to(2, false);
    run.checkpoint.save(folder / "now");
    const io::Reader now(folder / "now");
    const io::Reader then(files / "version1.safetensors");
    for (const auto& [key, value] : then.metadata()) CHECK(now.metadata().at(key) == value);
    for (const auto& [name, stored] : then) {
      CHECK((now[name].dtype() == stored.dtype() && now[name].shape() == stored.shape()));
      CHECK(to_vector(io::read<Matrix<Local>>(now[name])) == to_vector(io::read<Matrix<Local>>(stored)));
    }
  });
  on_ranks(2, [](World& world) {
    Run<Split<0>> run(world);
    run.checkpoint.load(files / "version1.safetensors");
    CHECK((run.best == 0.2 && run.note == "step \"2\"\n" && run.cursor.position == 6 && run.optimizer.steps() == 2));
    CHECK(run.optimizer.options(1).lr == 0.03125);
    run.train_to(3, false);
    const float fall = 0.5F * 1 + 0.25F * 1.25F + 0.125F * 1.375F;  // Each step's rate times its velocity.
    CHECK(to_vector(to_global<Broadcast>(run.model.weight)) ==
          Floats{-fall, 1 - fall, 2 - fall, 3 - fall, 4 - fall, 5 - fall});
  });
}

TEST_CASE("checkpoint: what does not match is refused on all ranks, and nothing changes") {
  in_folder(2, [](World& world, const Path& folder) {
    const Path saved = files / "version1.safetensors";
    Run<Split<0>> run(world);
    run.train_to(1);
    run.checkpoint.save(folder / "before");
    io::save(folder / "weights", run.model);
    io::save(folder / "future", run.model, {.metadata = {{"tessera.checkpoint", "2"}}});
    check_refused([&] { run.checkpoint.resume(folder / "weights"); }, {"has weights only"});
    check_refused([&] { run.checkpoint.load(folder / "future"); }, {"has format version 2", "reads version 1"});
    check_refused([&] { run.checkpoint.resume(world.rank() == 0 ? saved : folder / "x"); }, {"some ranks see"});
    check_refused([&] { run.checkpoint.load(saved, {.rename = {{"best", "worst"}, {"model.late", "early"}}}); },
                  {"missing: best, model.late\n", "extra: worst, early\n"});
    check_refused([&] { run.checkpoint.load(saved, {.rename = {{"best", "x"}, {"note", "best"}, {"x", "note"}}}); },
                  {"best is \"step", "cannot hold"});
    run.cursor.samples += world.rank();
    check_refused([&] { run.checkpoint.load(saved); }, {"Checkpoint::load on rank 1: another data set"});
    check_refused([&] { io::Checkpoint{{"optimizer", run.optimizer}}.save(folder / "x"); },
                  {"[3, 2] parameter that the checkpoint lacks"});
    check_refused([&] { io::Checkpoint{{"rng.seed", run.best}}.save(folder / "x"); }, {"\"rng.seed\" is taken"});
    run.checkpoint.save(folder / "after");
    CHECK(bytes_in(folder / "after") == bytes_in(folder / "before"));

    run.checkpoint.load(saved, {.skip = {"loader.*"}});
    CHECK((run.optimizer.steps() == 2 && run.cursor.position == 3));
    const Net<Broadcast> alone(world);
    io::load(saved, alone, {.rename = {{"model.*", "*"}}, .skip = {"optimizer.*"}});
    CHECK(to_vector(alone.weight)[0] == -0.8125F);
  });
}

/// Three tensors that are full of `step`, in a file each if the path is an index.
struct Stamped {
  explicit Stamped(World& world) : tensors(3, zeros<Matrix<Split<0>>>(world.placement(), {100, 100})) {
    for (std::size_t i = 0; i < tensors.size(); ++i) checkpoint.add({detail::text("t", i), tensors[i]});
  }

  void save_next(const Path& path) {
    ++step;
    for (auto& each : tensors) each = full_like(each, step);
    checkpoint.save(path, path.extension() == ".json" ? io::SaveOptions{.max_shard_bytes = 1} : io::SaveOptions{});
  }

  std::vector<Matrix<Split<0>>> tensors;
  int step = 0;
  io::Checkpoint checkpoint{{"step", step}};
};

/// Checks that the checkpoint at `path` is all of one step, and returns that.
int step_at(const Path& path) {
  const io::Reader file(path);
  const int step = std::stoi(file.metadata().at("tessera.value.step"));
  CHECK(file.size() == 3);
  for (const auto& [name, stored] : file)
    CHECK((to_vector(io::read<Matrix<Local>>(stored)) == Floats(10000, static_cast<float>(step))));
  return step;
}

TEST_CASE("checkpoint: a save spares the files of an index that was renamed, copied or moved away") {
  if (under_mpirun()) return;
  const TemporaryFolder folder, elsewhere;
  const Path path = folder.path / "run.json";
  on_ranks(1, [&](World& world) {
    Stamped run(world);
    run.save_next(path);
    std::filesystem::rename(path, folder.path / "renamed");
    run.save_next(path);
    std::filesystem::copy(path, folder.path / "run.json.bak");
    run.save_next(path);
    std::filesystem::rename(path, elsewhere.path / "moved");
    for (int i = 0; i < 3; ++i) run.save_next(path);
  });
  CHECK(step_at(path) == 6);
  CHECK(names_in(folder.path).size() == 3 + 4 * 3);
  for (int step = 0;
       const Path& kept : {folder.path / "renamed", folder.path / "run.json.bak", elsewhere.path / "moved"}) {
    std::filesystem::rename(kept, path);
    CHECK(step_at(path) == ++step);
  }
}

/// Starts a process of two ranks that go on from `path`, with files of at most `limit` bytes. It fails if `body`
/// throws.
pid_t start_job(const Path& path, rlim_t limit, detail::FunctionRef<void(Stamped&)> body) {
  const pid_t child = fork();
  REQUIRE(child >= 0);
  if (child > 0) return child;
  const rlimit size{limit, limit};
  const rlimit no_core{0, 0};
  if (limit != RLIM_INFINITY) setrlimit(RLIMIT_FSIZE, &size);
  setrlimit(RLIMIT_CORE, &no_core);
  for (const int signal : {SIGXFSZ, SIGALRM}) std::signal(signal, SIG_DFL);
  alarm(120);
  const auto failure = detail::failure_of([&] {
    on_ranks(2, [&](World& world) {
      Stamped run(world);
      for (auto& each : run.tensors) each = clone(each);
      run.checkpoint.resume(path);
      body(run);
    });
  });
  std::_Exit(failure ? 1 : 0);
}

int status_of(pid_t job) {
  int status = -1;
  REQUIRE(waitpid(job, &status, 0) == job);
  return status;
}

TEST_CASE("checkpoint: after a kill at any moment, or a failed write, the last good one opens") {
  if (under_mpirun()) return;
  for (const char* name : {"run.safetensors", "run.safetensors.index.json"}) {
    const TemporaryFolder folder;
    const Path path = folder.path / name;
    const auto save_once = [&](Stamped& run) { run.save_next(path); };
    REQUIRE(status_of(start_job(path, RLIM_INFINITY, save_once)) == 0);
    const Names tidy = names_in(folder.path);
    permissions(path, std::filesystem::perms::owner_all);

    for (const rlim_t limit : {0, 5, 8, 100, 1000, 20001, 40000}) {
      const int status = status_of(start_job(path, limit, save_once));  // Dies on writing that byte.
      CHECK((WIFSIGNALED(status) && WTERMSIG(status) == SIGXFSZ));
      CHECK(step_at(path) == 1);
      CHECK(status_of(start_job(path, limit, [&](Stamped& run) {  // As on a full disk.
              std::signal(SIGXFSZ, SIG_IGN);
              const auto failure = detail::failure_of([&] { run.save_next(path); });
              require(failure && failure->starts_with("Checkpoint::save on rank 0: ") &&
                          failure->ends_with("File too large"),
                      "");
            })) == 0);
      CHECK(step_at(path) == 1);
      CHECK(names_in(folder.path) == tidy);
    }

    for (unsigned moment = 0; moment < 40; ++moment) {
      const int before = step_at(path);
      const pid_t job = start_job(path, RLIM_INFINITY, [&](Stamped& run) {
        run.save_next(path);
        if (detail::current<detail::RankContext>()->rank == 0) put_bytes(folder.path / "running", "");
        for (;;) run.save_next(path);
      });
      for (int wait = 0; wait < 300000 && !remove(folder.path / "running"); ++wait) usleep(200);
      usleep(137 * moment);
      kill(job, SIGKILL);
      CHECK(WIFSIGNALED(status_of(job)));
      remove(folder.path / "running");
      REQUIRE(step_at(path) > before);
    }
    for (int i = 0; i < 2; ++i) CHECK(status_of(start_job(path, RLIM_INFINITY, save_once)) == 0);
    CHECK(names_in(folder.path).size() == tidy.size());
    CHECK(status(path).permissions() == std::filesystem::perms::owner_all);

    const int last = step_at(path);
    const detail::ReplacementFile other_job(path);
    on_ranks(2, [&](World& world) {
      check_refused([&] { Stamped(world).save_next(path); }, {"another job is writing it"});
    });
    CHECK(step_at(path) == last);
  }
}

}  // namespace
}  // namespace tessera::test::io_checkpoint
