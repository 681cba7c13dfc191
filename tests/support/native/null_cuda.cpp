// Stands in for CUDA's driver, its runtime and cuBLAS, as two Hopper devices over host memory. It copies and fills,
// and runs no kernel: each launch, record and wait becomes a line of a log.
#include <driver_types.h>
#include <dlfcn.h>
#include <elf.h>

#include <array>
#include <atomic>
#include <cstring>
#include <fstream>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <utility>
#include <span>
#include <sstream>
#include <string>
#include <vector>

namespace {
using Work = std::function<void()>;
using Graph = std::vector<Work>;
using Handle = uintptr_t;
using U = unsigned;

struct Kernel {
  std::string name;
  std::map<size_t, size_t> sizes;  // of its parameters
  int device;
};
struct Event {
  Graph* captured = nullptr;
  Handle stream = 0;
};
struct Launch {  // CUlaunchConfig
  U grid[3], block[3], shared;
  Handle stream;
};
using Copies = std::array<std::array<uint64_t, 3>, 8>;  // the parameter of gather.ptx
struct Gather {  // CUDA_KERNEL_NODE_PARAMS
  Kernel* kernel;
  U grid[3], block[3], shared;
  Copies** parameters;
};
struct Row {  // of resize.ptx
  struct Node* node;
  uint64_t base;
  U offset, size, slots[3], scale;
};
struct Resize {  // its parameters
  Row* table;
  U count;
  std::array<uint64_t, 256> values;
  void take(void** given) { table = *(Row**)given[0], count = *(U*)given[1], memcpy(&values, given[2], sizeof values); }
};
struct Node {  // of a Triton kernel; a graph shows no others
  Kernel* kernel;
  Launch how;
  std::array<uint64_t, 256> words = {};
  std::array<void*, 256> parameters = {};
};

std::recursive_mutex mutex;
std::map<Graph*, std::vector<Node*>> nodes_of;
std::set<Node*> nodes;
std::map<Handle, Node*> last_on;
std::map<Handle, Graph*> capturing;
std::string history, taken;
bool logging = false, failing = false;
std::atomic<Handle> handles{0x1000};
thread_local int device = 0;
thread_local Handle blas_stream = 0;

void issue(Handle stream, Work work) {
  std::lock_guard lock(mutex);
  capturing.count(stream) ? capturing[stream]->push_back(work) : work();
}

template <class... Parts>
int note(Handle stream, const char* what, Parts... parts) {
  if (std::lock_guard lock(mutex); !logging && !capturing.count(stream)) return 0;
  std::ostringstream line;
  ((line << stream << " " << what) << ... << (" " + (std::ostringstream() << parts).str()));
  issue(stream, [text = line.str() + "\n"] { logging ? history += text : history; });
  return 0;
}

template <class T, class V>
int give(T* place, V value) {
  if (place) *place = (T)value;
  return 0;
}

void take(Node& node, void** parameters) {
  for (auto [position, size] : node.kernel->sizes) memcpy(&node.words[position], parameters[position], std::min<size_t>(size, 8));
}

int launch(Kernel* kernel, const Launch& how, void** parameters) {
  if (kernel->device != device) return 400;  // CUDA_ERROR_INVALID_HANDLE
  std::lock_guard lock(mutex);
  if (!logging && !capturing.count(how.stream)) return 0;
  auto node = std::make_shared<Node>(kernel, how);
  take(*node, parameters);
  if (capturing.count(how.stream)) nodes_of[capturing[how.stream]].push_back(last_on[how.stream] = *nodes.insert(node.get()).first);
  issue(how.stream, [node] {
    const Launch& how = node->how;
    std::ostringstream text;
    text << how.stream << " " << node->kernel->name << " ";
    for (U number : {how.grid[0], how.grid[1], how.grid[2], how.block[0], how.shared}) text << number << ",";
    for (auto [at, size] : node->kernel->sizes) size == 8 ? text << " " << (void*)node->words[at] : text << " " << node->words[at];
    if (logging) history += text.str() + "\n";
  });
  return 0;
}

size_t elf_size(const Elf64_Ehdr* elf) {
  return std::max(elf->e_shoff + elf->e_shnum * elf->e_shentsize, elf->e_phoff + elf->e_phnum * elf->e_phentsize);
}
}  // namespace

