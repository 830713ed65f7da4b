// Fine-tunes a ResNet on a folder of photos. Stop it or kill it, run it again, and it goes on from its last checkpoint.
#include <CLI/CLI.hpp>
#include <atomic>
#include <cmath>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <tessera/data/image_folder.hpp>
#include <tessera/data/loader.hpp>
#include <tessera/data/transforms.hpp>
#include <tessera/io/checkpoint.hpp>
#include <tessera/models/resnet.hpp>
#include <tessera/tessera.hpp>
#ifdef WITH_MPI
#include <tessera/mpi.hpp>
#endif

#include "csv_log.hpp"
#include "device.hpp"
#include "photos.hpp"
#include "progress.hpp"

using namespace tessera;

struct Settings {
  std::filesystem::path photos;
  std::filesystem::path out = "finetuned";
  std::string weights;
  Architecture architecture;
  int epochs = 10;
  int batch = 32;
  int size = 224;
  int save_every = 100;
  double lr = 0.01;
  bool skip_bad = false;
};

/// The photos of a folder for whose index `keep` holds.
class Subset {
 public:
  Subset(data::ImageFolder folder, const auto& keep) : folder_(std::move(folder)) {
    for (std::int64_t i = 0; i < folder_.size(); ++i)
      if (keep(i)) kept_.push_back(i);
    if (const auto& paths = folder_.left_out(); !paths.empty())
      std::fprintf(stderr, "files left out: %zu, such as %s\n", paths.size(), paths.back().c_str());
  }

  [[nodiscard]] const std::vector<std::string>& classes() const { return folder_.classes(); }
  [[nodiscard]] std::int64_t size() const { return std::ssize(kept_); }
  [[nodiscard]] std::filesystem::path path(std::size_t index) const { return folder_.path(kept_[index]); }
  data::Sample read(std::size_t index, data::Random& random) const { return folder_.read(kept_[index], random); }

 private:
  data::ImageFolder folder_;
  std::vector<std::int64_t> kept_;
};

/// The validation folder beside train/, under any of its usual names.
std::optional<std::filesystem::path> validation_folder(const std::filesystem::path& root) {
  for (const char* name : {"val", "valid", "validation"})
    if (is_directory(root / "train") && is_directory(root / name)) return root / name;
  return std::nullopt;
}

/// Without a validation folder, every tenth photo is held out.
std::pair<Subset, Subset> training_and_validation(const std::filesystem::path& root, std::int64_t size) {
  const std::filesystem::path training_root = is_directory(root / "train") ? root / "train" : root;
  const std::optional<std::filesystem::path> own = validation_folder(root);
  const auto augment =
      data::compose({data::random_resized_crop({.size = size}), data::random_horizontal_flip(), data::normalize()});
  Subset training(data::ImageFolder(training_root, augment), [&](std::int64_t i) { return own || i % 10 != 5; });
  Subset validation(
      data::ImageFolder(own.value_or(training_root), data::imagenet_eval({.resize = size * 8 / 7, .crop = size}),
                        {.classes = training.classes()}),
      [&](std::int64_t i) { return own || i % 10 == 5; });
  require(validation.size() > 0, root.string(), " has too few photos to hold any out. Give it train/ and val/");
  return {std::move(training), std::move(validation)};
}

// [signal]
std::atomic<int> caught_signal = 0;  // Set by the handler of SIGTERM, SIGINT and SIGUSR1.

/// A signal reaches the ranks at different moments, or only some of them. All get the same answer here.
int agreed_signal(const World& world) {
  const auto mine = full<Tensor<Cpu, std::int32_t, Contiguous<0>, Local>>({}, caught_signal.load());
  return item(comm::all_reduce(mine, world.placement(), ReduceOp::max));
}
// [signal]

