// Erases one stream's entries from a table of cuBLAS workspaces. workspaces.py builds this on torch 2.11, after
// checking that torch's header declares the table as it stands here (that header needs the CUDA toolkit).
#include <c10/core/Allocator.h>

#include <map>
#include <mutex>
#include <shared_mutex>
#include <tuple>

struct Table {
  std::map<std::tuple<void*, void*>, c10::DataPtr> map;  // by cuBLAS handle and stream
  std::shared_mutex mutex;
};

extern "C" void devabs_forget_stream(Table* table, void* stream) {
  std::unique_lock lock(table->mutex);
  for (auto entry = table->map.begin(); entry != table->map.end();) {
    entry = std::get<1>(entry->first) == stream ? table->map.erase(entry) : std::next(entry);
  }
}
