# The XLA FFI handler. It needs only jaxlib's headers, and builds alone or as a subdirectory.
cmake_minimum_required(VERSION 3.18)
project(opt_fuse_xla LANGUAGES CXX)

set(XLA_INCLUDE_DIR "" CACHE PATH "The folder with xla/ffi/api/ffi.h (default: jaxlib's)")
if(NOT XLA_INCLUDE_DIR)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0] + '/include')"
    OUTPUT_VARIABLE XLA_INCLUDE_DIR OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(NOT EXISTS "${XLA_INCLUDE_DIR}/xla/ffi/api/ffi.h")
  message(FATAL_ERROR
    "XLA's FFI headers were not found. Install jaxlib for ${Python_EXECUTABLE}, or set XLA_INCLUDE_DIR.")
endif()

add_library(opt_fuse_xla MODULE handler.cc driver.cc)
target_compile_features(opt_fuse_xla PRIVATE cxx_std_17)
target_compile_options(opt_fuse_xla PRIVATE -Wall -Wextra)
target_include_directories(opt_fuse_xla SYSTEM PRIVATE "${XLA_INCLUDE_DIR}")
target_link_libraries(opt_fuse_xla PRIVATE ${CMAKE_DL_LIBS})
# Hidden, so that XLA's inline functions never resolve to another library's version of them.
set_target_properties(opt_fuse_xla PROPERTIES
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)

install(TARGETS opt_fuse_xla LIBRARY DESTINATION opt_fuse/runtime/ffi)