template <DevicePolicy Device>
class Job {
 public:
  Job(const World& world, const Settings& settings, const Subset& training, const Subset& validation)
      : world_(world),
        settings_(settings),
        validation_(validation),
        model_(world.placement(), settings.architecture.depths, settings.architecture.bottleneck,
               {.classes = std::ssize(training.classes())}),
        optimizer_(model_.parameters(), {.lr = settings.lr, .momentum = 0.9, .weight_decay = 1e-4}),
        loader_(data::loader<PhotoBatch<Device>>(
            training, world.placement(), {.batch = settings.batch, .shuffle = true, .skip_bad = settings.skip_bad})) {
    const std::int64_t steps = settings.epochs * loader_.size();
    optimizer_.set_schedule(optim::warmup({.steps = steps / 10}, optim::cosine({.steps = steps - steps / 10})));
    // [resume]
    const bool resumed = checkpoint_.resume(checkpoint_path_, {.skip = {"optimizer.groups.*"}});  // --lr wins.
    if (!resumed && !settings.weights.empty()) io::load(settings.weights, model_, {.skip = {"fc.*"}});
    // [resume]
    if (world.rank() != 0) return;
    if (resumed) std::printf("resuming after step %d of %d\n", step(), static_cast<int>(steps));
    create_directories(settings.out);
    log_.emplace(settings.out / "log.csv", log_bytes_, "epoch,step,lr,loss,val_loss,val_accuracy");
    progress_.emplace(steps, settings.epochs);
  }

  /// Returns the signal that stopped it, or 0 if it finished.
  int run() {
    while (epochs_done_ < settings_.epochs && signal_ == 0) {
      if (loader_.epoch() == epochs_done_) train();  // Else it was stopped while validating.
      if (signal_ == 0) validate();
      save();
    }
    if (progress_) progress_->finish();
    if (signal_ == 0) {
      io::save(settings_.out / "model.safetensors", model_);
      if (world_.rank() == 0) write_labels();
    } else if (world_.rank() == 0) {
      std::printf("stopped after step %d and saved. Run the same command to go on\n", step());
    }
    return signal_;
  }

 private:
  [[nodiscard]] int step() const { return static_cast<int>(optimizer_.steps()); }

  bool must_stop() { return (signal_ = agreed_signal(world_)) != 0; }

  void train() {
    model_.train();
    const std::string label = "epoch " + std::to_string(epochs_done_ + 1) + "/" + std::to_string(settings_.epochs);
    for (const auto& [images, labels] : loader_) {
      const double lr = optimizer_.lr();
      const auto loss = cross_entropy(model_(images), labels);
      optimizer_.minimize(loss);
      const double value = item(to_global<Broadcast>(loss));
      require(std::isfinite(value), "the loss is ", value, " at step ", step(), ". Run again with a lower --lr");
      if (log_) log_->row("%d,%d,%.6g,%.9g,,\n", epochs_done_ + 1, step(), lr, value);
      if (progress_) progress_->update(step(), label, value, labels.shape()[0]);
      if (must_stop()) return;
      if (step() % settings_.save_every == 0) save();
    }
  }

  void validate() {
    model_.eval();
    const NoGrad no_grad;
    double loss = 0;
    double right = 0;
    double seen = 0;
    const data::LoaderOptions options{.batch = settings_.batch, .skip_bad = settings_.skip_bad};
    for (const auto& [images, labels] : data::loader<PhotoBatch<Device>>(validation_, world_.placement(), options)) {
      const auto logits = model_(images);
      const auto count = static_cast<double>(labels.shape()[0]);
      loss += count * item(to_global<Broadcast>(cross_entropy(logits, labels)));
      right += static_cast<double>(item(to_global<Broadcast>(sum(eq(argmax<1>(logits), labels)))));
      seen += count;
      if (must_stop()) return;
    }
    require(seen > 0, "none of the validation photos can be read");
    ++epochs_done_;
    if (world_.rank() != 0) return;
    log_->row("%d,%d,,,%.9g,%.6g\n", epochs_done_, step(), loss / seen, right / seen);
    progress_->finish();
    std::printf("validation: loss %.3f, accuracy %.1f%%\n", loss / seen, 100 * right / seen);
  }

  void save() {
    if (log_) log_bytes_ = log_->sync();
    checkpoint_.save(checkpoint_path_);
  }

