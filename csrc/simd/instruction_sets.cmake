# The instruction sets, the fastest first. To add one, write its vector layer as simd/NAME.h and add a row here.
#
#   instruction_set(NAME ARCHITECTURE BASE "FLAGS" "TEST")
#
# A set with a BASE takes all but its integer products from that later row. FLAGS are the compiler's. TEST is a C++
# expression, in the terms of kernels/dispatch.cpp, that says whether the processor runs the result. The build, the
# choice at run time and tests/native all read these rows.

instruction_set(amx x86_64 avx512 "-mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512vnni -mamx-tile -mamx-int8"
  "HAS(avx512bw) && HAS(avx512vnni) && may_use_amx()")
instruction_set(avx512 x86_64 avx512bw "-mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512vnni"
  "HAS(avx512bw) && HAS(avx512vnni)")
instruction_set(avx512bw x86_64 none "-mavx2 -mfma -mf16c -mavx512f -mavx512bw" "HAS(avx512bw)")
instruction_set(avxvnni x86_64 avx2 "-mavx2 -mfma -mf16c -mavxvnni" "HAS(avx2) && HAS(fma) && has_avx_vnni()")
# Every processor with AVX2 and FMA has F16C, about which older compilers cannot ask.
instruction_set(avx2 x86_64 none "-mavx2 -mfma -mf16c" "HAS(avx2) && HAS(fma)")
instruction_set(i8mm aarch64 neon "-march=armv8.2-a+dotprod+i8mm" "has_dot_products() && has_i8mm()")
instruction_set(neon aarch64 none "-march=armv8.2-a+dotprod" "has_dot_products()")
instruction_set(portable any none "" "true")
