// Fine-tunes a ResNet, Swin or ViT on a folder of photos. Stop or kill it, run it again, and it goes on where it was.
#include <CLI/CLI.hpp>
#include <atomic>
#include <chrono>
#include <cmath>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iterator>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include <tessera/data/loader.hpp>
#include <tessera/io/checkpoint.hpp>
#include <tessera/tessera.hpp>
#ifdef WITH_MPI
#include <tessera/mpi.hpp>
#endif

#include "csv_log.hpp"
#include "device.hpp"
#include "folder_lock.hpp"
#include "photo_recipe.hpp"
#include "photo_sets.hpp"
#include "photos.hpp"
#include "progress.hpp"

using namespace tessera;

struct Settings {
  PhotoFolders photos;
  std::filesystem::path out = "finetuned";
  std::string weights;
  std::string model = "resnet50";
  Architecture architecture;
  int epochs = 10;
  int batch = 32;
  int size = 224;
  int save_every = 100;
  double save_seconds = 60;
  double lr = 0.01;
  std::uint64_t seed = 0;
  bool skip_bad = false;
  MixupOptions mixing{.mixup_alpha = 0};
  double drop_path = 0;
  double ema = 0;
  bool rand_augment = false;
};

/// All that must be the same for a run to go on. The ranks, the device, --epochs and --lr may change.
io::Metadata recipe_of(const Settings& settings, const Subset& training) {
  const bool pretrained = !settings.weights.empty();
  return {{"classes", describe_classes(training.classes())},
          {"training photos", describe_photos(training, settings.photos.training)},
          {"--weights", pretrained ? describe_backbone(io::Reader(settings.weights)) : "none"},
          {"--model", pretrained ? "that of the weights" : settings.model},
          {"--batch", std::to_string(settings.batch)},
          {"--dtype", real_name},
          {"--size", std::to_string(settings.size)},
          {"--mixup", kit::text(settings.mixing.mixup_alpha)},
          {"--cutmix", kit::text(settings.mixing.cutmix_alpha)},
          {"--smoothing", kit::text(settings.mixing.label_smoothing)},
          {"--drop-path", kit::text(settings.drop_path)},
          {"--ema", kit::text(settings.ema)},
          {"--rand-augment", settings.rand_augment ? "on" : "off"},
          {"--seed", std::to_string(settings.seed)}};
}

// [signal]
std::atomic<int> caught_signal = 0;  // Set by the handler of SIGTERM, SIGINT and SIGUSR1.

/// A signal reaches the ranks at different moments, or only some of them, and their clocks differ. All get the same
/// answer here: the signal or 0, and whether it is time to save.
std::pair<int, bool> agree(const World& world, bool save_is_due) {
  using Pair = Tensor<Cpu, std::int32_t, Contiguous<1>, Local>;
  const auto mine = from_values<Pair>({2}, {caught_signal.load(), save_is_due ? 1 : 0});
  const auto largest = to_vector(comm::all_reduce(mine, world.placement(), ReduceOp::max));
  return {largest[0], largest[1] != 0};
}
// [signal]

template <DevicePolicy Device>
using AnyOptimizer = std::variant<optim::Sgd<Device>, optim::AdamW<Device>>;

/// SGD for a ResNet. A transformer gets AdamW, which as in timm decays only the weights of its layers.
template <DevicePolicy Device>
AnyOptimizer<Device> optimizer_for(const Parameters<Device>& parameters, const Settings& settings) {
  if (std::holds_alternative<ResNetSize>(settings.architecture))
    return optim::Sgd(parameters, {.lr = settings.lr, .momentum = 0.9, .weight_decay = 1e-4});
  const auto decays = [](const auto& each) { return each.name().ends_with(".weight") && each.shape().size() > 1; };
  optim::AdamW optimizer(parameters.filter(decays), {.lr = settings.lr, .weight_decay = 0.05});
  optimizer.add_group(parameters.filter(std::not_fn(decays)), {.lr = settings.lr, .weight_decay = 0});
  return optimizer;
}

