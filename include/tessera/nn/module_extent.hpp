#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <string_view>

#include <tessera/autograd/node.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/core/shared.hpp>

// C++ cannot list a class's members, so `describe` does. To notice one that it forgets, each module records the bytes
// that it occupies: another module that lies within them, or that they point to, is a member.

/// A namespace of its own keeps argument-dependent lookup on modules out of `detail`.
namespace tessera::detail::extent {

/// Compilers lay out a virtual base after all the members of the most derived class.
struct EndOfMembers {
  char unused = 0;
};

/// A member that `nn::parameter` has made.
struct MemberLeaf {
  std::uintptr_t offset;  ///< Of the tensor, within the module.
  NodePtr node;
};

class ModuleExtent : public virtual EndOfMembers {
 public:
  ModuleExtent(const ModuleExtent& other) : ModuleExtent(other.device_, other.sequence_) { leaves_ = other.leaves_; }
  // NOLINTNEXTLINE(bugprone-unhandled-self-assignment): a list may be assigned to itself.
  ModuleExtent& operator=(const ModuleExtent& other) {
    leaves_ = other.leaves_;
    return *this;
  }

 protected:
  explicit ModuleExtent(std::string_view device) : ModuleExtent(device, next_sequence()) {}

  [[gnu::noinline]] ~ModuleExtent() {
    const std::lock_guard lock(registry_->mutex);
    registry_->modules.erase(registry_->place_of(begin()));
  }

 private:
  friend struct Access;

  /// The living modules that one thread has made, by address.
  struct Registry {
    std::mutex mutex;
    List<ModuleExtent*> modules;

    [[nodiscard]] std::size_t place_of(std::uintptr_t address) const {
      return modules.partition_point([&](const ModuleExtent* each) { return each->begin() < address; });
    }

    /// The innermost module with `address` among its members, or null.
    [[nodiscard]] ModuleExtent* holder_of(std::uintptr_t address) const {
      for (std::size_t i = place_of(address); i-- > 0;)
        if (address < modules[i]->end_) return modules[i];
      return nullptr;
    }
  };

  TESSERA_PROCESS_WIDE static const Shared<Registry>& thread_registry() {
    static thread_local const auto registry = Shared<Registry>::make();
    return registry;
  }

  [[gnu::noinline]] ModuleExtent(std::string_view device, std::uint64_t sequence)
      : device_(device), sequence_(sequence), end_(reinterpret_cast<std::uintptr_t>(static_cast<EndOfMembers*>(this))) {
    const std::lock_guard lock(registry_->mutex);
    registry_->modules.insert(registry_->place_of(begin()), this);
  }

  [[nodiscard]] std::uintptr_t begin() const { return reinterpret_cast<std::uintptr_t>(this); }

  Shared<Registry> registry_ = thread_registry();
  std::string_view device_;
  std::uint64_t sequence_;  // A copy has that of the original.
  std::uintptr_t end_;
  List<MemberLeaf> leaves_;
};

/// Not members, since every name in a base class is taken from the modules that users write.
struct Access {
  /// Notes `leaf` if `handle`, the tensor, is a member of a module.
  [[gnu::noinline]] static void note_leaf(const void* handle, const NodePtr& leaf) {
    ModuleExtent::Registry& registry = *ModuleExtent::thread_registry();
    const std::lock_guard lock(registry.mutex);
    const auto address = reinterpret_cast<std::uintptr_t>(handle);
    if (ModuleExtent* holder = registry.holder_of(address))
      holder->leaves_.push_back({address - holder->begin(), leaf});
  }

  static const List<MemberLeaf>& leaves_of(const ModuleExtent& module) { return module.leaves_; }

  /// The modules of `holder`'s device that lie within it. With `follow_pointers`, also those that were made after it
  /// and that it points to, as it does to the first in a vector.
  [[gnu::noinline]] static List<const ModuleExtent*> held_by(const ModuleExtent& holder, bool follow_pointers) {
    ModuleExtent::Registry& registry = *holder.registry_;
    const List<ModuleExtent*>& all = registry.modules;
    const std::lock_guard lock(registry.mutex);
    List<const ModuleExtent*> held;
    for (std::size_t i = registry.place_of(holder.begin()) + 1; i < all.size() && all[i]->begin() < holder.end_; ++i)
      if (all[i]->device_ == holder.device_) held.push_back(all[i]);
    const char* bytes = reinterpret_cast<const char*>(&holder);
    for (std::size_t at = sizeof(holder); follow_pointers && holder.begin() + at + sizeof(void*) <= holder.end_;
         at += sizeof(void*)) {
      std::uintptr_t address = 0;
      std::memcpy(&address, bytes + at, sizeof(address));
      const std::size_t i = registry.place_of(address);
      if (i < all.size() && all[i]->begin() == address && all[i]->sequence_ > holder.sequence_ &&
          all[i]->device_ == holder.device_ && registry.holder_of(address) == nullptr)
        held.push_back(all[i]);
    }
    return held;
  }

  /// How many modules are alive of those made on `module`'s thread.
  static std::size_t living_beside(const ModuleExtent& module) {
    const std::lock_guard lock(module.registry_->mutex);
    return module.registry_->modules.size();
  }
};

}  // namespace tessera::detail::extent