#define API extern "C" int
#define IGNORED(name) API name() { return 0; }
#define BOTH(name, ...) API cu##name __VA_ARGS__ API cuda##name __VA_ARGS__

extern "C" const char* null_cuda_log(bool on) { return logging = on, (taken = std::exchange(history, "")).c_str(); }

// Devices
API cudaGetDeviceCount(int* count) { return give(count, 2); }
API cuDeviceGetCount(int* count) { return give(count, 2); }
API cudaGetDevice(int* index) { return give(index, device); }
API cudaSetDevice(int index) { return give(&device, index); }
API cuDeviceGet(int* found, int index) { return give(found, index); }
API cuCtxGetDevice(int* index) { return give(index, device); }
API cuCtxGetCurrent(Handle* context) { return give(context, device + 1); }
API cuDevicePrimaryCtxRetain(Handle* context, int index) { return give(context, index + 1); }
API cuDevicePrimaryCtxGetState(int, U* flags, int* active) { return give(flags, 0) + give(active, 1); }
BOTH(DriverGetVersion, (int* version) { return give(version, 13000); })
API cudaRuntimeGetVersion(int* version) { return give(version, 13000); }
API cudaDeviceGetStreamPriorityRange(int* least, int* most) { return give(least, 0) + give(most, -5); }
API cudaMemGetInfo(size_t* free, size_t* total) { return give(free, 8L << 30) + give(total, 8L << 30); }
int setting(const char* name, int hoppers) { return getenv(name) ? atoi(getenv(name)) : hoppers; }
const int capability = setting("NULL_CUDA_CAPABILITY", 90), block_memory = setting("NULL_CUDA_SHARED_KIB", 227) << 10;
API cudaGetDeviceProperties(cudaDeviceProp* of, int) {
  *of = {"Null"};
  of->major = capability / 10, of->minor = capability % 10;
  of->multiProcessorCount = 132, of->warpSize = 32, of->totalGlobalMem = 8L << 30;
  of->maxThreadsPerBlock = of->maxThreadsDim[0] = of->maxThreadsDim[1] = 1024, of->maxThreadsDim[2] = 64;
  of->maxGridSize[0] = INT32_MAX, of->maxGridSize[1] = of->maxGridSize[2] = 65535;
  of->maxThreadsPerMultiProcessor = 2048, of->regsPerMultiprocessor = of->regsPerBlock = 65536;
  of->sharedMemPerBlock = 48 << 10, of->sharedMemPerBlockOptin = of->sharedMemPerMultiprocessor = block_memory;
  of->l2CacheSize = 1 << 20, of->memoryBusWidth = 5120, of->maxBlocksPerMultiProcessor = 32;
  return 0;
}
BOTH(DeviceGetAttribute, (int* value, int which, int) {
  static const std::map<int, int> known = {
      {10, 32}, {12, 65536}, {16, 132}, {75, capability / 10}, {76, capability % 10}, {81, block_memory}, {97, block_memory}};
  return give(value, known.count(which) ? known.at(which) : 1024);
})
API cuGetErrorString(int, const char** text) { return give(text, "refused by the null device"); }
API cudaGetDriverEntryPointByVersion(const char* name, void** found, U, uint64_t, int* status) {
  return give(found, dlsym(RTLD_DEFAULT, name)) + give(status, !*found);
}
API cuGetProcAddress_v2(const char* name, void** found, int, uint64_t, int* status) {
  *found = nullptr;
  for (const char* version : {"", "_v2", "_v3"}) {
    if (void* address = dlsym(RTLD_DEFAULT, (std::string(name) + version).c_str())) *found = address;
  }
  return give(status, !*found);
}
IGNORED(cuInit) IGNORED(cuCtxSetCurrent) IGNORED(cudaGetLastError) IGNORED(cudaPeekAtLastError)
IGNORED(cudaDeviceSynchronize) IGNORED(cudaThreadExchangeStreamCaptureMode)
API cudaDeviceCanAccessPeer(int* can) { return give(can, 0); }

