// Compiles a program with the real libtpu for a chip that is not there.
// Usage: compile_for_chip LIBTPU TOPOLOGY PROGRAM OPTIONS, where the last two are files from TPU_SIM_DUMP.
// Prints "ARGUMENT_BYTES OUTPUT_BYTES ALIASED_BYTES TEMPORARY_BYTES", or libtpu's error and then exits with 1.
#include <unistd.h>

#include <fstream>
#include <iostream>
#include <iterator>
#include <string>

#include "pjrt_args.h"

namespace {

const PJRT_Api* tpu;

void check(PJRT_Error* error) {
  if (!error) return;
  ARGS(Error_Message, why);
  why.error = error;
  tpu->PJRT_Error_Message(&why);
  std::cout << std::string(why.message, why.message_size) << std::endl;
  _exit(1);
}

std::string contents(const char* path) {
  std::ifstream stream(path);
  return {std::istreambuf_iterator<char>(stream), {}};
}

}  // namespace

int main(int, char** argv) {
  tpu = load_plugin(argv[1]);
  std::string topology = argv[2], code = contents(argv[3]), options = contents(argv[4]);
  ARGS(Plugin_Initialize, start);
  check(tpu->PJRT_Plugin_Initialize(&start));
  ARGS(TopologyDescription_Create, chips);
  chips.topology_name = topology.data(), chips.topology_name_size = topology.size();
  check(tpu->PJRT_TopologyDescription_Create(&chips));

  PJRT_Program program = {PJRT_Program_STRUCT_SIZE, nullptr, code.data(), code.size(), "mlir", 4};
  ARGS(Compile, compile);
  compile.topology = chips.topology, compile.program = &program;
  compile.compile_options = options.data(), compile.compile_options_size = options.size();
  check(tpu->PJRT_Compile(&compile));

  ARGS(Executable_GetCompiledMemoryStats, memory);
  memory.executable = compile.executable;
  check(tpu->PJRT_Executable_GetCompiledMemoryStats(&memory));
  std::cout << memory.argument_size_in_bytes << ' ' << memory.output_size_in_bytes << ' ' << memory.alias_size_in_bytes
            << ' ' << memory.temp_size_in_bytes << std::endl;
  _exit(0);  // libtpu's own threads never end.
}
