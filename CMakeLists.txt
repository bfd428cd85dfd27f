cmake_minimum_required(VERSION 3.26...3.30)
project(headrace LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

option(HEADRACE_SANITIZE "Build for `make sanitize`, which says how to run the result" OFF)
option(HEADRACE_VNNI_KERNELS "Build the kernels for AVX-VNNI and AVX-512" ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.SABIModule Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native NOMINSIZE BACKEND_MODULE nanobind_backend
  csrc/bindings/module.cpp
  csrc/executor/attention_stage.cpp
  csrc/executor/executor.cpp
  csrc/executor/experts_stage.cpp
  csrc/executor/head_screen.cpp
  csrc/executor/plan.cpp
  csrc/executor/product.cpp
  csrc/executor/profile.cpp
  csrc/executor/recurrent_stages.cpp
  csrc/executor/sampler.cpp
  csrc/kernels/dispatch.cpp
  csrc/runtime/exchange.cpp
  csrc/runtime/memory.cpp
  csrc/runtime/thread_pool.cpp
  csrc/weights/gguf_blocks.cpp
  csrc/weights/matrix.cpp
  csrc/weights/records.cpp)

# A contracted multiply and add rounds once, so the compiler's choices would reach the results.
set(common_flags -ffp-contract=off -fno-math-errno -Wall -Wextra)
if(HEADRACE_SANITIZE)
  add_executable(thread_stress tests/native/thread_stress.cpp
    csrc/runtime/exchange.cpp csrc/runtime/memory.cpp csrc/runtime/thread_pool.cpp)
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

# The kernels are one source, compiled once for each instruction set.
function(add_kernels isa)
  add_library(kernels_${isa} OBJECT csrc/kernels/table.cpp)
  target_compile_definitions(kernels_${isa} PRIVATE HEADRACE_ISA=${isa} HEADRACE_SIMD_HEADER="simd/${isa}.h")
  target_compile_options(kernels_${isa} PRIVATE ${common_flags} ${kernel_flags} ${ARGN})
  target_include_directories(kernels_${isa} PRIVATE csrc)
  target_link_libraries(_native PRIVATE kernels_${isa})
  string(TOUPPER ${isa} name)
  target_compile_definitions(_native PRIVATE HEADRACE_HAS_${name})
endfunction()

add_kernels(portable $<IF:$<BOOL:${HEADRACE_SANITIZE}>,-O0,-O2>)  # sanitised and optimised, it takes a minute
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" HEADRACE_X86)
check_cxx_symbol_exists(__aarch64__ "" HEADRACE_ARM)
if(HEADRACE_X86)
  set(avx2_flags -mavx2 -mfma -mf16c)
  add_kernels(avx2 ${avx2_flags})
elseif(HEADRACE_ARM)
  add_kernels(neon -march=armv8.2-a+dotprod)
endif()
if(HEADRACE_X86 AND HEADRACE_VNNI_KERNELS)
  # GCC 12 warns of the undefined vectors in its own AVX-512 header.
  add_kernels(avx512 ${avx2_flags} -mavx512f -mavx512vnni -Wno-uninitialized
              $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavxvnni HEADRACE_HAS_AVXVNNI)
  if(HEADRACE_HAS_AVXVNNI)
    add_kernels(avxvnni ${avx2_flags} -mavxvnni)
  endif()
endif()

install(TARGETS _native LIBRARY DESTINATION headrace/backends/cpu)