template <DevicePolicy Device>
class Job {
 public:
  Job(const World& world, const Settings& settings, const Subset& training, const Subset& validation)
      : world_(world),
        settings_(settings),
        validation_(validation),
        model_(world.placement(), settings.architecture, std::ssize(training.classes()), settings.size,
               settings.drop_path),
        loader_(data::loader<Photos>(training, world.placement(),
                                     {.batch = settings.batch, .shuffle = true, .skip_bad = settings.skip_bad})),
        optimizer_(optimizer_for(model_.parameters(), settings)) {
    const std::int64_t steps = settings.epochs * loader_.size();
    const auto schedule = optim::warmup({.steps = steps / 10}, optim::cosine({.steps = steps - steps / 10}));
    std::visit([&](auto& optimizer) { optimizer.set_schedule(schedule); }, optimizer_);
    std::visit([&](auto& optimizer) { checkpoint_.add({"optimizer", optimizer}); }, optimizer_);
    const bool lacks_recipe = world.rank() == 0 && !check_folder(training);
    // [resume]
    if (!settings.weights.empty()) model_.load(io::Reader(settings.weights), {.skip = {"fc.*", "head.*"}});
    if (settings.ema > 0) checkpoint_.add({"average", average_.emplace(model_, optim::EmaOptions{settings.ema, true})});
    const bool resumed = checkpoint_.resume(checkpoint_path_, {.skip = {"optimizer.groups.*"}});  // --lr wins.
    // [resume]
    saved_step_ = step();
    if (world.rank() != 0) return;
    if (lacks_recipe) check_without_recipe();
    require(step() <= steps, settings.out.string(), " has trained for ", step(), " steps, and --epochs ",
            settings.epochs, " makes ", steps, ". Give more --epochs, or another --out");
    if (resumed) std::printf("resuming after step %d of %d\n", step(), static_cast<int>(steps));
    std::printf("training on %lld photos of %zu classes in %s, and validating on %lld %s\n",
                static_cast<long long>(training.size()), training.classes().size(), settings.photos.training.c_str(),
                static_cast<long long>(validation.size()),
                settings.photos.validation ? ("in " + settings.photos.validation->string()).c_str() : "held out");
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
    saving_.wait();
    if (progress_) progress_->finish();
    if (signal_ == 0) {
      result().save(settings_.out / "model.safetensors");
      if (world_.rank() == 0) write_labels();
    } else if (world_.rank() == 0) {
      std::printf("stopped after step %d and saved. Run the same command to go on\n", step());
    }
    return signal_;
  }

 private:
  using Photos = PhotoBatch<Device, Real>;
  using Labels = Tensor<Device, std::int64_t, Contiguous<1>, Split<0>>;

  [[nodiscard]] int step() const {
    return static_cast<int>(std::visit([](const auto& optimizer) { return optimizer.steps(); }, optimizer_));
  }

  /// What is validated and saved.
  [[nodiscard]] const Classifier<Device, Real>& result() const { return average_ ? average_->module() : model_; }

  /// Fails if --out has the work of another run. False if its checkpoint does not say what it was trained on.
  bool check_folder(const Subset& training) {
    recipe_ = recipe_of(settings_, training);
    const bool has_checkpoint = exists(checkpoint_path_);
    require(has_checkpoint || !exists(settings_.out / "model.safetensors"), settings_.out.string(),
            " has a model.safetensors and no checkpoint, so this run would replace it. Move it, or give another --out");
    if (!has_checkpoint) return true;
    const io::Reader saved(checkpoint_path_);
    const bool known = check_recipe(saved, recipe_);
    const auto number = [&](const std::string& name) {
      const auto found = saved.metadata().find("tessera.value." + name);
      return found == saved.metadata().end() ? 0 : std::stod(found->second);
    };
    require(number("epochs_done") < settings_.epochs || number("optimizer.groups.0.lr") == settings_.lr,
            settings_.out.string(), " has finished ", number("epochs_done"), " epochs with --lr ",
            number("optimizer.groups.0.lr"), ", so no step is left for another. Give more --epochs, or another --out");
    return known;
  }

  /// A checkpoint without a recipe has its labels beside it once it has finished, and its steps tell its batch.
  void check_without_recipe() const {
    std::ifstream file(settings_.out / "labels.txt");
    require(!file || std::string(std::istreambuf_iterator<char>(file), {}) == labels(), settings_.out.string(),
            " was trained on the classes in its labels.txt, and these are others. Give another --out");
    const std::int64_t in_epoch = (loader_.state_dict().at("position") + settings_.batch - 1) / settings_.batch;
    require(settings_.skip_bad || step() == loader_.epoch() * loader_.size() + in_epoch, settings_.out.string(),
            " was trained with another --batch. Give that one, or another --out");
    std::printf("this checkpoint does not record its photos, --weights or --size. Taking them to be these\n");
  }

  /// Call it after each batch. It saves if that is due, unless the job must stop, which saves anyway.
  bool save_or_stop() {
    const std::chrono::duration<double> unsaved = std::chrono::steady_clock::now() - saved_at_;
    const auto [signal, due] = agree(world_, unsaved.count() >= settings_.save_seconds);
    signal_ = signal;
    if (signal_ == 0 && step() != saved_step_ && (due || step() % settings_.save_every == 0)) save();
    return signal_ != 0;
  }

  [[nodiscard]] auto loss_of(const Photos& images, const Labels& labels) const {
    MixupOptions mixing = settings_.mixing;
    if (mixing.mixup_alpha == 0 && mixing.cutmix_alpha == 0)
      return cross_entropy(model_(images), labels, {.label_smoothing = mixing.label_smoothing});
    mixing.classes = std::ssize(validation_.classes());
    const auto mixed = mixup(images, labels, mixing);
    return cross_entropy(model_(mixed.images), mixed.targets);
  }

