// Devices, streams, events and generators. Work is done when its call returns, so nothing waits.
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/XPUHooksInterface.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <deque>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "bridge.h"

namespace torchkeel {
namespace {

constexpr int kMaxDevices = 64;
constexpr int kStreamsPerPool =
    32;  // as in c10/cuda/CUDAStream.cpp, which also reuses them in turn

c10::DeviceIndex device_count = 1;
struct {
  long cuda, cudnn, miopen;  // 0 for a library that the platform lacks
} versions;

thread_local c10::DeviceIndex active_device = 0;
thread_local std::array<c10::StreamId, kMaxDevices> active_streams{};

c10::DeviceIndex checked(c10::DeviceIndex index) {
  TORCH_CHECK(index < device_count, c10::DeviceTypeName(card_type),
              " error: invalid device ordinal");
  return index < 0 ? active_device : index;
}

c10::Stream stream_on(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(card_type, checked(device.index())), id);
}

// A record or a wait, for events.py. They are queued because autograd and DDP make them under their
// own locks, where calling Python could deadlock.
struct Ordering {
  enum Kind { kRecord = 1, kStreamWait, kWaitForDevice, kWaitForStream, kWaitForEvent } kind;
  c10::DeviceIndex device;
  c10::StreamId stream;
  void* event;
};
auto& orderings = *new std::deque<Ordering>;

void queue_ordering(Ordering::Kind kind, const c10::Stream& stream, void* event = nullptr) {
  std::lock_guard lock(table_mutex());
  orderings.push_back({kind, stream.device_index(), stream.id(), event});
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Clock = std::chrono::steady_clock;

  c10::DeviceType type() const override { return card_type; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return {card_type, active_device}; }
  void setDevice(c10::Device device) const override { active_device = checked(device.index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index() && device.index() < device_count) active_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {card_type, std::exchange(active_device, checked(device.index()))};
  }

  c10::Stream getDefaultStream(c10::Device device) const override { return stream_on(device, 0); }
  c10::Stream getStream(c10::Device device) const override {
    return stream_on(device, active_streams[checked(device.index())]);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    auto& active = active_streams[checked(stream.device_index())];
    return stream_on(stream.device(), std::exchange(active, stream.id()));
  }
  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return getStreamFromGlobalPool(device, priority < 0);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool high_priority) const override {
    static std::atomic<unsigned> taken[kMaxDevices][2];
    unsigned turn = taken[checked(device.index())][high_priority]++ % kStreamsPerPool;
    return stream_on(device, 1 + turn + high_priority * kStreamsPerPool);
  }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeStream(const c10::Stream& stream) const override {
    queue_ordering(Ordering::kWaitForStream, stream);
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    queue_ordering(Ordering::kWaitForDevice, getStream({card_type, index}));
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    if (data) core->queue_stream_use(data.get(), stream.id());
  }

  // An event is the time at which it was recorded.
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    if (*event == nullptr) *event = new Clock::time_point;
    time_of(*event) = Clock::now();
    queue_ordering(Ordering::kRecord, stream, *event);
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Clock::time_point*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr) queue_ordering(Ordering::kStreamWait, stream, event);
  }
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) queue_ordering(Ordering::kWaitForEvent, getStream(getDevice()), event);
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    static const auto op = find_operator("torchkeel_virtual::elapsed_time");
    std::chrono::duration<double, std::milli> wall = time_of(end) - time_of(start);
    auto marker = [](void* event) { return reinterpret_cast<int64_t>(event); };
    return ask_python(op, {marker(start), marker(end), wall.count()}).toDouble();
  }
  static Clock::time_point& time_of(void* event) { return *static_cast<Clock::time_point*>(event); }
};

// A seed and an offset, saved in the same sixteen bytes as the state of CUDA's Philox generator.
struct Generator final : c10::GeneratorImpl {
  explicit Generator(c10::Device device)
      : c10::GeneratorImpl(device, c10::DispatchKeySet(card_key)) {}

  void set_current_seed(uint64_t seed) override { *state = {seed, 0}; }
  uint64_t current_seed() const override { return (*state)[0]; }
  void set_offset(uint64_t offset) override { (*state)[1] = offset; }
  uint64_t get_offset() const override { return (*state)[1]; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return current_seed();
  }
  void set_state(const c10::TensorImpl& saved) override {
    at::detail::check_rng_state(saved);
    TORCH_CHECK(saved.numel() == sizeof(State), "RNG state is wrong size");
    std::memcpy(state->data(), saved.data(), sizeof(State));
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::Tensor saved = at::empty({sizeof(State)}, at::kByte);
    std::memcpy(saved.mutable_data_ptr(), state->data(), sizeof(State));
    return saved.getIntrusivePtr();
  }
  Generator* clone_impl() const override {
    auto* copy = new Generator(device());
    *copy->state = *state;
    return copy;
  }

  // Code that is captured into a CUDA graph switches between states by sharing them.
  void graphsafe_set_state(const c10::intrusive_ptr<c10::GeneratorImpl>& other) override {
    TORCH_CHECK(other->device().type() == card_type, "Expected a ", c10::DeviceTypeName(card_type),
                " Generator");
    state = static_cast<const Generator&>(*other).state;
  }
  c10::intrusive_ptr<c10::GeneratorImpl> graphsafe_get_state() const override {
    auto sharer = c10::make_intrusive<Generator>(device());
    sharer->state = state;
    return sharer;
  }

  using State = std::array<uint64_t, 2>;
  std::shared_ptr<State> state = std::make_shared<State>(State{c10::default_rng_seed_val, 0});
};