// Memory
API cudaMalloc(void** made, size_t size) { return give(made, memset(aligned_alloc(4096, size + 4095 & ~4095L), 0, size)); }
API cudaHostAlloc(void** made, size_t size) { return cudaMalloc(made, size); }
IGNORED(cudaFree) IGNORED(cudaFreeHost)
API cudaMemcpyAsync(void* to, void* from, size_t size, int, Handle stream) {
  return issue(stream, [=] { memmove(to, from, size); }), note(stream, "copy", to, from, size);
}
API cudaMemcpyPeerAsync(void* to, int, void* from, int, size_t size, Handle stream) { return cudaMemcpyAsync(to, from, size, 0, stream); }
API cudaMemsetAsync(void* to, int value, size_t size, Handle stream) { return issue(stream, [=] { memset(to, value, size); }), 0; }
API cuPointerGetAttribute(Handle* value, int, Handle address) { return give(value, address); }
API cudaPointerGetAttributes(cudaPointerAttributes* found) { return *found = {}, 0; }

// Streams, events and graphs
BOTH(StreamCreate, (Handle* made) { return give(made, handles += 16); })
API cudaStreamCreateWithPriority(Handle* made) { return cuStreamCreate(made); }
API cudaStreamGetPriority(Handle, int* priority) { return give(priority, 0); }
IGNORED(cudaStreamSynchronize) IGNORED(cudaStreamQuery) IGNORED(cudaEventSynchronize) IGNORED(cudaEventQuery)
API cudaEventCreateWithFlags(Event** made) { return give(made, new Event); }
API cudaEventDestroy(Event* event) { return delete event, 0; }
API cudaEventElapsedTime(float* milliseconds) { return give(milliseconds, 0.01); }
API cudaEventRecord(Event* event, Handle stream) {
  std::lock_guard lock(mutex);
  *event = {capturing.count(stream) ? capturing[stream] : nullptr, stream};
  return note(stream, "record");
}
API cudaEventRecordWithFlags(Event* event, Handle stream) { return cudaEventRecord(event, stream); }
API cudaStreamWaitEvent(Handle stream, Event* event) {
  std::lock_guard lock(mutex);
  if (event->captured && capturing.count(event->stream)) capturing[stream] = event->captured;
  return note(stream, "wait", event->stream);
}
BOTH(StreamIsCapturing, (Handle stream, int* status) {
  std::lock_guard lock(mutex);
  return give(status, capturing.count(stream));
})
API cudaStreamGetCaptureInfo(Handle stream, int* status, Handle* id) {
  std::lock_guard lock(mutex);
  return cudaStreamIsCapturing(stream, status) + give(id, *status ? capturing[stream] : nullptr);
}
API cuStreamGetCaptureInfo_v3(Handle stream, int* status, void*, void*, Node*** last, void** edges, size_t* count) {
  static uint64_t plain;
  return cudaStreamIsCapturing(stream, status) + give(last, &last_on[stream]) + give(edges, &plain) + give(count, !!last_on[stream]);
}
API cudaStreamBeginCapture(Handle stream) {
  std::lock_guard lock(mutex);
  return give(&capturing[stream], new Graph);
}
API cuStreamBeginCapture_v2(Handle stream) { return cudaStreamBeginCapture(stream); }
BOTH(StreamEndCapture, (Handle stream, Graph** graph) {
  std::lock_guard lock(mutex);
  *graph = capturing.at(stream);
  std::erase_if(capturing, [&](auto entry) { return entry.second == *graph; });
  return std::exchange(failing, false) ? (*graph = nullptr, cudaErrorStreamCaptureInvalidated) : 0;
})
extern "C" void null_cuda_fail_capture() { failing = true; }
BOTH(GraphInstantiateWithFlags, (Graph** made, Graph* graph) { return give(made, new Graph(*graph)); })
BOTH(GraphLaunch, (Graph* graph, Handle stream) {
  std::lock_guard lock(mutex);
  if (logging) for (Work& work : *graph) work();
  return note(stream == 1 ? 0 : stream, "graph");  // 1 is the default stream too
})
API cudaGraphGetNodes(Graph* graph, void*, size_t* count) { return give(count, graph->size()); }
API cuGraphGetRootNodes(Graph*, void*, size_t* count) { return give(count, 0); }
API cuGraphAddKernelNode_v2(Copies** node, Graph* graph, void*, size_t, Gather* how) {
  if (how->kernel->name == "resize") {
    auto* resize = new Resize;
    resize->take((void**)how->parameters);
    graph->insert(graph->begin(), [resize] {
      for (Row& row : std::span(resize->table, resize->count)) {
        uint64_t value = row.base + row.scale * resize->values[row.slots[0]];
        if (row.size) memcpy(&row.node->words[row.offset / 8], &value, row.size);
        else for (int i : {0, 1, 2}) row.node->how.grid[i] = resize->values[row.slots[i]];
      }
    });
    return give(node, resize);
  }
  graph->insert(graph->begin(), [copies = *node = new Copies(**how->parameters), count = how->grid[1]] {
    for (auto [from, to, size] : std::span(copies->data(), count)) note(0, "gather", (void*)to, (void*)from, size);
  });
  return 0;
}
API cuGraphExecKernelNodeSetParams_v2(Graph*, Copies* node, Gather* how) {
  if (how->kernel->name == "resize") return ((Resize*)node)->take((void**)how->parameters), 0;
  return nodes.count((Node*)node) ? take(*(Node*)node, (void**)how->parameters), 0 : give(node, **how->parameters);
}
API cuGraphGetNodes(Graph* graph, Node** found, size_t* count) {
  if (found) std::copy(nodes_of[graph].begin(), nodes_of[graph].end(), found);
  return give(count, nodes_of[graph].size());
}
API cuGraphNodeGetType(Node*, int* type) { return give(type, 0); }
API cuGraphKernelNodeGetParams_v2(Node* node, Gather* how) {
  for (size_t i = 0; i < node->words.size(); i++) node->parameters[i] = &node->words[i];
  *how = {node->kernel, {node->how.grid[0]}, {node->how.block[0]}, node->how.shared, (Copies**)node->parameters.data()};
  return 0;
}
API cuFuncGetName(const char** name, Kernel* kernel) { return give(name, kernel->name.c_str()); }
BOTH(GraphDestroy, () { return 0; }) BOTH(GraphExecDestroy, () { return 0; })
API cuGraphKernelNodeGetAttribute(Node* node, int, Node** value) { return give(value + 1, node); }
IGNORED(cuStreamUpdateCaptureDependencies_v2) IGNORED(cuGraphKernelNodeSetAttribute) IGNORED(cuGraphUpload)

