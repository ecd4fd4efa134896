// Stands in for the CUDA runtime and driver. "Device" memory is host memory, and no kernel runs.
// build.py makes every function that is left out here return success.
//
// MOCK_SM (80 or 90), MOCK_GPUS and MOCK_MIB give the architecture, the number of devices and the
// memory of each.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

extern "C" {
long mock_launches = 0;
long mock_syncs = 0;
long mock_largest_copy = LONG_MAX;  // bytes. Pages that nothing writes to cost no memory.
}

namespace {

constexpr int kPinned = -1;
constexpr int kVersion = 13000;
constexpr size_t kPadding = 4096;

struct Block {
  size_t bytes;
  int device;
};

std::mutex lock;
auto& blocks = *new std::map<char*, Block>;  // never destroyed, as tensors outlive static objects
size_t used_bytes[8];
thread_local int current_device;
thread_local cudaError_t last_error;

long setting(const char* name, long otherwise) {
  const char* value = getenv(name);
  return value ? atol(value) : otherwise;
}

int architecture() { return setting("MOCK_SM", 80); }
size_t total_bytes() { return setting("MOCK_MIB", 80 << 10) << 20; }
int succeed() { return 0; }

template <typename Handle>
cudaError_t create(Handle* handle) {
  *handle = static_cast<Handle>(calloc(1, 512));
  return cudaSuccess;
}

template <typename T, typename Value>
cudaError_t answer(T* result, Value value) {
  *result = value;
  return cudaSuccess;
}

cudaError_t allocate(void** pointer, size_t bytes, int device) {
  std::lock_guard guard(lock);
  if (device != kPinned && used_bytes[device] + bytes > total_bytes())
    return last_error = cudaErrorMemoryAllocation;
  *pointer = mmap(nullptr, bytes + kPadding, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED) return last_error = cudaErrorMemoryAllocation;
  blocks[static_cast<char*>(*pointer)] = {bytes, device};
  if (device != kPinned) used_bytes[device] += bytes;
  return cudaSuccess;
}

cudaError_t release(void* pointer) {
  std::lock_guard guard(lock);
  if (auto entry = blocks.extract(static_cast<char*>(pointer))) {
    auto [bytes, device] = entry.mapped();
    munmap(pointer, bytes + kPadding);
    if (device != kPinned) used_bytes[device] -= bytes;
  }
  return cudaSuccess;
}

cudaError_t copy(void* to, const void* from, size_t bytes) {
  if (bytes <= size_t(mock_largest_copy)) memmove(to, from, bytes);
  return cudaSuccess;
}

cudaError_t synchronize() {
  mock_syncs++;
  return cudaSuccess;
}

}  // namespace

extern "C" {

// Devices

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, setting("MOCK_GPUS", 2)); }
cudaError_t cudaGetDevice(int* device) { return answer(device, current_device); }
cudaError_t cudaSetDevice(int device) { return answer(&current_device, device); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 0); }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, kVersion); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, kVersion); }
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

// Those of an A100 or an H100.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int) {
  const int sm = architecture();
  *device = {};
  snprintf(device->name, sizeof device->name, "Mock sm%d", sm);
  device->major = sm / 10;
  device->minor = sm % 10;
  device->totalGlobalMem = total_bytes();
  device->multiProcessorCount = sm == 90 ? 132 : 108;
  device->warpSize = 32;
  device->maxThreadsPerBlock = 1024;
  device->maxThreadsPerMultiProcessor = 2048;
  device->maxBlocksPerMultiProcessor = 32;
  device->maxThreadsDim[0] = device->maxThreadsDim[1] = 1024;
  device->maxThreadsDim[2] = 64;
  device->maxGridSize[0] = INT_MAX;
  device->maxGridSize[1] = device->maxGridSize[2] = 65535;
  device->sharedMemPerBlock = 49152;
  device->sharedMemPerBlockOptin = sm == 90 ? 232448 : 166912;
  device->sharedMemPerMultiprocessor = device->sharedMemPerBlockOptin + 1024;
  device->regsPerBlock = device->regsPerMultiprocessor = 65536;
  device->l2CacheSize = 40 << 20;
  device->memoryBusWidth = 5120;
  device->unifiedAddressing = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int index) {
  cudaDeviceProp device;
  cudaGetDeviceProperties(&device, index);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return answer(value, device.major);
    case cudaDevAttrComputeCapabilityMinor: return answer(value, device.minor);
    case cudaDevAttrMultiProcessorCount: return answer(value, device.multiProcessorCount);
    case cudaDevAttrMaxGridDimX: return answer(value, device.maxGridSize[0]);
    case cudaDevAttrMaxSharedMemoryPerBlock: return answer(value, device.sharedMemPerBlock);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return answer(value, device.sharedMemPerBlockOptin);
    case cudaDevAttrWarpSize: return answer(value, device.warpSize);
    default: return answer(value, 1024);
  }
}

