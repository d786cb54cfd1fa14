// Generated from crates/runtime by its `header` test. Do not edit.

#pragma once

#include <cstddef>
#include <cstdint>

/// Statistics have a row for each of these: allocated blocks, allocated bytes, active blocks,
/// active bytes, requested bytes, held bytes, and the driver's allocations.
constexpr static const size_t VRAMP_MEASURES = 7;

/// A block of up to this many bytes is never paged.
constexpr static const uint64_t VRAMP_LARGEST_SMALL = (1 << 20);

constexpr static const size_t VRAMP_HANDLE_BYTES = 48;

/// After anything but `Ok`, `vramp_message` says what went wrong.
enum class VrampStatus {
  Ok,
  OutOfMemory,
  UnknownAddress,
  Failed,
};

/// Each is followed by another attempt at the request, if it has freed anything.
enum class VrampRemedy {
  GiveUp,
  /// Free the sent tensors that their receivers have finished with.
  RunFreeCallbacks,
  EmptyNativeCache,
  /// Take the block from a private pool that was made with `use_on_oom`.
  UseNative,
  UseHost,
  /// Take part of the block from the card and the rest from the host.
  UseBoth,
  EmptyPool,
  /// Page storages out, and give their pages to the driver.
  Vacate,
};

/// What a visitor is being shown.
enum class VrampItem {
  Backed,
  Unbacked,
  Reusable,
  SmallSegment,
  LargeSegment,
  Allocated,
  Deferred,
  Free,
};

enum class VrampRebound {
  Done,
  Busy,
  Escaped,
};

enum class VrampKind {
  /// It is not hooked: it touches no data, or only through calls that are seen.
  Unseen,
  /// One of PyTorch's own kernels. The operators that it calls touch only its own tensors.
  Builtin,
  /// One of those that can be called again, to make its output anew.
  Replayable,
  /// It queues kernels, and may use the tensors of the operators that it calls until it returns.
  Trusted,
  /// It may keep the address of any tensor that it sees.
  Unknown,
  Collective,
};

/// It is never dropped, since tensors are still freed while the process shuts down.
struct VrampGpu;

/// A call that the shim has kept.
struct VrampReplay;

/// A `c10::StorageImpl`.
struct VrampStorage;

struct VrampBlock {
  uint64_t address;
  uint64_t size;
  uint64_t requested;
  uint64_t stream;
};

/// What the shim knows about a request that has failed.
struct VrampShortage {
  /// It is for a private pool, which PyTorch's allocator serves.
  bool is_private;
  /// It is for a storage, which can have a deleter of its own.
  bool is_storage;
  /// Some request may be routed to a private pool. PyTorch's allocator can't be emptied then.
  bool has_routes;
  bool has_fallback_pool;
};

/// What PyTorch's allocator has on a GPU now. For each measure: small blocks, large ones.
struct VrampNativeStats {
  uint64_t current[VRAMP_MEASURES][2];
};

struct VrampGauge {
  uint64_t current;
  uint64_t peak;
  uint64_t added;
  uint64_t removed;
};

struct VrampStats {
  /// For each measure: all blocks, small ones, large ones. PyTorch's allocator is counted in.
  VrampGauge gauges[VRAMP_MEASURES][3];
  uint64_t pages_created;
  uint64_t pages_released;
  uint64_t pages_moved;
  uint64_t retries;
  uint64_t synchronizations;
  uint64_t failures;
  uint64_t capacity;
};

/// Called with no lock of the runtime held. It must not throw.
using VrampVisitor = void(*)(void *context, VrampItem item, const VrampBlock *block);

/// Names a storage that is alive, or watched. Only the shim dereferences it.
using VrampHandle = VrampStorage*;

struct VrampOutcome {
  uint64_t value;
  /// Null after a success. Otherwise it is valid until the thread's next failure.
  const char *failure;
  bool is_out_of_memory;
};

/// Where a large argument is. At the address 0, it gets a new block.
struct VrampInput {
  uint16_t position;
  uint64_t address;
};