// Triton's kernels, whose parameters are read from their binaries
API cuModuleLoadData(std::string** module, const Elf64_Ehdr* image) {
  if (memcmp(image, ELFMAG, SELFMAG)) return give(module, nullptr);  // PTX
  return give(module, new std::string((const char*)image, elf_size(image)));
}
API cuModuleLoad(std::string** module, const char* path) {
  return give(module, new std::string((std::ostringstream() << std::ifstream(path).rdbuf()).str()));
}
API cuModuleGetFunction(Kernel** made, std::string* module, const char* name) {
  if (!module) return give(made, new Kernel{name, {}, device});
  const char* image = module->data();
  auto* elf = (const Elf64_Ehdr*)image;
  auto* sections = (const Elf64_Shdr*)(image + elf->e_shoff);
  for (auto* section = sections; section < sections + elf->e_shnum; section++) {
    if (image + sections[elf->e_shstrndx].sh_offset + section->sh_name != ".nv.info." + std::string(name)) continue;
    size_t digest = 0;  // of the instructions, since an export overwrites the paths beside them
    for (auto* each = sections; each < sections + elf->e_shnum; each++) {
      if (each->sh_flags & SHF_EXECINSTR) digest ^= std::hash<std::string_view>()({image + each->sh_offset, each->sh_size});
    }
    *made = new Kernel{name + ("#" + std::to_string(digest)), {}, device};
    for (const char *at = image + section->sh_offset, *end = at + section->sh_size; at < end;) {
      if (at[0] == 4 && at[1] == 0x17) (*made)->sizes[*(uint16_t*)(at + 8)] = *(uint32_t*)(at + 12) >> 18;
      at += 4 + (at[0] == 4 ? *(uint16_t*)(at + 2) : 0);
    }
    return 0;
  }
  return 500;  // CUDA_ERROR_NOT_FOUND
}
API cuFuncGetParamInfo(Kernel* kernel, size_t position, size_t* offset, size_t* size) {
  return kernel->sizes.count(position) ? give(offset, 8 * position) + give(size, kernel->sizes[position]) : 1;
}
API cuFuncGetAttribute(int* value, int which) { return give(value, which == 0 ? 1024 : which == 4 ? 32 : 0); }
API cuLaunchKernelEx(Launch* how, Kernel* kernel, void** parameters) { return launch(kernel, *how, parameters); }
API cuLaunchKernel(Kernel* kernel, U x, U y, U z, U threads, U, U, U shared, Handle stream, void** parameters) {
  return launch(kernel, {{x, y, z}, {threads}, shared, stream}, parameters);
}
BOTH(FuncSetAttribute, () { return 0; })
IGNORED(cuFuncSetCacheConfig) IGNORED(cuModuleUnload) IGNORED(cuTensorMapEncodeTiled) IGNORED(cuCtxGetLimit)
IGNORED(cuCtxSetLimit) IGNORED(cuLaunchCooperativeKernel) IGNORED(cuLinkAddData_v2) IGNORED(cuLinkComplete)
IGNORED(cuLinkCreate_v2) IGNORED(cuModuleLoadDataEx) IGNORED(cuOccupancyMaxActiveBlocksPerMultiprocessor)

