cmake_minimum_required(VERSION 3.26...3.30)
project(headrace LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

option(HEADRACE_SANITIZE "Build for `make sanitize`, which says how to run the result" OFF)
set(HEADRACE_ISAS ".*" CACHE STRING "A regular expression for the instruction sets to build, besides portable")

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.SABIModule Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native NOMINSIZE BACKEND_MODULE nanobind_backend
  csrc/bindings/module.cpp
  csrc/executor/attention_stage.cpp
  csrc/executor/executor.cpp
  csrc/executor/experts_stage.cpp
  csrc/executor/fused_attention.cpp
  csrc/executor/head_screen.cpp
  csrc/executor/indexer_stage.cpp
  csrc/executor/plan.cpp
  csrc/executor/plan_caches.cpp
  csrc/executor/plan_rows.cpp
  csrc/executor/product.cpp
  csrc/executor/profile.cpp
  csrc/executor/recurrent_stages.cpp
  csrc/executor/sampler.cpp
  csrc/executor/split_attention_stage.cpp
  csrc/kernels/digests.cpp
  csrc/kernels/dispatch.cpp
  csrc/runtime/affinity.cpp
  csrc/runtime/exchange.cpp
  csrc/runtime/memory.cpp
  csrc/runtime/numa.cpp
  csrc/runtime/stalls.cpp
  csrc/runtime/thread_pool.cpp
  csrc/weights/gguf_blocks.cpp
  csrc/weights/matrix.cpp
  csrc/weights/records.cpp)

# A contracted multiply and add rounds once, so the compiler's choices would reach the results.
set(common_flags -ffp-contract=off -fno-math-errno -Wall -Wextra)
if(HEADRACE_SANITIZE)
  add_executable(thread_stress tests/native/thread_stress.cpp
    csrc/runtime/affinity.cpp csrc/runtime/exchange.cpp csrc/runtime/memory.cpp csrc/runtime/numa.cpp
    csrc/runtime/stalls.cpp csrc/runtime/thread_pool.cpp)
  target_compile_options(thread_stress PRIVATE ${common_flags} -fsanitize=thread -O1 -g1)
  target_include_directories(thread_stress PRIVATE csrc)
  target_link_libraries(thread_stress PRIVATE -fsanitize=thread Threads::Threads)

  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  list(APPEND common_flags ${sanitizers} -g1 -DHEADRACE_SANITIZE -D_GLIBCXX_ASSERTIONS)
  target_link_options(_native PRIVATE ${sanitizers})
  # Most of the compiler's time goes to the standard library's templates, which one unit instantiates once.
  set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  set_source_files_properties(csrc/bindings/module.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  # With these checks the kernels take twice as long to compile. Their addresses are checked where they are used.
  set(kernel_flags -O1 -fno-sanitize=null,object-size,pointer-overflow,vptr -fno-sanitize-address-use-after-scope)
endif()
target_compile_options(_native PRIVATE ${common_flags})
target_include_directories(_native PRIVATE csrc)
target_link_libraries(_native PRIVATE Threads::Threads)

# The kernels are one source, compiled once for each instruction set that suits the target and the compiler.
include(CheckCXXCompilerFlag)
include(CheckCXXSymbolExists)
function(instruction_set isa architecture base flags test)
  if(NOT isa MATCHES "^(portable|${HEADRACE_ISAS})$" AND NOT is_base_${isa})
    return()
  endif()
  separate_arguments(flags)
  if(NOT architecture STREQUAL any)
    check_cxx_symbol_exists(__${architecture}__ "" HEADRACE_TARGETS_${architecture})
    if(NOT HEADRACE_TARGETS_${architecture})
      return()
    endif()
    check_cxx_compiler_flag("${flags}" HEADRACE_COMPILES_${isa})
    if(NOT HEADRACE_COMPILES_${isa})
      message(WARNING "This compiler is too old for the ${isa} kernels, so they are left out.")
      return()
    endif()
  endif()
  if(base STREQUAL none)
    add_library(kernels_${isa} OBJECT csrc/kernels/table.cpp)
  else()
    add_library(kernels_${isa} OBJECT csrc/kernels/integer_table.cpp)
    target_compile_definitions(kernels_${isa} PRIVATE HEADRACE_BASE=${base})
    set(is_base_${base} TRUE PARENT_SCOPE)
  endif()
  target_compile_definitions(kernels_${isa} PRIVATE HEADRACE_ISA=${isa} HEADRACE_SIMD_HEADER="simd/${isa}.h")
  target_compile_options(kernels_${isa} PRIVATE ${common_flags} ${kernel_flags} ${flags})
  target_include_directories(kernels_${isa} PRIVATE csrc)
  target_link_libraries(_native PRIVATE kernels_${isa})
  set(compiled_sets "${compiled_sets}HEADRACE_INSTRUCTION_SET(${isa}, ${test})\n" PARENT_SCOPE)
endfunction()

include(csrc/simd/instruction_sets.cmake)
file(GENERATE OUTPUT generated/instruction_sets.inc CONTENT "${compiled_sets}")
set_source_files_properties(csrc/kernels/dispatch.cpp PROPERTIES
  INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR}/generated)
# Sanitised and optimised, the portable kernels take a minute to compile.
target_compile_options(kernels_portable PRIVATE $<IF:$<BOOL:${HEADRACE_SANITIZE}>,-O0,-O2>)

install(TARGETS _native LIBRARY DESTINATION headrace/backends/cpu)