/// None of these throws. The first two allocate, so no GPU's lock may be held around them.
struct VrampReplays {
  /// Gives the block of the tensor at the position `output`, which nothing owns.
  VrampOutcome (*replay)(const VrampReplay *call,
                         const VrampInput *inputs,
                         size_t count,
                         uint16_t output,
                         uint64_t bytes);
  /// Gives 1 if two blocks have the same bytes.
  VrampOutcome (*are_equal)(uint16_t gpu, uint64_t first, uint64_t second, uint64_t bytes);
  void (*discard)(const VrampReplay *call);
};

/// None of the functions throws, takes a lock or the GIL, or calls the runtime.
struct VrampStorages {
  /// Where a live storage points, and on which GPU. 0 unless it is large enough to be paged.
  uint64_t (*address_of)(VrampHandle storage, uint16_t *gpu);
  /// The same, but 0 unless it owns a block of vramp's, and has no guard.
  uint64_t (*block_of)(VrampHandle storage);
  void (*watch)(VrampHandle storage);
  void (*unwatch)(VrampHandle storage);
  VrampRebound (*rebind)(VrampHandle storage,
                         uint64_t from,
                         bool was_guarded,
                         uint64_t to,
                         bool is_guarded);
  /// The calling thread's.
  uint64_t (*current_stream)(uint16_t gpu);
  const VrampReplays *replays;
};

/// One tensor of an operator, whose storage is large enough to be paged.
struct VrampTensor {
  VrampHandle storage;
  uint16_t gpu;
  uint16_t position;
  bool writes;
};

struct VrampRecorded {
  /// The runtime owns it from here on. Null if the call was not kept.
  const VrampReplay *call;
  uint64_t signature;
  bool overwrites;
};