  void train() {
    model_.train();
    const std::string label = "epoch " + std::to_string(epochs_done_ + 1) + "/" + std::to_string(settings_.epochs);
    const auto learn = capture([&](const Photos& images, const Labels& labels) {
      const auto loss = loss_of(images, labels);
      std::visit([&](auto& optimizer) { optimizer.minimize(loss); }, optimizer_);
      if (average_) average_->update();
      return to_global<Broadcast>(loss);
    });
    for (const auto& [images, labels] : loader_) {
      const double lr = std::visit([](const auto& optimizer) { return optimizer.lr(); }, optimizer_);
      const float value = item(learn(images, labels));
      require(std::isfinite(value), "the loss is ", value, " at step ", step(), ". Run again with a lower --lr");
      if (log_) log_->row("%d,%d,%.6g,%.9g,,\n", epochs_done_ + 1, step(), lr, value);
      if (progress_) progress_->update(step(), label, value, labels.shape()[0]);
      if (save_or_stop()) return;
    }
  }

  void validate() {
    model_.eval();
    const NoGrad no_grad;
    double loss = 0;
    double right = 0;
    double seen = 0;
    const data::LoaderOptions options{.batch = settings_.batch, .skip_bad = settings_.skip_bad};
    for (const auto& [images, labels] : data::loader<Photos>(validation_, world_.placement(), options)) {
      const auto logits = result()(images);
      const auto count = static_cast<double>(labels.shape()[0]);
      loss += count * item(to_global<Broadcast>(cross_entropy(cast<float>(logits), labels)));
      right += static_cast<double>(item(to_global<Broadcast>(sum(eq(argmax<1>(logits), labels)))));
      seen += count;
      if (save_or_stop()) return;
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
    saving_ = checkpoint_.save_async(checkpoint_path_, {.metadata = recipe_});
    saved_step_ = step();
    saved_at_ = std::chrono::steady_clock::now();
  }

  [[nodiscard]] std::string labels() const {
    std::string lines;
    for (const std::string& name : validation_.classes()) lines += name + '\n';
    return lines;
  }

  void write_labels() const {
    std::ofstream file(settings_.out / "labels.txt");
    file << labels();
    require(file.flush().good(), "cannot write labels.txt in ", settings_.out.string());
    std::printf("saved the model. Try: classify %s --size %d PHOTO\n", settings_.out.c_str(), settings_.size);
  }

  const World& world_;
  const Settings& settings_;
  const Subset& validation_;
  const std::filesystem::path checkpoint_path_ = settings_.out / "checkpoint.safetensors";
  // [parts]
  Classifier<Device, Real> model_;
  data::Loader<data::Batch<Photos, Labels>> loader_;
  int epochs_done_ = 0;
  std::int64_t log_bytes_ = 0;
  io::Checkpoint checkpoint_{
      {"model", model_}, {"loader", loader_}, {"epochs_done", epochs_done_}, {"log_bytes", log_bytes_}};
  // [parts]
  AnyOptimizer<Device> optimizer_;
  std::optional<optim::Ema<Classifier<Device, Real>>> average_;
  int signal_ = 0;
  io::PendingSave saving_;
  int saved_step_ = 0;
  std::chrono::steady_clock::time_point saved_at_ = std::chrono::steady_clock::now();
  io::Metadata recipe_;  // These three are rank 0's.
  std::optional<CsvLog> log_;
  std::optional<Progress> progress_;
};

int main(int argc, char** argv) try {
  const std::map<std::string, Architecture> architectures{
      {"resnet10", ResNetSize{{1, 1, 1, 1}}},
      {"resnet18", ResNetSize{{2, 2, 2, 2}}},
      {"resnet34", ResNetSize{{3, 4, 6, 3}}},
      {"resnet50", ResNetSize{{3, 4, 6, 3}, true}},
      {"swin_t", SwinShape{}},
      {"swin_s", SwinShape{{.depths = {2, 2, 18, 2}}, {}}},
      {"swin_b", SwinShape{{128, {2, 2, 18, 2}, {4, 8, 16, 32}}, {}}},
      {"vit_t", models::VitOptions{.width = 192, .heads = 3}},
      {"vit_s", models::VitOptions{.width = 384, .heads = 6}},
      {"vit_b", models::VitOptions{}}};
  Settings settings;
  std::filesystem::path photos;
  std::optional<int> ranks;
  CLI::App flags("Fine-tunes a network on photos. Run again with the same --out, it goes on from its last checkpoint.");
  flags.footer(
      "On SIGTERM, SIGUSR1 or Ctrl-C it ends its step, saves and stops. Under mpirun, send SIGUSR1: on the other two,\n"
      "mpirun kills the ranks a second after it tells them. A killed job loses the steps since its last checkpoint.");
  flags.option_defaults()->always_capture_default();
  flags.add_option("photos", photos, "A folder of class folders, or with two such: train/ and val/, or the like")
      ->required()
      ->check(CLI::ExistingDirectory);
  auto* weights =
      flags.add_option("--weights", settings.weights, "A ResNet's, Swin's or ViT's safetensors file, to start from");
  flags.add_option("--model", settings.model, "Which to train from scratch")
      ->check(CLI::IsMember(architectures))
      ->excludes(weights);
  flags.add_option("--out", settings.out, "Folder for the checkpoint, log.csv, the model and its labels");
  flags.add_option("--epochs", settings.epochs, "Passes over the photos")->check(CLI::Range(1, 100000));
  flags.add_option("--batch", settings.batch, "Photos a step, over all ranks")->check(CLI::Range(1, 100000));
  auto* lr = flags.add_option("--lr", settings.lr, "Peak learning rate; if left out for a Swin or ViT, 0.0001")
                 ->check(CLI::PositiveNumber);
  flags.add_option("--mixup", settings.mixing.mixup_alpha, "Alpha of mixup; timm's is 0.8")
      ->check(CLI::Range(0.0, 100.0));
  flags.add_option("--cutmix", settings.mixing.cutmix_alpha, "Alpha of CutMix; timm's is 1")
      ->check(CLI::Range(0.0, 100.0));
  flags.add_option("--smoothing", settings.mixing.label_smoothing, "Of the labels; timm's is 0.1")
      ->check(CLI::Range(0.0, 1.0));
  flags.add_option("--drop-path", settings.drop_path, "Of a Swin's or ViT's last block")->check(CLI::Range(0.0, 1.0));
  flags.add_option("--ema", settings.ema, "Validate and save an average of the weights with this decay")
      ->check(CLI::Range(0.0, 1.0));
  flags.add_flag("--rand-augment", settings.rand_augment, "Add timm's RandAugment and random erasing");
  flags.add_option("--size", settings.size, "Side of the crops")->check(CLI::Range(1, 4096));
  flags.add_option("--save-every", settings.save_every, "Steps between checkpoints, at most")
      ->check(CLI::Range(1, 1000000000));
  flags
      .add_option("--save-seconds", settings.save_seconds, "Also save after the step that ends this long after a save")
      ->check(CLI::PositiveNumber);
  flags.add_flag("--skip-bad", settings.skip_bad, "Report and skip photos that cannot be read");
  flags.add_option("--seed", settings.seed, "Decides the new weights, the order and the augmentation");
  flags.add_option("--ranks", ranks, "Ranks as threads; if left out, 1, or those of mpirun")
      ->check(CLI::Range(1, 4096));
  add_device_flag(flags, argv, true);
  CLI11_PARSE(flags, argc, argv);

  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  for (const int signal : {SIGTERM, SIGINT, SIGUSR1}) std::signal(signal, [](int caught) { caught_signal = caught; });
  settings.photos = photo_folders(photos);
  const std::filesystem::path out = weakly_canonical(absolute(settings.out) / ".");
  const std::filesystem::path way = out.lexically_relative(canonical(settings.photos.training));
  require(way.string().starts_with('.'), settings.out.string(), " is inside ", settings.photos.training.string(),
          ", where it would count as a class. Give another --out");
  std::optional<FolderLock> lock;
  launch({.ranks = ranks}, [&](World& world) {  // Before the photos are listed, which can take minutes.
    if (world.rank() == 0) lock.emplace(settings.out);
  });

  settings.architecture =
      settings.weights.empty() ? architectures.at(settings.model) : architecture_of(io::Reader(settings.weights));
  const bool is_resnet = std::holds_alternative<ResNetSize>(settings.architecture);
  require(!is_resnet || settings.size >= 33, "--size is ", settings.size, ". Give a ResNet 33 or more");
  if (lr->empty() && !is_resnet) settings.lr = 1e-4;
  if (auto* vit = std::get_if<models::VitOptions>(&settings.architecture); vit && settings.weights.empty())
    vit->image_size = settings.size;
  const std::pair<Subset, Subset> sets = training_and_validation(
      settings.photos, settings.size, normalization_of(settings.architecture), settings.rand_augment);
  std::atomic<int> stopped_by = 0;
  launch({.ranks = ranks, .seed = settings.seed}, [&](World& world) {
    use_tensor_cores();
    stopped_by = Job<Device>(world, settings, sets.first, sets.second).run();
  });
  return stopped_by == 0 ? 0 : 128 + stopped_by;
} catch (const std::exception& error) {
  std::fprintf(stderr, "finetune: %s\n", error.what());
  return 1;
}