const at::Generator& generator_of(c10::DeviceIndex index) {
  static const auto* generators = [] {
    auto* all = new std::vector<at::Generator>;
    for (c10::DeviceIndex i = 0; i < device_count; ++i) {
      all->push_back(at::make_generator<Generator>(c10::Device(card_type, i)));
      all->back().seed();
    }
    return all;
  }();
  return (*generators)[checked(index)];
}

// What libtorch asks of every kind of card.
template <class Interface>
struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  std::string showConfig() const override { return "  - A virtual GPU, from torchkeel\n"; }

  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return device_count; }
  c10::DeviceIndex current_device() const override { return active_device; }
  c10::DeviceIndex getCurrentDevice() const override { return active_device; }
  void deviceSynchronize(c10::DeviceIndex index) const override {
    Guard().synchronizeDevice(index);
  }

  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }

  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<Generator>(c10::Device(card_type, index));
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return generator_of(index);
  }
};

struct XpuHooks final : Hooks<at::XPUHooksInterface> {
  bool hasXPU() const override { return true; }
  c10::DeviceIndex getNumGPUs() const override { return device_count; }
};

struct CudaHooks final : Hooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override { return true; }
  bool hasCUDART() const override { return true; }
  bool hasCuSOLVER() const override { return true; }
  bool hasCuBLASLt() const override { return true; }
  long versionCUDART() const override { return versions.cuda; }
  int getNumGPUs() const override { return device_count; }
  c10::Allocator* getCUDADeviceAllocator() const override { return device_allocator(); }

  bool hasROCM() const override { return versions.miopen; }
  bool compiledWithMIOpen() const override { return versions.miopen; }
  long versionMIOpen() const override { return versions.miopen; }

  bool hasCuDNN() const override { return versions.cudnn; }
  bool compiledWithCuDNN() const override { return versions.cudnn; }
  long versionCuDNN() const override { return versions.cudnn; }
  long versionRuntimeCuDNN() const { return versions.cudnn; }  // virtual only in newer releases
  bool supportsDilatedConvolutionWithCuDNN() const override { return versions.cudnn; }
  bool supportsDepthwiseConvolutionWithCuDNN() const override { return versions.cudnn; }
  bool supportsBFloat16ConvolutionWithCuDNNv8() const override { return versions.cudnn; }
  double batchnormMinEpsilonCuDNN() const override { return 0; }
};

template <class Made, class Registry, class Key>
void prefer(Registry* registry, Key key) {
  registry->Register(
      key, [](auto...) { return std::make_unique<Made>(); }, c10::REGISTRY_PREFERRED);
}

// DistributedDataParallel refuses a device for which it has no timer.
struct DdpTimer final : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

std::optional<at::Generator> default_generator(int64_t index) {
  return generator_of(static_cast<c10::DeviceIndex>(index));
}

}  // namespace

c10::DeviceIndex current_device() { return active_device; }
c10::StreamId current_stream(c10::DeviceIndex device) { return active_streams[device]; }

TORCH_LIBRARY_FRAGMENT(torchkeel_virtual, library) {
  library.def("deliver_orderings() -> ()");
  library.def("default_generator(int index) -> Generator?", default_generator);
}

// Must come before `torch._C` is loaded, which asks for the hooks once and keeps them.
TORCHKEEL_EXPORT void torchkeel_plug_in(Core* compiled_core, int type, int devices, long cuda,
                                        long cudnn, long miopen) {
  core = compiled_core;
  card_type = static_cast<c10::DeviceType>(type);
  card_key = c10::computeDispatchKey({}, {}, card_type);
  device_count = static_cast<c10::DeviceIndex>(std::min(devices, kMaxDevices));
  versions = {cuda, cudnn, miopen};
  c10::impl::DeviceGuardImplRegistrar(card_type, new Guard);
  // PyTorch takes one kind of accelerator, so the wheel's own must go if it is the other.
  if (card_type == c10::kXPU) {
    prefer<XpuHooks>(at::XPUHooksRegistry(), "XPUHooks");
    prefer<at::CUDAHooksInterface>(at::CUDAHooksRegistry(), "CUDAHooks");
  } else {
    prefer<CudaHooks>(at::CUDAHooksRegistry(), "CUDAHooks");
    prefer<at::XPUHooksInterface>(at::XPUHooksRegistry(), "XPUHooks");
  }
  prefer<DdpTimer>(c10d::TimerRegistry(), card_type);
  c10::SetAllocator(card_type, device_allocator(), /*priority=*/255);
}

TORCHKEEL_EXPORT int torchkeel_current_device() { return active_device; }
TORCHKEEL_EXPORT int64_t torchkeel_current_stream(int device) { return active_streams[device]; }
TORCHKEEL_EXPORT void torchkeel_set_device(int device) { active_device = device; }
TORCHKEEL_EXPORT void torchkeel_set_stream(int device, int64_t id) { active_streams[device] = id; }

TORCHKEEL_EXPORT int torchkeel_has_orderings() {
  std::lock_guard lock(table_mutex());
  return !orderings.empty();
}

void deliver_orderings() {
  static const auto op = find_operator("torchkeel_virtual::deliver_orderings");
  if (torchkeel_has_orderings()) ask_python(op, {});
}

// Returns the kind of the oldest record or wait, or 0, and stores its device, stream and event.
TORCHKEEL_EXPORT int torchkeel_take_ordering(int64_t* fields) {
  std::lock_guard lock(table_mutex());
  if (orderings.empty()) return 0;
  Ordering oldest = orderings.front();
  orderings.pop_front();
  fields[0] = oldest.device;
  fields[1] = oldest.stream;
  fields[2] = reinterpret_cast<int64_t>(oldest.event);
  return oldest.kind;
}

}  // namespace torchkeel