extern "C" {

/// The calling thread's last failure, or the text from `vramp_out_of_memory`.
const char *vramp_message();

/// Opens a GPU, and gives the range in which its blocks on the card lie. Call it once for each.
/// Null means that PyTorch's allocator must serve that GPU; the user has been told why.
VrampStatus vramp_open(uint16_t index, const VrampGpu **opened, VrampBlock *addresses);

VrampStatus vramp_allocate(const VrampGpu *gpu, uint64_t bytes, uint64_t stream, VrampBlock *block);

/// What to try after a request has failed, counting from 0.
VrampRemedy vramp_remedy(VrampShortage shortage, size_t index);

/// In a forked child this succeeds and leaves `block` as it was.
VrampStatus vramp_free(const VrampGpu *gpu, uint64_t address, VrampBlock *block);

/// Call after any allocation, of either allocator, with no lock held: this may take the GIL. One of
/// no bytes has the address 0.
void vramp_note_allocation(uint16_t index, uint64_t stream, uint64_t address, uint64_t bytes);

/// Call before any free, while no other thread can have been given the address.
void vramp_note_free(uint64_t address);

/// Whether this process was forked after CUDA had started. If so, any lock may be stuck.
bool vramp_is_forked();

VrampStatus vramp_lookup(const VrampGpu *gpu, uint64_t address, VrampBlock *block);

VrampStatus vramp_record_stream(const VrampGpu *gpu,
                                uint64_t address,
                                uint16_t index,
                                uint64_t stream);

/// Call when the program empties the cache. Returns whether it is cuDNN's autotuning that does.
bool vramp_end_trial();

VrampStatus vramp_empty_cache(const VrampGpu *gpu, bool after_trial);

/// How much workspace cuDNN's autotuning may try.
VrampStatus vramp_trial_workspace(const VrampGpu *gpu, uint64_t *bytes);

VrampStatus vramp_set_fraction(const VrampGpu *gpu, double fraction);

/// Lets the GPU `peer` reach this one's blocks, and those received from other processes.
VrampStatus vramp_add_peer(const VrampGpu *gpu, uint16_t peer);

/// Whether the job has a reservation or a limit, which `cudaMalloc` would not respect.
bool vramp_has_quota(const VrampGpu *gpu);

/// How many more bytes the pool's cap and the job's limit allow.
VrampStatus vramp_room(const VrampGpu *gpu, uint64_t *bytes);

/// Stands in for `cudaMalloc`, within the job's reservation and limit.
VrampStatus vramp_create_segment(const VrampGpu *gpu, uint64_t bytes, uint64_t *base);

VrampStatus vramp_destroy_segment(const VrampGpu *gpu, uint64_t base);

/// Call before a graph's capture begins, and after it has ended.
VrampStatus vramp_count_capture(bool begins);

VrampStatus vramp_set_native_stats(const VrampGpu *gpu, const VrampNativeStats *native);

VrampStatus vramp_stats(const VrampGpu *gpu, VrampStats *stats);

VrampStatus vramp_reset_peaks(const VrampGpu *gpu);

VrampStatus vramp_reset_totals(const VrampGpu *gpu);

/// Counts a failed request, and leaves the error's text in `vramp_message`.
VrampStatus vramp_out_of_memory(const VrampGpu *gpu, uint64_t bytes);

/// Starts or stops collecting notes.
VrampStatus vramp_set_journal(const VrampGpu *gpu, bool enabled);

/// Shows the notes collected since the last call, in order.
VrampStatus vramp_take_notes(const VrampGpu *gpu, VrampVisitor visit, void *context);

/// Shows every segment and block, by address.
VrampStatus vramp_layout(const VrampGpu *gpu, VrampVisitor visit, void *context);

/// Lets other processes open a block until it is freed. It lies `offset` bytes into what they map.
VrampStatus vramp_share(const VrampGpu *gpu,
                        uint64_t address,
                        uint8_t (*handle)[VRAMP_HANDLE_BYTES],
                        uint64_t *offset);

/// Whether a handle of the right size is one of ours.
bool vramp_is_handle(const uint8_t (*handle)[VRAMP_HANDLE_BYTES]);

/// Maps another process's block for use on the GPU `index`, which vramp may not have opened.
VrampStatus vramp_open_shared(uint16_t index,
                              const VrampGpu *gpu,
                              const uint8_t (*handle)[VRAMP_HANDLE_BYTES],
                              uint64_t *base);

VrampStatus vramp_close_shared(uint64_t base);

/// Call once the operator hook is in place, and again whenever `--spill` has changed.
VrampStatus vramp_start_paging(const VrampStorages *storages);

/// How to treat an operator, from its name with its namespace.
///
/// # Safety
/// The name ends in a zero.
VrampKind vramp_kind_of(const char *name, bool is_python);

/// Call before an operator runs. Unless this fails, `vramp_end_operator` must follow on this thread.
/// `keeper` is set to the operator's GPU, if its call should be kept.
///
/// # Safety
/// There are `count` arguments, whose storages are alive.
VrampStatus vramp_begin_operator(uint64_t key,
                                 VrampKind kind,
                                 const VrampTensor *arguments,
                                 size_t count,
                                 int32_t *keeper);

/// # Safety
/// There are `count` results, whose storages are alive.
VrampStatus vramp_end_operator(const VrampTensor *results, size_t count, VrampRecorded recorded);

/// Call before requests are first sent to a private pool, in which no storage can be restored.
VrampStatus vramp_stop_recomputing();

/// How many bytes of storages one call of a list operator should take at most.
uint64_t vramp_list_bytes(uint16_t index);

/// Whether an address is that of a GPU's storage that is on the host, or dropped.
bool vramp_is_off_card(const VrampGpu *gpu, uint64_t address);

VrampStatus vramp_allocate_on_host(const VrampGpu *gpu,
                                   uint64_t bytes,
                                   uint64_t stream,
                                   VrampBlock *block);

/// Pages storages out until PyTorch's allocator can have a segment for `bytes`.
VrampStatus vramp_vacate(const VrampGpu *gpu, uint64_t bytes, uint64_t stream);

/// Allocates a block that is partly on the card and partly on the host, outside the pools' addresses.
VrampStatus vramp_create_span(const VrampGpu *gpu,
                              uint64_t bytes,
                              uint64_t stream,
                              uint64_t *base);

VrampStatus vramp_destroy_span(uint64_t base);

}  // extern "C"