  void write_labels() const {
    std::ofstream file(settings_.out / "labels.txt");
    for (const std::string& name : validation_.classes()) file << name << '\n';
    require(file.flush().good(), "cannot write labels.txt in ", settings_.out.string());
    std::printf("saved the model. Try: classify %s --size %d PHOTO\n", settings_.out.c_str(), settings_.size);
  }

  const World& world_;
  const Settings& settings_;
  const Subset& validation_;
  const std::filesystem::path checkpoint_path_ = settings_.out / "checkpoint.safetensors";
  // [parts]
  models::ResNet<Device, float> model_;
  optim::Sgd<Device> optimizer_;
  data::Loader<data::Batch<PhotoBatch<Device>, Tensor<Device, std::int64_t, Contiguous<1>, Split<0>>>> loader_;
  int epochs_done_ = 0;
  std::int64_t log_bytes_ = 0;
  io::Checkpoint checkpoint_{{"model", model_},
                             {"optimizer", optimizer_},
                             {"loader", loader_},
                             {"epochs_done", epochs_done_},
                             {"log_bytes", log_bytes_}};
  // [parts]
  int signal_ = 0;
  std::optional<CsvLog> log_;  // These two are rank 0's.
  std::optional<Progress> progress_;
};

int main(int argc, char** argv) try {
  const std::map<std::string, Architecture> architectures{{"resnet10", {{1, 1, 1, 1}}},
                                                          {"resnet18", {{2, 2, 2, 2}}},
                                                          {"resnet34", {{3, 4, 6, 3}}},
                                                          {"resnet50", {{3, 4, 6, 3}, true}}};
  Settings settings;
  std::string model = "resnet50";
  std::optional<int> ranks;
  std::uint64_t seed = 0;
  CLI::App flags("Fine-tunes a ResNet on photos. On SIGTERM or Ctrl-C it saves and stops; run again, it resumes.");
  flags.option_defaults()->always_capture_default();
  flags
      .add_option("photos", settings.photos,
                  "A folder of class folders, or with train/ and val/, valid/ or validation/")
      ->required()
      ->check(CLI::ExistingDirectory);
  auto* weights = flags.add_option("--weights", settings.weights, "A ResNet's safetensors file, to start from");
  flags.add_option("--model", model, "Which to train from scratch")
      ->check(CLI::IsMember(architectures))
      ->excludes(weights);
  flags.add_option("--out", settings.out, "Folder for the checkpoint, log.csv, the model and its labels");
  flags.add_option("--epochs", settings.epochs, "Passes over the photos")->check(CLI::Range(1, 100000));
  flags.add_option("--batch", settings.batch, "Photos a step, over all ranks")->check(CLI::Range(1, 100000));
  flags.add_option("--lr", settings.lr, "Peak learning rate")->check(CLI::PositiveNumber);
  flags.add_option("--size", settings.size, "Side of the crops")->check(CLI::Range(33, 4096));
  flags.add_option("--save-every", settings.save_every, "Steps between checkpoints")->check(CLI::Range(1, 1000000000));
  flags.add_flag("--skip-bad", settings.skip_bad, "Report and skip photos that cannot be read");
  flags.add_option("--seed", seed, "Decides the new weights, the order and the augmentation");
  flags.add_option("--ranks", ranks, "Ranks as threads; if left out, 1, or those of mpirun")
      ->check(CLI::Range(1, 4096));
  add_device_flag(flags, argv);
  CLI11_PARSE(flags, argc, argv);

  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  for (const int signal : {SIGTERM, SIGINT, SIGUSR1}) std::signal(signal, [](int caught) { caught_signal = caught; });
  settings.architecture =
      settings.weights.empty() ? architectures.at(model) : architecture_of(io::Reader(settings.weights));
  const std::pair<Subset, Subset> sets = training_and_validation(settings.photos, settings.size);
  std::atomic<int> stopped_by = 0;
  launch({.ranks = ranks, .seed = seed},
         [&](World& world) { stopped_by = Job<Device>(world, settings, sets.first, sets.second).run(); });
  return stopped_by == 0 ? 0 : 128 + stopped_by;
} catch (const std::exception& error) {
  std::fprintf(stderr, "finetune: %s\n", error.what());
  return 1;
}
