#include <dlfcn.h>

#include "pjrt_c_api.h"

// Declares the zeroed argument struct of a PJRT call.
#define ARGS(call, name)       \
  PJRT_##call##_Args name = {}; \
  name.struct_size = PJRT_##call##_Args_STRUCT_SIZE

inline const PJRT_Api* load_plugin(const char* path) {
  return reinterpret_cast<const PJRT_Api* (*)()>(dlsym(dlopen(path, RTLD_NOW), "GetPjrtApi"))();
}