// torch's own kernels, and cuBLAS
struct Dim3 {
  U x, y, z;
};
IGNORED(__cudaGetKernel)
API __cudaLaunchKernel(void*, Dim3, Dim3, void**, size_t, Handle stream) { return note(stream, "torch"); }
API cudaLaunchKernel(void*, Dim3, Dim3, void**, size_t, Handle stream) { return note(stream, "torch"); }
API cudaLaunchKernelExC(cudaLaunchConfig_t* how) { return note((Handle)how->stream, "torch"); }
API cudaFuncGetAttributes(cudaFuncAttributes* of) { return *of = {}, of->maxThreadsPerBlock = 1024, of->binaryVersion = of->ptxVersion = 90, 0; }
API cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { return give(blocks, 2); }
API cublasCreate_v2(Handle* made) { return cuStreamCreate(made); }
API cublasSetStream_v2(Handle, Handle stream) { return give(&blas_stream, stream); }
IGNORED(cublasDestroy_v2) IGNORED(cublasSetWorkspace_v2) IGNORED(cublasSetMathMode) IGNORED(cublasGetMathMode)
API cublasSgemm_v2(Handle, int, int, int m, int n, int k, void*, void* a, int, void* b, int, void*, void* c) {
  return note(blas_stream, "gemm", m, n, k, a, b, c);
}
API cublasGemmEx(Handle, int, int, int m, int n, int k, void*, void* a, int, int, void* b, int, int, void*, void* c) {
  return note(blas_stream, "gemm", m, n, k, a, b, c);
}
API cublasSgemmStridedBatched() { return note(blas_stream, "gemms"); }
API cublasGemmStridedBatchedEx() { return note(blas_stream, "gemms"); }
API cublasLtMatmulAlgoGetHeuristic(Handle, void*, void*, void*, void*, void*, void*, int, void*, int* count) { return give(count, 1); }
API cublasLtMatmul(Handle, void*, void*, void* a, void*, void* b, void*, void*, void*, void*, void* d, void*, void*, void*,
                   size_t, Handle stream) {
  return note(stream, "gemm", a, b, d);
}
