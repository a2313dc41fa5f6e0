// A PJRT plugin that passes OpenXLA's CPU plugin off as one chip of a slice, so that the real torch_tpu can run on it.
//
// Each process owns as many CPU devices as there are ranks, and admits to one. A program with a collective cannot run
// on one device alone, so the ranks post their inputs as files, and each runs every partition and keeps its own result.
//
//   TPU_SIM_TRACE    a file that gets "RANK EVENT BYTES" for each compile, launch, donation, upload and fetch
//   TPU_SIM_DUMP     a folder that gets each program and its compile options as they arrive. None is then compiled
//   TPU_SIM_LIBTPU   with TPU_SIM_DUMP, the path of the libtpu that the programs are meant for
//   TPU_SIM_MAILBOX  the folder through which ranks swap inputs
//   TPU_SIM_REFUSE   a message with which starting the client fails, as a busy chip's does
//   TPU_SIM_FOLDER   holds the chips' nodes in dev/vfio, and gets environment-RANK, which is what libtpu would read
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "pjrt_args.h"

namespace {

constexpr int kDifferentPrograms = 86;  // On real chips this would deadlock or corrupt memory.

const PJRT_Api* cpu;
PJRT_Client* client;
PJRT_Device* const* devices;
int ranks = 1, rank = 0;
std::mutex registry_lock;
std::map<PJRT_LoadedExecutable*, std::string> collective_fingerprints;
std::string refusal_message;
PJRT_Error* const kRefusal = reinterpret_cast<PJRT_Error*>(&refusal_message);

// An error of our own, which the CPU plugin must never be handed.
PJRT_Error* refuse(const char* message) {
  refusal_message = message;
  return kRefusal;
}

[[noreturn]] void die(const std::string& why, int status = 1) {
  std::fprintf(stderr, "F0000 TPU simulator, rank %d: %s\n", rank, why.c_str());
  _exit(status);
}

#define MUST(name, args) \
  if (cpu->PJRT_##name(&args)) die(#name " failed")

void trace(const char* event, size_t bytes) {
  if (const char* path = std::getenv("TPU_SIM_TRACE"))
    std::ofstream(path, std::ios::app) << std::to_string(rank) + " " + event + " " + std::to_string(bytes) + "\n";
}

void finish(PJRT_Event* event) {
  ARGS(Event_Await, wait);
  ARGS(Event_Destroy, destroy);
  wait.event = destroy.event = event;
  MUST(Event_Await, wait);
  MUST(Event_Destroy, destroy);
}

// The client and its one device.

std::string visible_chips;

// libtpu reads its variables here, once. Changing them later has no effect.
PJRT_Error* initialize(PJRT_Plugin_Initialize_Args* args) {
  const char *visible = std::getenv("TPU_VISIBLE_CHIPS"), *own_rank = std::getenv("RANK");
  visible_chips = visible ? visible : "0,1,2,3";
  std::ofstream record(std::getenv("TPU_SIM_FOLDER") + ("/environment-" + std::string(own_rank ? own_rank : "0")));
  for (char** variable = environ; *variable; variable++) record << *variable << '\0';
  return cpu->PJRT_Plugin_Initialize(args);
}

// A VFIO node can be open in one process at a time. A lock on a plain file stands in for that.
PJRT_Error* open_visible_chips() {
  for (char chip : visible_chips) {
    if (chip == ',') continue;
    const std::string node = std::getenv("TPU_SIM_FOLDER") + ("/dev/vfio/" + std::string(1, chip));
    if (flock(open(node.c_str(), O_RDWR | O_CLOEXEC), LOCK_EX | LOCK_NB))
      return refuse(("open(" + node + "): Device or resource busy").c_str());
  }
  return nullptr;
}

PJRT_Error* create_client(PJRT_Client_Create_Args* args) {
  if (const char* message = std::getenv("TPU_SIM_REFUSE")) return refuse(message);
  if (PJRT_Error* error = open_visible_chips()) return error;
  if (const char* size = std::getenv("WORLD_SIZE")) ranks = std::atoi(size), rank = std::atoi(std::getenv("RANK"));
  PJRT_NamedValue count = {};
  count.struct_size = PJRT_NamedValue_STRUCT_SIZE;
  count.name = "cpu_device_count", count.name_size = std::strlen(count.name);
  count.type = PJRT_NamedValue_kInt64, count.int64_value = ranks, count.value_size = 1;
  args->create_options = &count, args->num_options = 1;
  if (PJRT_Error* error = cpu->PJRT_Client_Create(args)) return error;
  ARGS(Client_AddressableDevices, all);
  all.client = client = args->client;
  MUST(Client_AddressableDevices, all);
  devices = all.addressable_devices;
  return nullptr;
}

template <typename Args>
PJRT_Error* own_device_only(Args* args) {
  args->addressable_devices = devices + rank, args->num_addressable_devices = 1;
  return nullptr;
}

// The CPU plugin keeps no account. Tests look for these two figures on the far side of torch.accelerator.
PJRT_Error* memory_stats(PJRT_Device_MemoryStats_Args* args) {
  char* figures = reinterpret_cast<char*>(&args->bytes_in_use);
  std::memset(figures, 0, reinterpret_cast<char*>(args) + std::min(args->struct_size, sizeof *args) - figures);
  args->bytes_in_use = args->peak_bytes_in_use = 3LL << 30, args->bytes_limit = 95LL << 30;
  args->peak_bytes_in_use_is_set = args->bytes_limit_is_set = args->bytes_reserved_is_set = true;
  return nullptr;
}

size_t output_count(PJRT_Executable* executable) {
  ARGS(Executable_NumOutputs, outputs);
  outputs.executable = executable;
  MUST(Executable_NumOutputs, outputs);
  return outputs.num_outputs;
}

PJRT_Error* outputs_stay_on_device(PJRT_Executable_OutputMemoryKinds_Args* args) {
  static const std::vector<const char*> kinds(1 << 16, "device");
  static const std::vector<size_t> sizes(1 << 16, std::strlen("device"));
  args->num_outputs = output_count(args->executable);
  args->memory_kinds = kinds.data(), args->memory_kind_sizes = sizes.data();
  return nullptr;
}

// Compiling.

template <typename Read>
auto inspect(PJRT_LoadedExecutable* loaded, Read read) {
  ARGS(LoadedExecutable_GetExecutable, get);
  get.loaded_executable = loaded;
  MUST(LoadedExecutable_GetExecutable, get);
  auto result = read(get.executable);
  ARGS(Executable_Destroy, destroy);
  destroy.executable = get.executable;
  MUST(Executable_Destroy, destroy);
  return result;
}

std::string fingerprint(PJRT_Executable* executable) {
  ARGS(Executable_Fingerprint, print);
  print.executable = executable;
  MUST(Executable_Fingerprint, print);
  return "#" + std::string(print.executable_fingerprint, print.executable_fingerprint_size);
}

bool has_collective(std::string_view code) {
  for (const char* op : {"all_reduce_v", "all_gather_v", "all_to_all_v", "reduce_scatter_v", "collective_permute_v"})
    if (code.find(op) != code.npos) return true;
  return false;
}

PJRT_Error* compile(PJRT_Client_Compile_Args* args) {
  static std::atomic<int> serial;
  const std::string_view code(args->program->code, args->program->code_size);
  trace("compile", code.size());
  if (const char* folder = std::getenv("TPU_SIM_DUMP")) {
    const std::string stem = folder + ("/" + std::to_string(1000 + serial++));
    std::ofstream(stem + ".mlirbc") << code;
    std::ofstream(stem + ".options") << std::string_view(args->compile_options, args->compile_options_size);
    return refuse("The program was written to TPU_SIM_DUMP");
  }
  if (PJRT_Error* error = cpu->PJRT_Client_Compile(args)) return error;
  const std::string print = ranks > 1 && has_collective(code) ? inspect(args->executable, fingerprint) : "";
  std::lock_guard hold(registry_lock);
  collective_fingerprints[args->executable] = print;
  return nullptr;
}

// Running.

size_t bytes_in(PJRT_Buffer* buffer) {
  ARGS(Buffer_OnDeviceSizeInBytes, size);
  size.buffer = buffer;
  MUST(Buffer_OnDeviceSizeInBytes, size);
  return size.on_device_size_in_bytes;
}

PJRT_Error* copy_to_device(PJRT_Client_BufferFromHostBuffer_Args* args) {
  if (PJRT_Error* error = cpu->PJRT_Client_BufferFromHostBuffer(args)) return error;
  trace("upload", bytes_in(args->buffer));
  return nullptr;
}

PJRT_Error* copy_to_host(PJRT_Buffer_ToHostBuffer_Args* args) {
  if (args->dst) trace("fetch", args->dst_size);
  return cpu->PJRT_Buffer_ToHostBuffer(args);
}

std::string contents(PJRT_Buffer* buffer) {
  ARGS(Buffer_ToHostBuffer, copy);
  copy.src = buffer;
  MUST(Buffer_ToHostBuffer, copy);
  std::string bytes(copy.dst_size, '\0');
  copy.dst = bytes.data();
  MUST(Buffer_ToHostBuffer, copy);
  finish(copy.event);
  return bytes;
}

PJRT_Buffer* buffer_like(PJRT_Buffer* model, const std::string& bytes, PJRT_Device* device) {
  ARGS(Buffer_ElementType, element);
  ARGS(Buffer_Dimensions, shape);
  element.buffer = shape.buffer = model;
  MUST(Buffer_ElementType, element);
  MUST(Buffer_Dimensions, shape);
  ARGS(Client_BufferFromHostBuffer, make);
  make.client = client, make.device = device, make.data = bytes.data();
  make.type = element.type, make.dims = shape.dims, make.num_dims = shape.num_dims;
  make.host_buffer_semantics = PJRT_HostBufferSemantics_kImmutableOnlyDuringCall;
  MUST(Client_BufferFromHostBuffer, make);
  finish(make.done_with_host_buffer);
  return make.buffer;
}

std::string letter_path(int round, int from) {
  return std::getenv("TPU_SIM_MAILBOX") + ("/" + std::to_string(round)) + "-" + std::to_string(from);
}

void post(int round, const std::vector<std::string>& parts) {
  const std::string path = letter_path(round, rank), draft = path + ".draft";
  {
    std::ofstream letter(draft);
    for (const std::string& part : parts) letter << part.size() << ':' << part;
  }
  if (std::rename(draft.c_str(), path.c_str())) die("cannot write to the mailbox");
}

std::vector<std::string> collect(int round, int from) {
  std::ifstream letter;
  for (int waited_ms = 0; letter.open(letter_path(round, from)), !letter.is_open(); waited_ms++, usleep(1000))
    if (waited_ms > 300'000) die("rank " + std::to_string(from) + " never reached this collective");
  std::vector<std::string> parts;
  for (size_t size; letter >> size && letter.ignore();) letter.read(parts.emplace_back(size, '\0').data(), size);
  return parts;
}

PJRT_Error* run_every_partition(PJRT_LoadedExecutable_Execute_Args* args, const std::string& print) {
  static std::atomic<int> rounds;
  const int round = rounds++;
  PJRT_Buffer* const* own = args->argument_lists[0];
  std::vector<std::string> letter = {print};
  for (size_t i = 0; i < args->num_args; i++) letter.push_back(contents(own[i]));
  post(round, letter);

  // Each peer's inputs, then room for its outputs.
  std::vector<std::vector<PJRT_Buffer*>> borrowed(ranks);
  std::vector<PJRT_Buffer* const*> inputs(ranks, own);
  std::vector<PJRT_Buffer**> outputs(ranks, args->output_lists[0]);
  for (int peer = 0; peer < ranks; peer++) {
    if (peer == rank) continue;
    const std::vector<std::string> theirs = collect(round, peer);
    if (theirs[0] != print) die("rank " + std::to_string(peer) + " runs a different program", kDifferentPrograms);
    for (size_t i = 0; i < args->num_args; i++) borrowed[peer].push_back(buffer_like(own[i], theirs[i + 1], devices[peer]));
    borrowed[peer].resize(args->num_args + inspect(args->executable, output_count));
    inputs[peer] = borrowed[peer].data(), outputs[peer] = borrowed[peer].data() + args->num_args;
  }
  unlink(letter_path(round - 1, rank).c_str());  // All have posted this round, so all have read the last.

  std::vector<PJRT_Event*> done(ranks);
  ARGS(LoadedExecutable_Execute, all);
  all.executable = args->executable, all.options = args->options, all.num_devices = ranks, all.num_args = args->num_args;
  all.argument_lists = inputs.data(), all.output_lists = outputs.data(), all.device_complete_events = done.data();
  if (PJRT_Error* error = cpu->PJRT_LoadedExecutable_Execute(&all)) return error;
  for (int peer = 0; peer < ranks; peer++) {
    if (peer == rank && args->device_complete_events) args->device_complete_events[0] = done[peer];
    else finish(done[peer]);
    for (PJRT_Buffer* buffer : borrowed[peer]) {
      ARGS(Buffer_Destroy, destroy);
      destroy.buffer = buffer;
      MUST(Buffer_Destroy, destroy);
    }
  }
  return nullptr;
}

PJRT_Error* run(PJRT_LoadedExecutable_Execute_Args* args) {
  std::unique_lock hold(registry_lock);
  const std::string print = collective_fingerprints[args->executable];
  hold.unlock();
  if (!print.empty()) return run_every_partition(args, print);
  if (ranks > 1) args->execute_device = devices[rank];
  return cpu->PJRT_LoadedExecutable_Execute(args);
}

// A buffer that the program was allowed to reuse is deleted by the launch.
PJRT_Error* execute(PJRT_LoadedExecutable_Execute_Args* args) {
  if (!std::getenv("TPU_SIM_TRACE")) return run(args);
  trace("launch", 0);
  std::vector<size_t> sizes;
  for (size_t i = 0; i < args->num_args; i++) sizes.push_back(bytes_in(args->argument_lists[0][i]));
  if (PJRT_Error* error = run(args)) return error;
  size_t donated = 0;
  for (size_t i = 0; i < args->num_args; i++) {
    ARGS(Buffer_IsDeleted, argument);
    argument.buffer = args->argument_lists[0][i];
    MUST(Buffer_IsDeleted, argument);
    if (argument.is_deleted) donated += sizes[i];
  }
  if (donated) trace("donate", donated);
  return nullptr;
}

PJRT_Api overridden(PJRT_Api api) {
  api.PJRT_Plugin_Initialize = initialize;
  api.PJRT_Client_Create = create_client;
  api.PJRT_Client_AddressableDevices = own_device_only;
  api.PJRT_LoadedExecutable_AddressableDevices = own_device_only;
  api.PJRT_Device_MemoryStats = memory_stats;
  api.PJRT_Executable_OutputMemoryKinds = outputs_stay_on_device;
  api.PJRT_Client_Compile = compile;
  api.PJRT_Client_BufferFromHostBuffer = copy_to_device;
  api.PJRT_Buffer_ToHostBuffer = copy_to_host;
  api.PJRT_LoadedExecutable_Execute = execute;
  // torch_tpu writes programs in the version of StableHLO that the plugin declares, and the CPU plugin's is older.
  if (const char* libtpu = std::getenv("TPU_SIM_LIBTPU")) api.PJRT_Plugin_Attributes = load_plugin(libtpu)->PJRT_Plugin_Attributes;
  api.PJRT_Error_Destroy = [](PJRT_Error_Destroy_Args* args) {
    if (args->error != kRefusal) cpu->PJRT_Error_Destroy(args);
  };
  api.PJRT_Error_Message = [](PJRT_Error_Message_Args* args) {
    if (args->error != kRefusal) return cpu->PJRT_Error_Message(args);
    args->message = refusal_message.data(), args->message_size = refusal_message.size();
  };
  api.PJRT_Error_GetCode = [](PJRT_Error_GetCode_Args* args) -> PJRT_Error* {
    if (args->error != kRefusal) return cpu->PJRT_Error_GetCode(args);
    args->code = PJRT_Error_Code_ABORTED;
    return nullptr;
  };
  return api;
}

}  // namespace

extern "C" const PJRT_Api* GetPjrtApi() {
  static const PJRT_Api api = overridden(*(cpu = load_plugin(std::getenv("TPU_SIM_CPU_PLUGIN"))));
  return &api;
}
