// Compiles StableHLO programs with the real libtpu for a chip that is not there.
// Usage: compile_for_chip LIBTPU TOPOLOGY FILE...
// Prints a line for each: "ok ARGUMENT_BYTES OUTPUT_BYTES ALIASED_BYTES TEMPORARY_BYTES", or "error MESSAGE".
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <iostream>
#include <iterator>
#include <string>

#include "pjrt_args.h"

namespace {

const PJRT_Api* tpu;

bool succeeds(PJRT_Error* error) {
  if (!error) return true;
  ARGS(Error_Message, why);
  why.error = error;
  tpu->PJRT_Error_Message(&why);
  std::string message(why.message, std::min<size_t>(why.message_size, 600));
  std::replace(message.begin(), message.end(), '\n', ' ');
  std::cout << "error " << message << std::endl;
  return false;
}

// Just enough of protobuf's wire format for CompileOptionsProto. Every value here is below 128.
std::string tag(int field, int type) {
  const int key = field << 3 | type;
  return key < 128 ? std::string{char(key)} : std::string{char(key | 128), char(key >> 7)};
}
std::string number(int field, char value) { return tag(field, 0) + value; }
std::string nested(int field, const std::string& body) { return tag(field, 2) + char(body.size()) + body; }

// As torch_tpu sets them for one chip: one replica, one partition, SPMD through Shardy, on device 0.
std::string compile_options() {
  const std::string assignment = number(1, 1) + number(2, 1) + nested(3, number(1, 0));
  return nested(3, number(4, 1) + number(5, 1) + number(6, 1) + number(19, 1) + nested(9, assignment));
}

}  // namespace

int main(int argc, char** argv) {
  tpu = load_plugin(argv[1]);
  ARGS(Plugin_Initialize, start);
  ARGS(TopologyDescription_Create, chips);
  const std::string topology = argv[2], options = compile_options();
  chips.topology_name = topology.data(), chips.topology_name_size = topology.size();
  if (!succeeds(tpu->PJRT_Plugin_Initialize(&start)) || !succeeds(tpu->PJRT_TopologyDescription_Create(&chips))) _exit(1);
  for (int file = 3; file < argc; file++) {
    std::ifstream stream(argv[file]);
    std::string code(std::istreambuf_iterator<char>(stream), {});
    PJRT_Program program = {PJRT_Program_STRUCT_SIZE, nullptr, code.data(), code.size(), "mlir", 4};
    ARGS(Compile, compile);
    compile.topology = chips.topology, compile.program = &program;
    compile.compile_options = options.data(), compile.compile_options_size = options.size();
    if (!succeeds(tpu->PJRT_Compile(&compile))) continue;
    ARGS(Executable_GetCompiledMemoryStats, memory);
    memory.executable = compile.executable;
    if (succeeds(tpu->PJRT_Executable_GetCompiledMemoryStats(&memory)))
      std::cout << "ok " << memory.argument_size_in_bytes << ' ' << memory.output_size_in_bytes << ' '
                << memory.alias_size_in_bytes << ' ' << memory.temp_size_in_bytes << std::endl;
  }
  _exit(0);  // libtpu's own threads never end.
}