// Memory

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return allocate(pointer, bytes, current_device);
}
cudaError_t cudaMallocAsync(void** pointer, size_t bytes, cudaStream_t) {
  return cudaMalloc(pointer, bytes);
}
cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  return allocate(pointer, bytes, kPinned);
}
cudaError_t cudaFree(void* pointer) { return release(pointer); }
cudaError_t cudaFreeAsync(void* pointer, cudaStream_t) { return release(pointer); }
cudaError_t cudaFreeHost(void* pointer) { return release(pointer); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = total_bytes();
  return answer(free, *total - used_bytes[current_device]);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  return copy(to, from, bytes);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t) {
  mock_launches++;
  return copy(to, from, bytes);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t) {
  return copy(to, from, bytes);
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  if (bytes <= size_t(mock_largest_copy)) memset(to, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  mock_launches++;
  return cudaMemset(to, value, bytes);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  std::lock_guard guard(lock);
  *attributes = {};
  char* address = static_cast<char*>(const_cast<void*>(pointer));
  auto next = blocks.upper_bound(address);
  if (next == blocks.begin()) return cudaSuccess;
  auto [start, block] = *std::prev(next);
  if (address < start + block.bytes) {
    attributes->type = block.device == kPinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = std::max(0, block.device);
    attributes->devicePointer = attributes->hostPointer = address;
  }
  return cudaSuccess;
}

// Streams and events. All work is over as soon as it is launched.

cudaError_t cudaDeviceSynchronize() { return synchronize(); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return synchronize(); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return synchronize(); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return create(stream);
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return create(stream); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return create(event); }
cudaError_t cudaEventCreate(cudaEvent_t* event) { return create(event); }
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  return answer(milliseconds, 0.01f);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -5);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return answer(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

// Kernels

void** __cudaRegisterFatBinary(void*) { return reinterpret_cast<void**>(&lock); }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* kernel, const void*) {
  *kernel = {};
  kernel->maxThreadsPerBlock = 1024;
  kernel->numRegs = 32;
  kernel->ptxVersion = kernel->binaryVersion = architecture();
  kernel->maxDynamicSharedSizeBytes = 49152;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* count, const void*, int,
                                                                   size_t, unsigned) {
  return answer(count, 2);
}

// The driver's own interface, which Triton and PyTorch's run-time compiler use

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  if (status) *status = cudaDriverEntryPointSuccess;
  void* found = dlsym(RTLD_DEFAULT, name);
  return answer(function, found ? found : reinterpret_cast<void*>(succeed));
}

int cuDriverGetVersion(int* version) { return answer(version, kVersion); }
int cuGetErrorString(int, const char** text) { return answer(text, "an error of the mock GPU"); }
int cuCtxGetCurrent(void** context) { return answer(context, &lock); }
int cuModuleGetFunction(void** function, void*, const char*) { return create(function); }
int cuPointerGetAttribute(void** value, int, void* pointer) { return answer(value, pointer); }

int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) {
  *flags = 0;
  return answer(active, 1);
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  return cudaDeviceGetAttribute(value, cudaDeviceAttr(attribute), device);
}

int cuFuncGetAttribute(int* value, int attribute, void*) {
  constexpr int kMostThreads = 0, kRegisters = 4;
  return answer(value, attribute == kMostThreads ? 1024 : attribute == kRegisters ? 32 : 0);
}

}  // extern "C"
